"""The ways to limit gradients, for an optimizer's `grad_clip`.

In eager mode they change the gradients' arrays in place. In a program they append ordinary ops,
which therefore can be sharded.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph.devices import library_of, place_of, working_on
from oarlock.graph.dispatch import constant_for
from oarlock.graph.ops.arithmetic import maximum, minimum
from oarlock.graph.program import Variable


class GradientClip:
    """The base of the ways to clip."""

    def _clip_arrays(self, gradients: Sequence[Any]) -> None:
        raise NotImplementedError

    def _clipped_variables(self, gradients: Sequence[Variable]) -> list[Variable]:
        raise NotImplementedError


class ClipGradByValue(GradientClip):
    """Keeps each element between `min` and `max`. The default of `min` is `-max`."""

    def __init__(self, max: float, min: float | None = None) -> None:
        self.max = float(max)
        self.min = -self.max if min is None else float(min)
        if not self.min <= self.max:
            raise ValueError(f"min must not be above max, as {self.min} is above {self.max}")

    def _clip_arrays(self, gradients: Sequence[Any]) -> None:
        for each in gradients:
            with working_on(each):
                each.clip(self.min, self.max, out=each)

    def _clipped_variables(self, gradients: Sequence[Variable]) -> list[Variable]:
        return [minimum(_at_least(each, self.min), _like(each, self.max)) for each in gradients]


class _NormClip(GradientClip):
    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = float(clip_norm)
        if not 0 < self.clip_norm < math.inf:
            raise ValueError(f"clip_norm must be a number above 0, not {clip_norm!r}")

    def _scale_arrays(self, gradients: Sequence[Any]) -> None:
        """Scale the gradients by one factor. That stays on the GPU, so the host need not wait."""
        first = gradients[0]
        xp = library_of(first)
        squares = [place_of(first).hold(_sum_of_squares(each)) for each in gradients]
        with working_on(first):
            factor = self.clip_norm / xp.maximum(xp.sqrt(sum(squares)), self.clip_norm)
        if xp is np and factor == 1:
            return
        for each in gradients:
            with working_on(each):
                each *= place_of(each).hold(factor).astype(each.dtype)

    def _scaled_variables(self, gradients: Sequence[Any]) -> list[Variable]:
        squares = [each.square().sum().astype("float64") for each in gradients]
        norm = functools.reduce(operator.add, squares).sqrt()
        factor = self.clip_norm / _at_least(norm, self.clip_norm)
        return [each * factor.astype(each.dtype) for each in gradients]


class ClipGradByNorm(_NormClip):
    """Scales each gradient down until its own L2 norm is at most `clip_norm`."""

    def _clip_arrays(self, gradients: Sequence[Any]) -> None:
        for each in gradients:
            self._scale_arrays([each])

    def _clipped_variables(self, gradients: Sequence[Variable]) -> list[Variable]:
        return [self._scaled_variables([each])[0] for each in gradients]


class ClipGradByGlobalNorm(_NormClip):
    """Scales all gradients down by one factor, until their joint L2 norm is at most `clip_norm`."""

    def _clip_arrays(self, gradients: Sequence[Any]) -> None:
        self._scale_arrays(gradients)

    def _clipped_variables(self, gradients: Sequence[Variable]) -> list[Variable]:
        return self._scaled_variables(gradients)


def _sum_of_squares(array: Any) -> Any:
    with working_on(array):
        flat = array.reshape(-1)
        return flat.dot(flat).astype("float64")


def _like(x: Variable, number: float) -> Any:
    return constant_for(x, number, x.dtype)


def _at_least(x: Variable, number: float) -> Any:
    return maximum(x, _like(x, number))
