"""Ops that convert or rearrange elements: casts, reshapes, transposes, joins and repeats."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, as_shape, checked
from oarlock.graph.parts import along_axis
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import define, example, given_dtype
from oarlock.graph.value import Value, method

Axes = int | Sequence[int] | None


def axis_of(axis: int, ndim: int) -> int:
    """Check an axis that may count from the end, and return it counted from the start."""
    if not -ndim <= operator.index(axis) < ndim:
        raise ValueError(f"there is no axis {axis} among {ndim}")
    return int(axis) % ndim


def axes_of(x: Any, axis: Axes) -> tuple[int, ...]:
    """Return the chosen axes of `x` in ascending order. None and [] choose all of them."""
    chosen: Sequence[int] = ()
    if axis is not None:
        chosen = as_shape(axis)
    if not chosen:
        return tuple(range(checked(x).ndim))
    return tuple(sorted({axis_of(each, x.ndim) for each in chosen}))


CAST = define(
    "cast",
    lambda xp, x, *, dtype: x.astype(dtype),
    lambda xp, grad, out, x, *, dtype: grad.astype(x.dtype),
    dtype=given_dtype,
    examples=[example((4, 3), dtype="float64"), example((4, 3), dtype="int32")],
)


@method("astype")
def cast(x: Any, dtype: Any) -> Any:
    """Convert `x` to a dtype. If it has that dtype already, return `x` itself."""
    if checked(x).dtype == dtype:
        return x
    return apply(CAST, x, dtype=np.dtype(dtype))


# The reshape op is not given a whole new shape. Its attribute `keep` counts the axes that stay as
# they are at the front and at the back, and `to` has the new lengths of the axes between those.
# So [8, 6, 5] becomes [8, 2, 3, 5] by keep=(1, 1) and to=(2, 3). The kept axes can then stay
# sharded, because the same attributes also fit a rank's part, such as [4, 6, 5].


def _new_middle(shape: Shape, keep: tuple[int, int], to: Shape) -> Shape:
    """Return `to`, with a -1 in it replaced by the length that fits, if that can be known."""
    front, back = keep
    old = shape[front : len(shape) - back]
    if UNKNOWN in old:
        return to
    size = math.prod(old)
    known_size = _product_of_known(to)
    new = list(to)
    for axis, length in enumerate(to):
        if length == UNKNOWN and known_size:
            new[axis] = size // known_size
    if math.prod(new) != size or UNKNOWN in new:
        raise ValueError(f"{list(old)} cannot become {list(to)}")
    return tuple(new)


def _product_of_known(lengths: Sequence[int]) -> int:
    return math.prod(length for length in lengths if length != UNKNOWN)


def _reshape(xp: Any, x: Any, *, keep: tuple[int, int], to: Shape) -> Any:
    front, back = keep
    middle = _new_middle(x.shape, keep, to)
    return x.reshape((*x.shape[:front], *middle, *x.shape[x.ndim - back :]))


def _reshape_rule(x: Shape, *, keep: tuple[int, int], to: Shape) -> Rule:
    front, back = keep
    end = len(x) - back
    dims = rules.factors(len(x))
    old = (*dims[:front], *x[front:end], *dims[end:])
    new = (*dims[:front], *_new_middle(x, keep, to), *dims[end:])
    return Rule((old,), new)


RESHAPE = define(
    "reshape",
    _reshape,
    lambda xp, grad, out, x, **_: grad.reshape(x.shape),
    rule=_reshape_rule,
    view=True,
    examples=[
        example((3, 4, 2), keep=(1, 0), to=(2, -1)),
        example((2, 2, 3), keep=(0, 1), to=(4,)),
    ],
)


@method()
def reshape(x: Any, shape: Sequence[int]) -> Any:
    """Give `x` another shape. One length may be -1, and a 0 keeps the length that its axis has."""
    old = checked(x)._shape
    given = as_shape(shape)
    if given.count(UNKNOWN) > 1 or min(given, default=0) < UNKNOWN or 0 in given[len(old) :]:
        raise ValueError(f"{list(old)} cannot become {list(given)}")
    new = list(given)
    for axis, length in enumerate(given):
        if length == 0:
            new[axis] = old[axis]

    most = min(len(old), len(new))
    front = 0
    while front < most and (given[front] == 0 or _keeps_its_length(old, new, front)):
        front += 1
    back = 0
    while front + back < most and _keeps_its_length(old, new, -1 - back):
        back += 1
    return apply(RESHAPE, x, keep=(front, back), to=tuple(new[front : len(new) - back]))


def _keeps_its_length(old: Shape, new: Sequence[int], axis: int) -> bool:
    """Say whether an axis is sure to be as long in the new shape as in the old one.

    A new length of -1 is, if the other axes hold as many elements before as after. That is so for
    axis 0 when [-1, 6] becomes [-1, 2, 3], and not when it becomes [-1, 3].
    """
    known_size = _product_of_known(new)
    if new[axis] != UNKNOWN or known_size == 0:
        return old[axis] == new[axis]
    other_old_lengths = list(old)
    del other_old_lengths[axis]
    if other_old_lengths.count(UNKNOWN) != new.count(UNKNOWN) - 1:
        return False
    # Taking the absolute value makes each unknown length count as 1.
    return abs(math.prod(old)) == known_size * abs(old[axis])


def replace_axes(x: Any, start: int, stop: int, to: Shape) -> Any:
    """Reshape `x` so that its axes from `start` to just before `stop` get the lengths `to`."""
    return apply(RESHAPE, x, keep=(start, x.ndim - stop), to=to)


@method()
def flatten(x: Any, start_axis: int = 0, stop_axis: int = -1) -> Any:
    """Merge the axes from `start_axis` to `stop_axis`, both included, into one axis."""
    if checked(x).ndim == 0:
        return unsqueeze(x, 0)
    return replace_axes(x, axis_of(start_axis, x.ndim), axis_of(stop_axis, x.ndim) + 1, (UNKNOWN,))


@method()
def unsqueeze(x: Any, axis: int | Sequence[int]) -> Any:
    """Insert an axis of length 1 at each of the given positions, one after the other."""
    for each in as_shape(axis):
        position = axis_of(each, checked(x).ndim + 1)
        x = replace_axes(x, position, position, (1,))
    return x


@method()
def squeeze(x: Any, axis: Axes = None) -> Any:
    """Remove those of the given axes that have length 1. By default all axes are considered."""
    for position in reversed(axes_of(x, axis)):
        if x.shape[position] == 1:
            x = replace_axes(x, position, position + 1, ())
    return x


def _transpose_gradient(xp: Any, grad: Any, out: Any, x: Any, *, perm: Shape) -> Any:
    inverse = tuple(perm.index(axis) for axis in range(len(perm)))
    return grad.transpose(inverse)


def _transpose_rule(x: Shape, *, perm: Shape) -> Rule:
    dims = rules.factors(len(perm))
    return Rule((dims,), tuple(dims[axis] for axis in perm))


TRANSPOSE = define(
    "transpose",
    lambda xp, x, *, perm: x.transpose(perm),
    _transpose_gradient,
    rule=_transpose_rule,
    view=True,
    examples=[example((2, 3, 4), perm=(1, 2, 0))],
)


@method()
def transpose(x: Any, perm: Sequence[int]) -> Any:
    """Reorder the axes, so that axis i of the result is axis `perm[i]` of `x`."""
    order = tuple(axis_of(axis, checked(x).ndim) for axis in perm)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"perm must name each of {x.ndim} axes once, unlike {list(perm)}")
    return apply(TRANSPOSE, x, perm=order)


def swap_last_axes(x: Any) -> Any:
    return transpose(x, [*range(x.ndim - 2), -1, -2])


def _reverse_axes(x: Any) -> Any:
    return transpose(x, range(x.ndim)[::-1])


Value.T = property(_reverse_axes)  # type: ignore[attr-defined]


@method()
def t(input: Any) -> Any:
    """Transpose a matrix. A vector or a scalar stays as it is."""
    if checked(input).ndim > 2:
        raise ValueError(f"t takes at most two axes, not the shape {input.shape}; use transpose")
    return _reverse_axes(input)


def _concat_rule(*shapes: Shape, axis: int) -> Rule:
    """Return a rule in which the joined axis has fixed lengths, and all other axes are free."""
    dims = rules.factors(len(shapes[0]))
    inputs = []
    lengths = []
    for shape in shapes:
        length = 0  # An input with too few axes is reported when the rule is applied.
        if axis < len(shape):
            length = shape[axis]
        lengths.append(length)
        inputs.append(rules.with_length(dims, axis, length))
    total = sum(lengths)
    if UNKNOWN in lengths:
        total = UNKNOWN
    return Rule(tuple(inputs), rules.with_length(dims, axis, total))


def _concat_gradient(xp: Any, index: int, grad: Any, out: Any, *inputs: Any, axis: int) -> Any:
    start = sum(x.shape[axis] for x in inputs[:index])
    stop = start + inputs[index].shape[axis]
    return grad[along_axis(axis, slice(start, stop))]


CONCAT = define(
    "concat",
    lambda xp, *inputs, axis: xp.concatenate(inputs, axis),
    _concat_gradient,
    rule=_concat_rule,
    variadic=True,
    examples=[example((3, 2), (3, 1), (3, 4), axis=1)],
)


def concat(x: Sequence[Any], axis: int = 0) -> Any:
    """Join values along an axis that they have."""
    if len({checked(each).dtype for each in x}) != 1:
        raise TypeError("concat needs one or more tensors, all of one dtype")
    return apply(CONCAT, *x, axis=axis_of(axis, x[0].ndim))


def stack(x: Sequence[Any], axis: int = 0) -> Any:
    """Join values of one shape along a new axis."""
    return concat([unsqueeze(each, axis) for each in x], axis)


def _tile_gradient(xp: Any, grad: Any, out: Any, x: Any, *, times: Shape) -> Any:
    # Each axis is cut into two: one over the copies, and one within a copy.
    cut = [length for pair in zip(times, x.shape, strict=True) for length in pair]
    return grad.reshape(cut).sum(tuple(range(0, len(cut), 2)))


def _tile_rule(x: Shape, *, times: Shape) -> Rule:
    """Return a rule in which the axes that are not repeated are free."""
    before = after = rules.factors(len(x))
    for axis, count in enumerate(times):
        if count != 1:
            before = rules.with_length(before, axis, x[axis])
            after = rules.with_length(after, axis, max(x[axis] * count, UNKNOWN))
    return Rule((before,), after)


TILE = define(
    "tile",
    lambda xp, x, *, times: xp.tile(x, times),
    _tile_gradient,
    rule=_tile_rule,
    examples=[example((3, 2, 1), times=(1, 2, 3))],
)


@method()
def tile(x: Any, repeat_times: Sequence[int]) -> Any:
    """Repeat `x` along each axis. The counts align with the last axes, and may add new ones."""
    times = as_shape(repeat_times)
    if min(times, default=0) < 0:
        raise ValueError(f"repeat_times cannot be negative, as in {list(times)}")
    x = unsqueeze(x, [0] * (len(times) - checked(x).ndim))
    return apply(TILE, x, times=(1,) * (x.ndim - len(times)) + times)


@method()
def expand(x: Any, shape: Sequence[int]) -> Any:
    """Return a copy of `x` that is broadcast to a shape. A -1 keeps an axis's length."""
    new = as_shape(shape)
    added = len(new) - checked(x).ndim
    problem = ValueError(f"{x.shape} cannot be expanded to {list(new)}")
    if added < 0 or min(new[:added], default=0) < 0:
        raise problem
    times = list(new[:added])
    for old_length, new_length in zip(x.shape, new[added:], strict=True):
        if new_length in (UNKNOWN, old_length):
            times.append(1)
        elif old_length == 1 and new_length >= 0:
            times.append(new_length)
        else:
            raise problem
    return tile(x, times)
