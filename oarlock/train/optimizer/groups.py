"""Reads an optimizer's `parameters`, which may be groups with options of their own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from oarlock.graph.program import Variable
from oarlock.graph.value import Value
from oarlock.train.clipping import GradientClip
from oarlock.train.parameter import Parameter
from oarlock.train.regularizer import L2Decay, Regularizer, checked


@dataclass(eq=False)
class Group:
    """Holds the checked options that some parameters share, under the names of their arguments."""

    options: dict[str, Any]
    # This multiplies the learning rate. It is None if the script has listed no groups.
    rate_factor: float | None = None


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with numbers as floats, and with `weight_decay` as a regularizer."""
    return {name: _checked_option(name, value) for name, value in options.items()}


def _checked_option(name: str, value: Any) -> Any:
    if name == "weight_decay":
        if value is None or isinstance(value, Regularizer):
            return value
        coeff = checked(name, value)
        if coeff == 0:  # Any regularizer would turn Adam's `lazy_mode` off.
            return None
        return L2Decay(coeff)
    if name == "grad_clip":
        if value is not None and not isinstance(value, GradientClip):
            raise TypeError(f"grad_clip is like nn.ClipGradByGlobalNorm(1.0), not {value!r}")
        return value
    if name in ("beta1", "beta2"):
        return checked(name, value, below=1)
    return checked(name, value)


def read_parameters(given: Iterable[Any], default: Group) -> tuple[list[Any], list[Group]]:
    """Return each parameter once, and the group of each."""
    if isinstance(given, Value | Mapping):
        raise TypeError("parameters must be a list, of parameters or of groups")
    found: dict[int, tuple[Any, Group]] = {}
    for item in given:
        members, group = [item], default
        if isinstance(item, Mapping):
            members, group = _read_group(item, default)
        for each in members:
            if not isinstance(each, Parameter | Variable):
                raise TypeError(
                    "parameters must be a list of parameters, as from model.parameters()"
                )
            if found.setdefault(id(each), (each, group))[1] is not group:
                raise ValueError(f"{each.name} is in more than one parameter group")
    return [each for each, _ in found.values()], [group for _, group in found.values()]


def _read_group(given: Mapping[str, Any], default: Group) -> tuple[list[Any], Group]:
    options = dict(given)
    if "params" not in options:
        raise ValueError("a parameter group lists its parameters under 'params'")
    members = options.pop("params")
    if isinstance(members, Value):
        members = [members]
    if isinstance(members, set):
        raise TypeError("a group's 'params' must be a list, because saved state follows its order")
    rate_factor = checked("a group's learning_rate", options.pop("learning_rate", 1.0))
    options.pop("name", None)  # Scripts label their groups.
    if options.get("weight_decay") is None:
        options.pop("weight_decay", None)
    for name in options.keys() - default.options.keys():
        known = ", ".join(["learning_rate", *default.options])
        raise ValueError(f"a parameter group cannot set {name!r}, only {known}")
    return list(members), Group(default.options | checked_options(options), rate_factor)
