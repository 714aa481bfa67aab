"""The ready-made layers."""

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
    def __init__(
        self, in_features: int, out_features: int, weight_attr: Any = None, bias_attr: Any = None
    ) -> None:
        super().__init__()
        self.weight = self.create_parameter([in_features, out_features], weight_attr)
        self.bias = self.create_parameter([out_features], bias_attr, is_bias=True)

    def forward(self, x: Any) -> Any:
        return functional.linear(x, self.weight, self.bias)


class LayerNorm(Layer):
    def __init__(
        self,
        normalized_shape: Any,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
    ) -> None:
        super().__init__()
        self._shape, self._epsilon = as_shape(normalized_shape), epsilon
        size = math.prod(self._shape)
        self.weight = self.create_parameter(size, weight_attr, default_initializer=Constant(1))
        self.bias = self.create_parameter(size, bias_attr, is_bias=True)

    def forward(self, x: Any) -> Any:
        return functional.layer_norm(x, self._shape, self.weight, self.bias, self._epsilon)


class Dropout(Layer):
    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Any) -> Any:
        return functional.dropout(x, self.p, training=self.training)


class Flatten(Layer):
    def __init__(self, start_axis: int = 1, stop_axis: int = -1) -> None:
        super().__init__()
        self._axes = start_axis, stop_axis

    def forward(self, x: Any) -> Any:
        return flatten(x, *self._axes)


class LayerList(Layer):
    def __init__(self, sublayers: Iterable[Layer] = ()) -> None:
        super().__init__()
        for layer in sublayers:
            self.append(layer)

    def append(self, sublayer: Layer) -> None:
        self.add_sublayer(str(len(self)), sublayer)

    def __iter__(self) -> Iterator[Layer]:
        return self.children()

    def __len__(self) -> int:
        return len([*self.children()])

    def __getitem__(self, index: Any) -> Any:
        return getattr(self, index) if isinstance(index, str) else [*self.children()][index]


class Sequential(LayerList):
    def __init__(self, *layers: Layer | tuple[str, Layer]) -> None:
        super().__init__()
        for each in layers:
            self.append(each) if isinstance(each, Layer) else self.add_sublayer(*each)

    def forward(self, x: Any) -> Any:
        for layer in self.children():
            x = layer(x)
        return x


def _layer_of(name: str, function: Callable[..., Any], inputs: int = 1) -> Any:
    """A layer that is made with the rest of a function's arguments."""

    rest = inspect.Signature([*inspect.signature(function).parameters.values()][inputs:])

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        Layer.__init__(self)
        rest.bind(*arguments, **options)
        self._rest = arguments, options

    def forward(self: Any, *values: Any) -> Any:
        return function(*values, *self._rest[0], **self._rest[1])

    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(__init__)["__signature__"] = rest.replace(parameters=[own, *rest.parameters.values()])
    return type(name, (Layer,), {"__init__": __init__, "forward": forward, "__module__": __name__})


GELU = _layer_of("GELU", functional.gelu)
LeakyReLU = _layer_of("LeakyReLU", functional.leaky_relu)
LogSoftmax = _layer_of("LogSoftmax", functional.log_softmax)
ReLU = _layer_of("ReLU", functional.relu)
Sigmoid = _layer_of("Sigmoid", functional.sigmoid)
Silu = _layer_of("Silu", functional.silu)
Softmax = _layer_of("Softmax", functional.softmax)
Softplus = _layer_of("Softplus", functional.softplus)
Tanh = _layer_of("Tanh", functional.tanh)
BCEWithLogitsLoss = _layer_of("BCEWithLogitsLoss", functional.binary_cross_entropy_with_logits, 2)
CrossEntropyLoss = _layer_of("CrossEntropyLoss", functional.cross_entropy, 2)
L1Loss = _layer_of("L1Loss", functional.l1_loss, 2)
MSELoss = _layer_of("MSELoss", functional.mse_loss, 2)
