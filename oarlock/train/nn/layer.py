"""The base of models: it finds the parameters and the layers among its attributes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from oarlock.graph.program import Variable, unique_name
from oarlock.train.initializers import Constant, XavierUniform
from oarlock.train.parameter import Initializer, Parameter, make_parameter


@dataclass
class ParamAttr:
    name: str | None = None
    initializer: Initializer | None = None
    trainable: bool = field(default=True, kw_only=True)  # Paddle's third is another


def as_attr(attr: ParamAttr | Initializer | str | None) -> ParamAttr:
    if isinstance(attr, ParamAttr):
        return attr
    if not (isinstance(attr, str | bool | None) or callable(attr)):
        raise TypeError(
            f"a parameter's attr is a ParamAttr, a name or an initializer, not a "
            f"{type(attr).__name__}; for given values, use nn.initializer.Assign"
        )
    return ParamAttr(attr if isinstance(attr, str) else None, attr if callable(attr) else None)


def create_parameter(
    shape: Any,
    dtype: Any = None,
    name: str | None = None,
    attr: ParamAttr | Initializer | str | None = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Any:
    attr = as_attr(attr)
    start = attr.initializer or default_initializer or (Constant() if is_bias else XavierUniform())
    name = attr.name or name or unique_name("parameter")
    return make_parameter(name, shape, dtype or "float32", start, attr.trainable)


class Layer:
    training = True

    def __init__(self, name_scope: str | None = None, dtype: Any = "float32") -> None:
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()
        self._full_name, self._dtype = unique_name(name_scope or stem), dtype

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def full_name(self) -> str:
        return self._full_name

    def create_parameter(
        self,
        shape: Any,
        attr: Any = None,
        dtype: Any = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Any:
        """None if `attr` is False."""
        if attr is False:
            return None
        name = unique_name(f"{self._full_name}.{'b' if is_bias else 'w'}")
        return create_parameter(
            shape, dtype or self._dtype, name, attr, is_bias, default_initializer
        )

    def add_sublayer(self, name: str, sublayer: Any) -> Any:
        setattr(self, name, sublayer)
        return sublayer

    def add_parameter(self, name: str, parameter: Any) -> Any:
        return self.add_sublayer(name, parameter)

    def named_children(self) -> Iterator[tuple[str, "Layer"]]:
        return ((name, each) for name, each in vars(self).items() if isinstance(each, Layer))

    def children(self) -> Iterator["Layer"]:
        return (layer for _, layer in self.named_children())

    def named_sublayers(
        self, prefix: str = "", include_self: bool = False
    ) -> Iterator[tuple[str, "Layer"]]:
        """Each once, even if it is shared."""
        seen, unseen = set(), [(prefix, self)]
        while unseen:
            path, layer = unseen.pop()
            if id(layer) not in seen:
                seen.add(id(layer))
                if include_self or layer is not self:
                    yield path, layer
                unseen += reversed([(_join(path, n), each) for n, each in layer.named_children()])

    def sublayers(self, include_self: bool = False) -> list["Layer"]:
        return [layer for _, layer in self.named_sublayers("", include_self)]

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, layer in self.named_sublayers(prefix, include_self=True):
            for name, each in vars(layer).items():
                static = isinstance(each, Variable) and each.is_parameter
                if (static or isinstance(each, Parameter)) and id(each) not in seen:
                    seen.add(id(each))
                    yield _join(path, name), each

    def parameters(self) -> list[Any]:
        return [each for _, each in self.named_parameters()]

    def train(self, mode: bool = True) -> "Layer":
        for layer in self.sublayers(include_self=True):
            layer.training = mode
        return self

    def eval(self) -> "Layer":
        return self.train(False)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        for each in self.parameters():
            each.clear_grad(set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.named_parameters())

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It changes nothing unless all names and shapes agree."""
        own = self.state_dict()
        problems = [f"lacks {name}" for name in own if name not in state_dict]
        for name, value in state_dict.items():
            if name not in own:
                problems.append(f"has {name}, which the model has not")
            elif list(value.shape) != own[name].shape:
                problems.append(f"has {name} as {list(value.shape)}, not {own[name].shape}")
        if problems:
            raise ValueError(f"the state is another model's: it {'; it '.join(problems[:5])}")
        for name, each in own.items():
            each.set_value(state_dict[name])

    def __repr__(self) -> str:
        own = (f"{n}={p.shape}" for n, p in self.named_parameters() if "." not in n)
        inner = "".join(f"\n({name}): {layer!r}" for name, layer in self.named_children())
        inner = inner.replace("\n", "\n  ") + "\n" * bool(inner)
        return f"{type(self).__name__}({', '.join(own)}{inner})"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
