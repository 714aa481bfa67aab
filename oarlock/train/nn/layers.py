"""The ready-made layers and losses, apart from the embeddings and the batch norms."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from oarlock.graph.dispatch import as_shape
from oarlock.graph.ops.layout import flatten
from oarlock.train.initializers import Constant
from oarlock.train.nn import functional
from oarlock.train.nn.layer import Layer


class Linear(Layer):
    """Computes `x @ weight + bias`. With `bias_attr=False` there is no bias.

    `name` has no effect. In Paddle it names only an op, and no parameter.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        self.weight = self.create_parameter([in_features, out_features], weight_attr)
        self.bias = self.create_parameter([out_features], bias_attr, is_bias=True)

    def forward(self, x: Any) -> Any:
        return functional.linear(x, self.weight, self.bias)


class LayerNorm(Layer):
    """Normalizes the last axes of its input, and then applies a trained weight and bias."""

    def __init__(
        self,
        normalized_shape: Any,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
    ) -> None:
        super().__init__()
        self._shape = as_shape(normalized_shape)
        self._epsilon = epsilon
        size = math.prod(self._shape)
        self.weight = self.create_parameter(size, weight_attr, default_initializer=Constant(1))
        self.bias = self.create_parameter(size, bias_attr, is_bias=True)

    def forward(self, x: Any) -> Any:
        return functional.layer_norm(x, self._shape, self.weight, self.bias, self._epsilon)


class Dropout(Layer):
    """Zeroes each element with probability `p` in training mode, as `functional.dropout` does."""

    def __init__(self, p: float = 0.5, *, mode: str = "upscale_in_train") -> None:
        super().__init__()
        self.p = p
        self.mode = mode

    def forward(self, x: Any) -> Any:
        return functional.dropout(x, self.p, training=self.training, mode=self.mode)


class PReLU(Layer):
    """A leaky ReLU whose slopes are trained: one in all, or one for each channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        weight_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        # The layer and its weight have the names that Paddle's files hold.
        super().__init__("p_re_lu")
        self._data_format = data_format
        self._weight = self.create_parameter(
            num_parameters, weight_attr, default_initializer=Constant(init)
        )

    def forward(self, x: Any) -> Any:
        return functional.prelu(x, self._weight, self._data_format)


class Flatten(Layer):
    """Merges a range of axes into one, by default all axes but the first."""

    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self._start_axis = start_axis
        self._stop_axis = stop_axis

    def forward(self, x: Any) -> Any:
        return flatten(x, self._start_axis, self._stop_axis)


class LayerList(Layer):
    """Holds layers in a list, under the names "0", "1" and so on. It has no `forward`."""

    def __init__(self, sublayers: Iterable[Layer] = ()) -> None:
        super().__init__()
        for layer in sublayers:
            self.append(layer)

    def append(self, sublayer: Layer) -> None:
        self.add_sublayer(str(len(self)), sublayer)

    def __iter__(self) -> Iterator[Layer]:
        return self.children()

    def __len__(self) -> int:
        return len(list(self.children()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return getattr(self, index)
        return list(self.children())[index]


class ParameterList(Layer):
    """Holds parameters in a list, under the names "0", "1" and so on. It has no `forward`."""

    def __init__(self, parameters: Iterable[Any] = ()) -> None:
        super().__init__()
        self._count = 0
        for parameter in parameters:
            self.append(parameter)

    def append(self, parameter: Any) -> None:
        self.add_parameter(str(self._count), parameter)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Any:
        return getattr(self, str(range(self._count)[index]))


class Sequential(LayerList):
    """Calls its layers one after the other. A layer may be given as a (name, layer) pair."""

    def __init__(self, *layers: Layer | tuple[str, Layer]) -> None:
        super().__init__()
        for each in layers:
            if isinstance(each, Layer):
                self.append(each)
            else:
                self.add_sublayer(*each)

    def forward(self, x: Any) -> Any:
        for layer in self.children():
            x = layer(x)
        return x


def _layer_class(name: str, function: Callable[..., Any], inputs: int = 1) -> Any:
    """Return a Layer class that calls a function whose first `inputs` arguments are tensors.

    The constructor takes the function's other arguments, and `forward` takes the tensors. So
    `Softmax(axis=0)(x)` calls `softmax(x, axis=0)`.
    """
    settings = list(inspect.signature(function).parameters.values())[inputs:]
    settings_signature = inspect.Signature(settings)

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        Layer.__init__(self)
        # Binding also rejects wrong arguments at once.
        self._options = settings_signature.bind(*arguments, **options).arguments

    def forward(self: Any, *values: Any, **named_values: Any) -> Any:
        return function(*values, **named_values, **self._options)

    # With this signature, help() and inspect show the constructor's real arguments.
    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(__init__)["__signature__"] = inspect.Signature([self_parameter, *settings])
    members = {
        "__init__": __init__,
        "forward": forward,
        "__module__": __name__,
        "__doc__": f"Calls `functional.{function.__name__}` as a layer.",
    }
    return type(name, (Layer,), members)


GELU = _layer_class("GELU", functional.gelu)
LeakyReLU = _layer_class("LeakyReLU", functional.leaky_relu)
LogSoftmax = _layer_class("LogSoftmax", functional.log_softmax)
ReLU = _layer_class("ReLU", functional.relu)
Sigmoid = _layer_class("Sigmoid", functional.sigmoid)
Silu = _layer_class("Silu", functional.silu)
Softmax = _layer_class("Softmax", functional.softmax)
Softplus = _layer_class("Softplus", functional.softplus)
Tanh = _layer_class("Tanh", functional.tanh)
BCELoss = _layer_class("BCELoss", functional.binary_cross_entropy, inputs=2)
BCEWithLogitsLoss = _layer_class(
    "BCEWithLogitsLoss", functional.binary_cross_entropy_with_logits, inputs=2
)
CrossEntropyLoss = _layer_class("CrossEntropyLoss", functional.cross_entropy, inputs=2)
L1Loss = _layer_class("L1Loss", functional.l1_loss, inputs=2)
MSELoss = _layer_class("MSELoss", functional.mse_loss, inputs=2)
