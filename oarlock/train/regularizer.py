"""Penalties on the size of weights, for a ParamAttr or for an optimizer's `weight_decay`."""

import math
from dataclasses import dataclass
from typing import Any

__all__ = ["L1Decay", "L2Decay"]


def checked(name: str, value: Any, below: float = math.inf) -> float:
    """Return a hyperparameter as a float, after checking that 0 <= value < below."""
    if hasattr(value, "__float__") and 0 <= float(value) < below:
        return float(value)
    limits = "at least 0"
    if below != math.inf:
        limits += f", and below {below:g}"
    raise ValueError(f"{name} must be a number of {limits}, not {value!r}")


@dataclass(unsafe_hash=True)
class Regularizer:
    coeff: float = 0.0

    def __post_init__(self) -> None:
        self.coeff = checked("coeff", self.coeff)


class L1Decay(Regularizer):
    """Adds `coeff * sign(weight)` to the gradient, which drives weights to zero."""


class L2Decay(Regularizer):
    """Adds `coeff * weight` to the gradient."""
