"""The layers for batch normalization.

As in Paddle, the running statistics are parameters that are not trainable. So they are saved,
loaded and copied to other ranks with the weights.
"""

from typing import Any

from oarlock.train.initializers import Constant
from oarlock.train.nn import functional
from oarlock.train.nn.layer import Layer
from oarlock.train.parameter import ParamAttr


class BatchNorm1D(Layer):
    """Normalizes each channel over the batch, and then applies a trained weight and bias.

    The input has the shape [N, C] or [N, C, L], or with `data_format="NLC"` the shape [N, L, C].
    `name` has no effect.
    """

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCL",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be from 0 to 1, not {momentum!r}")
        self._momentum = momentum
        self._epsilon = epsilon
        self._data_format = data_format
        self._use_global_stats = use_global_stats
        create = self.create_parameter
        self.weight = create(num_features, weight_attr, default_initializer=Constant(1))
        self.bias = create(num_features, bias_attr, is_bias=True)
        self._mean = create(num_features, ParamAttr(initializer=Constant(0), trainable=False))
        self._variance = create(num_features, ParamAttr(initializer=Constant(1), trainable=False))

    def forward(self, x: Any) -> Any:
        return functional.batch_norm(
            x,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            self.training,
            self._momentum,
            self._epsilon,
            self._data_format,
            self._use_global_stats,
        )


class BatchNorm(BatchNorm1D):
    """This is Paddle's older form of the layer. `act` names a function of `nn.functional`."""

    def __init__(
        self,
        num_channels: int,
        act: str | None = None,
        is_test: bool = False,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        param_attr: Any = None,
        bias_attr: Any = None,
        *,
        data_layout: str = "NCHW",
        use_global_stats: bool = False,
    ) -> None:
        if act and act not in functional.__all__:
            raise ValueError(f"there is no activation {act!r}")
        # Here False leaves the choice to the layer's mode, as None does in the newer form.
        choice = use_global_stats or None
        super().__init__(
            num_channels, momentum, epsilon, param_attr, bias_attr, data_layout, choice
        )
        self._act = act
        self.training = not is_test

    def forward(self, x: Any) -> Any:
        if self._act:
            return getattr(functional, self._act)(super().forward(x))
        return super().forward(x)
