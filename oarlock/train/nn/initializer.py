"""How a parameter starts. Each is called with its shape and dtype."""

import math
from dataclasses import dataclass
from typing import Any

from oarlock.graph.devices import as_numpy
from oarlock.graph.dispatch import to_tensor
from oarlock.graph.ops import sources
from oarlock.graph.rules import Shape

__all__ = [
    "Assign",
    "Constant",
    "KaimingNormal",
    "KaimingUniform",
    "Normal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
]


@dataclass
class Constant:
    value: float = 0.0

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return sources.full(shape, self.value, dtype)


@dataclass
class Assign:
    value: Any

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        self._check(shape)
        return to_tensor(as_numpy(self.value), dtype)

    def _check(self, shape: Shape) -> None:
        if (given := as_numpy(self.value).shape) != shape:
            raise ValueError(f"the parameter's shape is {list(shape)}, not {list(given)}")


@dataclass
class Uniform:
    low: float = -1.0
    high: float = 1.0

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return sources.uniform(shape, dtype, self.low, self.high)


@dataclass
class Normal:
    mean: float = 0.0
    std: float = 1.0

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return sources.normal(self.mean, self.std, shape, dtype=dtype)


class Scaled:
    """With a variance that follows from a weight's inputs and outputs."""

    _averages: bool
    _is_uniform: bool

    def __call__(self, shape: Shape, dtype: Any) -> Any:
        return self._spread(shape)(shape, dtype)

    def _spread(self, shape: Shape) -> Uniform | Normal:
        inputs, outputs = (shape[0], shape[-1]) if shape else (1, 1)
        if len(shape) > 2:  # Paddle takes it for a convolution's
            inputs, outputs = (length * math.prod(shape[2:]) for length in (shape[1], shape[0]))
        std = math.sqrt(2 / max(1, inputs + outputs * self._averages))
        limit = math.sqrt(3) * std
        return Uniform(-limit, limit) if self._is_uniform else Normal(0, std)


class XavierUniform(Scaled):
    _averages, _is_uniform = True, True


class XavierNormal(Scaled):
    _averages, _is_uniform = True, False


class KaimingUniform(Scaled):
    _averages, _is_uniform = False, True


class KaimingNormal(Scaled):
    _averages, _is_uniform = False, False
