"""Translates an optimizer's state to Paddle's form, which .pdopt files hold, and back.

    oarlock                     Paddle
    "0.moment1"                 "linear_0.w_0_moment1_0", by name instead of by position
    "steps"                     only for Adam: each beta to the power of the next step's number
    "LR_Scheduler"              the same
    "learning_rate" and others  nothing

Paddle calls each array of a parameter's state an *accumulator*.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

SCHEDULE = "LR_Scheduler"  # This is the schedule's key in either form.
# For each kind of optimizer, these are Paddle's names for moment1 and moment2.
_MOMENTS = {
    "sgd": [],
    "momentum": ["velocity"],
    "nesterov": ["velocity"],
    "adagrad": ["moment"],
    "adam": ["moment1", "moment2"],
}
_POWERS = ["beta1_pow_acc", "beta2_pow_acc"]


def is_own_state(state: Mapping[Any, Any]) -> bool:
    """Say whether an optimizer's state is in oarlock's form."""
    return "steps" in state and "has_gradient" in state


def paddle_name(tensor: Any) -> str:
    """Return the name that Paddle would give a parameter, or a placeholder for another tensor."""
    return str(getattr(tensor, "_paddle_name", None) or getattr(tensor, "name", "tensor"))


class Entry(NamedTuple):
    """Holds what the translation must know of one of the optimizer's parameters."""

    name: str
    trainable: bool
    betas: Sequence[float]  # This is empty except for Adam.
    start: float  # Adagrad's initial value, which Paddle's accumulator includes and ours does not

    @classmethod
    def of(cls, parameter: Any, options: Mapping[str, Any]) -> "Entry":
        betas = [options[name] for name in ("beta1", "beta2") if name in options]
        start = options.get("initial_accumulator_value", 0.0)
        return cls(paddle_name(parameter), parameter.trainable, betas, start)


class OptimizerState(dict[str, Any]):
    """The result of `Optimizer.state_dict`: a dictionary that `save` can translate for Paddle."""

    kind: str
    entries: list[Entry]

    def to_paddle(self, on_host: Mapping[str, Any]) -> dict[str, Any]:
        """Translate this state, given with NumPy's arrays. Each becomes a pair (name, array)."""
        result: dict[str, Any] = {}
        for index, (entry, steps) in enumerate(zip(self.entries, on_host["steps"], strict=True)):
            if not entry.trainable and steps == 0:
                continue
            arrays = {}
            for number, accumulator in enumerate(_MOMENTS[self.kind], 1):
                arrays[accumulator] = _shifted(on_host[f"{index}.moment{number}"], entry.start)
            for accumulator, beta in zip(_POWERS, entry.betas, strict=False):
                arrays[accumulator] = np.array([beta ** (steps + 1)], arrays["moment1"].dtype)
            for accumulator, array in arrays.items():
                key = f"{entry.name}_{accumulator}_0"
                result[key] = (key, array)
        if SCHEDULE in on_host:
            result[SCHEDULE] = on_host[SCHEDULE]
        return result

    def from_paddle(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Translate Paddle's state. What that has no room for is taken from this one."""
        result = {**self, "steps": [0] * len(self.entries)}
        if SCHEDULE in state:
            result[SCHEDULE] = state[SCHEDULE]
        for index, saved in enumerate(self._in_own_order(self._by_parameter(state))):
            entry = self.entries[index]
            for number, accumulator in enumerate(_MOMENTS[self.kind], 1):
                key = f"{index}.moment{number}"
                if saved:
                    result[key] = _shifted(saved[accumulator], -entry.start)
                else:  # Paddle makes a parameter's state at its first step.
                    result[key] = np.zeros(self[key].shape, self[key].dtype)
            if saved and entry.betas:
                result["steps"][index] = _adam_steps(entry.betas, saved)
        return result

    def _by_parameter(self, state: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the accumulators of each parameter in Paddle's state, by its name."""
        wanted = _MOMENTS[self.kind]
        if self.kind == "adam":
            wanted = wanted + _POWERS
        found: dict[str, dict[str, Any]] = {}
        for key, value in state.items():
            if key in (SCHEDULE, "master_weights"):  # The latter belong to mixed precision.
                continue
            match = re.fullmatch(rf"(.+)_({'|'.join(wanted)})_\d+", str(key))
            if not match or not hasattr(value, "shape"):
                raise ValueError(f"the state is not that of this kind of optimizer: it has {key!r}")
            found.setdefault(match[1], {})[match[2]] = value
        for name, accumulators in found.items():
            for each in wanted:
                if each not in accumulators:
                    raise ValueError(f"the state is not whole: it lacks {name}_{each}_0")
        return found

    def _in_own_order(self, found: dict[str, dict[str, Any]]) -> list[dict[str, Any] | None]:
        """Return the accumulators of each of the optimizer's parameters, or None if it has none."""
        names = [entry.name for entry in self.entries]
        if found.keys() <= set(names):
            return [found.get(name) for name in names]
        # Layers are numbered as a process makes them. So a model has other names in a process
        # that has made more layers before it, but those names still sort in the same order.
        trained = [index for index, entry in enumerate(self.entries) if entry.trainable]
        if len(trained) != len(found):
            stranger = min(found.keys() - set(names))
            raise ValueError(f"the state is not that of these parameters: it has {stranger}")
        trained.sort(key=lambda index: _natural_order(names[index]))
        saved_names = sorted(found, key=_natural_order)
        by_index = {index: found[name] for index, name in zip(trained, saved_names, strict=True)}
        return [by_index.get(index) for index in range(len(names))]


def _shifted(moment: Any, by: float) -> Any:
    """Return Adagrad's sum of squares with or without its initial value. Leave others alone."""
    if by == 0:
        return moment
    moment = np.asarray(moment)
    return np.asarray(np.maximum(moment + by, 0), moment.dtype)


def _adam_steps(betas: Sequence[float], accumulators: dict[str, Any]) -> int:
    """Return how many steps Adam has taken, from the power of the beta that shrinks slower."""
    beta, name = max(zip(betas, _POWERS, strict=True))
    if beta == 0:
        return 0
    # Once the power has underflowed, any large number of steps has the same effect.
    power = max(accumulators[name].item(), 1e-300)
    return max(0, round(math.log(power, beta)) - 1)


def _natural_order(name: str) -> list[Any]:
    """Return a key that sorts "linear_9" before "linear_10"."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
