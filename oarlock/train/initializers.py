"""Initializers, which give a parameter its first value. Users find them in `nn.initializer`.

An initializer is called with the parameter's shape and dtype. It returns a tensor in eager mode,
and a variable of the startup program in static mode.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from oarlock.graph.devices import as_numpy
from oarlock.graph.dispatch import apply, to_tensor
from oarlock.graph.ops import sources
from oarlock.graph.rules import Shape


@dataclass
class Constant:
    """Gives every element the same value."""

    value: float = 0.0

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return sources.full(shape, self.value, dtype)


@dataclass
class Assign:
    """Copies a given array, which must have the parameter's shape."""

    value: Any

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        self._check_shape(shape)
        return to_tensor(as_numpy(self.value), dtype)

    def _check_shape(self, shape: Shape) -> None:
        given = as_numpy(self.value).shape
        if given != shape:
            raise ValueError(f"the parameter's shape is {list(shape)}, not {list(given)}")


@dataclass
class Uniform:
    """Draws each element uniformly between `low` and `high`."""

    low: float = -1.0
    high: float = 1.0

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return sources.uniform(shape, dtype, self.low, self.high)


@dataclass
class Normal:
    """Draws each element from a normal distribution."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return sources.normal(self.mean, self.std, shape, dtype=dtype)


@dataclass
class TruncatedNormal:
    """Draws each element from the part of a normal distribution that lies from `a` to `b`.

    As in Paddle 3, the bounds are values, and not multiples of `std`.
    """

    mean: float = 0.0
    std: float = 1.0
    a: float = -2.0
    b: float = 2.0

    def __post_init__(self) -> None:
        if not (self.std > 0 and self.a < self.b):
            raise ValueError(f"std must be positive, and a less than b, unlike in {self}")

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return apply(sources.TRUNCATED_NORMAL, shape=shape, dtype=np.dtype(dtype), **asdict(self))


class VarianceScaling:
    """The base of the initializers whose variance depends on a weight's fan-in and fan-out."""

    _counts_fan_out: bool
    _is_uniform: bool

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return self._for_shape(shape)(shape, dtype)

    def _for_shape(self, shape: Shape) -> Uniform | Normal:
        """Return the plain initializer that this one amounts to for a weight of this shape."""
        fan_in, fan_out = _fans(shape)
        fan = fan_in
        if self._counts_fan_out:
            fan += fan_out
        std = math.sqrt(2 / max(1, fan))
        if self._is_uniform:
            limit = math.sqrt(3) * std
            return Uniform(-limit, limit)
        return Normal(0, std)


def _fans(shape: Shape) -> tuple[int, int]:
    """Return a weight's numbers of inputs and outputs."""
    if not shape:
        return 1, 1
    if len(shape) <= 2:
        return shape[0], shape[-1]
    # Paddle takes such a weight for a convolution's: [outputs, inputs, *window].
    window = math.prod(shape[2:])
    return shape[1] * window, shape[0] * window


class XavierUniform(VarianceScaling):
    """Draws uniformly, with the variance 2 / (fan-in + fan-out)."""

    _counts_fan_out = True
    _is_uniform = True


class XavierNormal(VarianceScaling):
    """Draws from a normal distribution with the variance 2 / (fan-in + fan-out)."""

    _counts_fan_out = True
    _is_uniform = False


class KaimingUniform(VarianceScaling):
    """Draws uniformly, with the variance 2 / fan-in."""

    _counts_fan_out = False
    _is_uniform = True


class KaimingNormal(VarianceScaling):
    """Draws from a normal distribution with the variance 2 / fan-in."""

    _counts_fan_out = False
    _is_uniform = False
