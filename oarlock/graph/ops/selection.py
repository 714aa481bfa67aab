"""Ops that choose elements by their values or positions: where, clip, triangles and the top k."""

import math
from typing import Any

import numpy as np

from oarlock.graph import devices, rules
from oarlock.graph.dispatch import apply, as_int, checked, constant_for
from oarlock.graph.ops.arithmetic import promoted, sum_to
from oarlock.graph.ops.layout import axis_of, cast
from oarlock.graph.ops.sources import ones_like
from oarlock.graph.parts import along_axis
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import Ids, define, example
from oarlock.graph.value import Value, method

WHERE = define(
    "where",
    lambda xp, condition, x, y: xp.where(condition, x, y),
    None,
    lambda xp, grad, out, condition, x, y: sum_to(xp.where(condition, grad, 0), x.shape),
    lambda xp, grad, out, condition, x, y: sum_to(xp.where(condition, 0, grad), y.shape),
    dtype=lambda condition, x, y: x,
    examples=[example(Ids((4, 1), 2), (4, 3), (3,))],
)


def _check_mask(mask: Any) -> None:
    if checked(mask).dtype.kind != "b":
        raise TypeError(f"a condition or a mask holds bools, not {mask.dtype}; compare it with 0")


@method()
def where(condition: Any, x: Any, y: Any) -> Any:
    """Take `x` where the condition is true, and `y` elsewhere. Either may be a number."""
    _check_mask(condition)
    if not isinstance(x, Value) and not isinstance(y, Value):
        dtype = "int64"
        if np.result_type(x, y).kind == "f":
            dtype = "float32"
        x = constant_for(condition, x, dtype)
    return apply(WHERE, condition, *promoted(x, y))


@method()
def masked_select(x: Any, mask: Any) -> Any:
    """Return a vector of the elements where the mask is true. The two broadcast."""
    _check_mask(mask)
    if checked(x).shape != mask.shape:
        x = x * ones_like(mask, x.dtype)
        mask = mask & ones_like(x, bool)
    return x[mask]


CLIP = define(
    "clip",
    lambda xp, x, *, low, high: xp.clip(x, low, high).astype(x.dtype, copy=False),
    lambda xp, grad, out, x, *, low, high: xp.where((low <= x) & (x <= high), grad, 0),
    examples=[example((4, 3), low=-0.7, high=1.0)],
)


@method()
def clip(x: Any, min: float | None = None, max: float | None = None) -> Any:
    """Move the elements that are out of a range to its nearer end. They get no gradient."""
    low, high = -math.inf, math.inf
    if checked(x).dtype.kind != "f":
        low, high = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    if min is not None:
        low = _number(min)
    if max is not None:
        high = _number(max)
    if low > high:
        raise ValueError(f"min must be at most max, but they are {low} and {high}")
    if isinstance(low + high, float) and x.dtype.kind != "f":
        x = cast(x, "float32")
    return apply(CLIP, x, low=low, high=high)


def _number(bound: Any) -> Any:
    """Return a bound as a Python number, which adapts to the dtype of the clipped array."""
    if isinstance(bound, int | float):
        return bound
    if not hasattr(bound, "item"):
        raise TypeError(f"a bound is a number, not {bound!r}; for others use minimum or maximum")
    return bound.item()


def _triangle(xp: Any, x: Any, *, diagonal: int, upper: bool) -> Any:
    if upper:
        return xp.triu(x, diagonal)
    return xp.tril(x, diagonal)


def _triangle_rule(x: Shape, **_: object) -> Rule:
    return rules.along(x, axis=(-2, -1))


TRIANGLE = define(
    "tril_triu",
    _triangle,
    lambda xp, grad, out, x, **attrs: _triangle(xp, grad, **attrs),
    rule=_triangle_rule,
    examples=[example((2, 3, 4), diagonal=1, upper=upper) for upper in (False, True)],
)


def _matrices(x: Any) -> Any:
    if checked(x).ndim < 2:
        raise ValueError(f"a triangle needs at least two axes, not the shape {x.shape}")
    return x


@method()
def tril(x: Any, diagonal: int = 0) -> Any:
    """Zero the elements above a diagonal of the last two axes. The main diagonal is number 0."""
    return apply(TRIANGLE, _matrices(x), diagonal=diagonal, upper=False)


@method()
def triu(x: Any, diagonal: int = 0) -> Any:
    """Zero the elements below a diagonal of the last two axes. The main diagonal is number 0."""
    return apply(TRIANGLE, _matrices(x), diagonal=diagonal, upper=True)


def _top_positions(xp: Any, x: Any, *, axis: int, k: int, largest: bool) -> Any:
    """Return the positions of the top elements. Of equal elements, the first one comes first."""
    x = devices.to_host(x)  # All devices then break ties alike, but the host waits for a GPU.
    length = x.shape[axis]
    if k > length:
        raise ValueError(f"k is {k}, but the axis has only {length} elements")
    if largest:
        # Negating `x` would go wrong for unsigned integers, and for NaN, which counts as largest.
        order = length - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    return xp.asarray(order[along_axis(axis, slice(k))].astype("int64", order="C"))


def _top_positions_rule(x: Shape, *, axis: int, k: int, **_: object) -> Rule:
    dims = rules.factors(len(x))
    return Rule((dims,), rules.with_length(dims, axis, k))


TOP_POSITIONS = define(
    "arg_top_k",
    _top_positions,
    rule=_top_positions_rule,
    dtype=lambda *_, **__: "int64",
    examples=[example((3, 4), axis=1, k=2, largest=largest) for largest in (False, True)],
)


def _take_along_gradient(xp: Any, grad: Any, out: Any, x: Any, ids: Any, *, axis: int) -> Any:
    key = list(xp.ix_(*[xp.arange(length) for length in ids.shape]))
    key[axis] = ids
    result = xp.zeros(x.shape, grad.dtype)
    xp.add.at(result, tuple(key), grad)
    return result


def _take_along_rule(x: Shape, ids: Shape, *, axis: int) -> Rule:
    dims = rules.factors(len(x))
    return Rule((rules.with_length(dims, axis, x[axis]), dims), dims)


TAKE_ALONG = define(
    "take_along_axis",
    lambda xp, x, ids, *, axis: xp.take_along_axis(x, ids, axis),
    _take_along_gradient,
    rule=_take_along_rule,
    examples=[example((3, 4), Ids((3, 2), 4), axis=1)],
)


@method()
def topk(
    x: Any, k: int, axis: int | None = None, largest: bool = True, sorted: bool = True
) -> tuple[Any, Any]:
    """Return the `k` largest or smallest elements along an axis, and their positions.

    The axis is by default the last. The elements are in order even without `sorted`.
    """
    if axis is None:
        axis = -1
    axis = axis_of(axis, checked(x).ndim)
    k = as_int(k)
    if k < 0 or UNKNOWN < x.shape[axis] < k:
        raise ValueError(f"k must be from 0 to the axis's length of {x.shape[axis]}, not {k}")
    positions = apply(TOP_POSITIONS, x, axis=axis, k=k, largest=largest)
    return apply(TAKE_ALONG, x, positions, axis=axis), positions
