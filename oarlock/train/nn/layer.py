"""Layer, the base class of models, and the making of parameters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from oarlock import interrupts
from oarlock.graph.devices import to_host
from oarlock.graph.program import Variable, unique_name
from oarlock.graph.tensor import as_array
from oarlock.train.initializers import Constant, XavierUniform
from oarlock.train.parameter import Initializer, ParamAttr, Parameter, make_parameter


def as_attr(attr: ParamAttr | Initializer | str | bool | None) -> ParamAttr:
    """Return a ParamAttr, for which a bare name or a bare initializer may stand."""
    if isinstance(attr, ParamAttr):
        return attr
    if isinstance(attr, str):
        return ParamAttr(name=attr)
    if attr is None or isinstance(attr, bool):
        return ParamAttr()
    if callable(attr):
        return ParamAttr(initializer=attr)
    raise TypeError(
        f"a parameter's attr is a ParamAttr, a name or an initializer, not a "
        f"{type(attr).__name__}; for given values, use nn.initializer.Assign"
    )


def create_parameter(
    shape: Any,
    dtype: Any = None,
    name: str | None = None,
    attr: ParamAttr | Initializer | str | None = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Any:
    """Return a new parameter. A name or an initializer in `attr` wins over the other arguments.

    With no initializer at all, a bias starts as zeros, and a weight as from XavierUniform.
    """
    attr = as_attr(attr)
    fallback: Initializer = XavierUniform()
    if is_bias:
        fallback = Constant()
    initializer = attr.initializer or default_initializer or fallback
    given_name = attr.name or name
    name = given_name or unique_name("parameter")
    parameter = make_parameter(name, shape, dtype or "float32", initializer, attr.trainable)
    if not given_name:
        # Paddle's .pdopt files know a parameter by the name that Paddle generates.
        parameter._paddle_name = f"create_{name}.{'b' if is_bias else 'w'}_0"
    return attr._apply_to(parameter)


class Layer:
    """The base of layers and models. A subclass defines `forward`.

    A layer finds its parameters and its sublayers among its attributes. It knows each by the path
    of attributes that leads there, such as "encoder.0.weight".
    """

    training = True

    def __init__(self, name_scope: str | None = None, dtype: Any = "float32") -> None:
        self._full_name = unique_name(name_scope or _snake_case(type(self).__name__))
        self._dtype = dtype

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def full_name(self) -> str:
        """Return the layer's generated name, such as "linear_0"."""
        return self._full_name

    def create_parameter(
        self,
        shape: Any,
        attr: Any = None,
        dtype: Any = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Any:
        """Return a new parameter with a name such as "linear_0.w_0", or None if `attr` is False."""
        if attr is False:
            return None
        if is_bias:
            name = unique_name(f"{self._full_name}.b")
        else:
            name = unique_name(f"{self._full_name}.w")
        dtype = dtype or self._dtype
        parameter = create_parameter(shape, dtype, name, attr, is_bias, default_initializer)
        if parameter.name == name:
            # Paddle also ends a word after an acronym: DNNLayer is "dnn_layer", not "dnnlayer".
            kind = type(self).__name__
            paddle_kind = _snake_case(re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", kind))
            parameter._paddle_name = name.replace(f"{_snake_case(kind)}_", f"{paddle_kind}_", 1)
        return parameter

    def add_sublayer(self, name: str, sublayer: Any) -> Any:
        setattr(self, name, sublayer)
        return sublayer

    def add_parameter(self, name: str, parameter: Any) -> Any:
        setattr(self, name, parameter)
        return parameter

    def named_children(self) -> Iterator[tuple[str, "Layer"]]:
        """Yield the layers that are direct attributes of this one, each with its name."""
        return ((name, each) for name, each in vars(self).items() if isinstance(each, Layer))

    def children(self) -> Iterator["Layer"]:
        return (layer for _, layer in self.named_children())

    def named_sublayers(
        self, prefix: str = "", include_self: bool = False
    ) -> Iterator[tuple[str, "Layer"]]:
        """Yield the layers at any depth with their paths, depth first. A shared one comes once."""
        seen = set()
        to_visit = [(prefix, self)]
        while to_visit:
            path, layer = to_visit.pop()
            if id(layer) in seen:
                continue
            seen.add(id(layer))
            if include_self or layer is not self:
                yield path, layer
            children = [(_join(path, name), child) for name, child in layer.named_children()]
            to_visit.extend(reversed(children))

    def sublayers(self, include_self: bool = False) -> list["Layer"]:
        return [layer for _, layer in self.named_sublayers("", include_self)]

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the parameters at any depth with their paths. A shared one comes once."""
        seen = set()
        for path, layer in self.named_sublayers(prefix, include_self=True):
            for name, value in vars(layer).items():
                if _is_parameter(value) and id(value) not in seen:
                    seen.add(id(value))
                    yield _join(path, name), value

    def parameters(self) -> list[Any]:
        return [each for _, each in self.named_parameters()]

    def train(self, mode: bool = True) -> "Layer":
        """Put this layer and all its sublayers into training mode, in which dropout applies."""
        for layer in self.sublayers(include_self=True):
            layer.training = mode
        return self

    def eval(self) -> "Layer":
        """Take this layer and all its sublayers out of training mode."""
        return self.train(False)

    def clear_gradients(self, set_to_zero: bool = True) -> None:
        for each in self.parameters():
            each.clear_grad(set_to_zero)

    def state_dict(self) -> dict[str, Any]:
        """Return the parameters themselves, not copies, by their paths."""
        return dict(self.named_parameters())

    @interrupts.defer
    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy values into the parameters. Nothing changes unless all names and shapes agree."""
        own = self.state_dict()
        problems = [f"lacks {name}" for name in own if name not in state_dict]
        for name, value in state_dict.items():
            if name not in own:
                if not self._repeats_tied_value(name, own, state_dict):
                    problems.append(f"has {name}, which the model has not")
            elif list(value.shape) != own[name].shape:
                problems.append(f"has {name} as {list(value.shape)}, not {own[name].shape}")
        if problems:
            raise ValueError(f"the state is another model's: it {'; it '.join(problems[:5])}")
        for name, each in own.items():
            each.set_value(state_dict[name])

    def set_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Do the same as `set_state_dict`. This is Paddle's older name."""
        self.set_state_dict(state_dict)

    def _repeats_tied_value(
        self, path: str, own: Mapping[str, Any], state: Mapping[str, Any]
    ) -> bool:
        """Say whether the state lists a tied parameter again under this path, as Paddle's do."""
        found: Any = self
        for name in str(path).split("."):
            found = getattr(found, name, None)
        for first_path, each in own.items():
            if each is found and first_path in state:
                first = to_host(as_array(state[first_path]))
                return bool(first.tobytes() == to_host(as_array(state[path])).tobytes())
        return False

    def __repr__(self) -> str:
        own = [f"{path}={each.shape}" for path, each in self.named_parameters() if "." not in path]
        children = [f"\n({name}): {layer!r}" for name, layer in self.named_children()]
        indented = "".join(children).replace("\n", "\n  ")
        if children:
            indented += "\n"
        return f"{type(self).__name__}({', '.join(own)}{indented})"


def _is_parameter(value: object) -> bool:
    if isinstance(value, Variable):
        return value.is_parameter
    return isinstance(value, Parameter)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _join(path: str, name: str) -> str:
    if path:
        return f"{path}.{name}"
    return name
