"""Ops that select elements: slices, and lookups of rows by their ids."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, as_int, checked
from oarlock.graph.ops.layout import axis_of, squeeze
from oarlock.graph.parts import along_axis
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import Ids, define, example
from oarlock.graph.value import method
from oarlock.kernels.fused import gpu_ops
from oarlock.kernels.fused.ids import out_of_range

Span = tuple[int | None, int | None, int | None]  # a slice's start, stop and step

_LONGER_THAN_ANY_AXIS = 1 << 60


def _slice(xp: Any, x: Any, *, axis: int, span: Span) -> Any:
    return x[along_axis(axis, builtins.slice(*span))]


def _slice_gradient(xp: Any, grad: Any, out: Any, x: Any, *, axis: int, span: Span) -> Any:
    result = xp.zeros(x.shape, grad.dtype)
    result[along_axis(axis, builtins.slice(*span))] = grad
    return result


def _sliced_length(length: int, span: Span) -> int:
    positions = builtins.slice(*span)
    if length != UNKNOWN:
        return len(range(length)[positions])
    # A result of length 1, as from x[:1], must be declared as such, because it broadcasts.
    if len(range(_LONGER_THAN_ANY_AXIS)[positions]) == 1:
        return 1
    return UNKNOWN


def _slice_rule(x: Shape, *, axis: int, span: Span) -> Rule:
    dims = rules.factors(len(x))
    before = rules.with_length(dims, axis, x[axis])
    after = rules.with_length(dims, axis, _sliced_length(x[axis], span))
    return Rule((before,), after)


SLICE = define(
    "strided_slice",
    _slice,
    _slice_gradient,
    rule=_slice_rule,
    view=True,
    examples=[example((3, 5), axis=1, span=(1, None, 2))],
)


def slice(input: Any, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int]) -> Any:
    """Keep the positions from a start to just before an end, on each of the given axes."""
    for axis, start, end in zip(axes, starts, ends, strict=True):
        input = apply(SLICE, input, axis=axis_of(axis, checked(input).ndim), span=(start, end, 1))
    return input


@method()
def split(x: Any, num_or_sections: int | Sequence[int], axis: int = 0) -> list[Any]:
    """Cut `x` along an axis, into a number of equal parts or into parts of the given lengths.

    One of the lengths may be -1, which stands for the rest.
    """
    length = checked(x).shape[axis_of(axis, x.ndim)]
    if isinstance(num_or_sections, int):
        sizes = [length // num_or_sections] * num_or_sections
    else:
        sizes = list(num_or_sections)
    if sizes.count(UNKNOWN) == 1:
        given = sum(size for size in sizes if size != UNKNOWN)
        sizes[sizes.index(UNKNOWN)] = length - given
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"a length of {length} cannot be split into {num_or_sections}")
    ends = np.cumsum(sizes).tolist()
    return [slice(x, [axis], [end - size], [end]) for size, end in zip(sizes, ends, strict=True)]


def check_integers(ids: Any, what: str) -> None:
    """Check an array's dtype. `what` names one of its elements in the error, as in "label"."""
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{what}s must be integers, not {ids.dtype}")


def check_ids(ids: Any, count: int, what: str) -> None:
    """Check that ids on the host are from 0 to `count - 1`.

    NumPy's own check is not enough, because it would count a negative id from the end.
    """
    check_integers(ids, what)
    is_wrong = (ids < 0) | (ids >= count)
    if is_wrong.any():
        raise ValueError(out_of_range(what, int(ids[is_wrong][0]), count))


def _lookup(xp: Any, table: Any, ids: Any) -> Any:
    if xp is not np:
        check_integers(ids, "id")
        return gpu_ops.lookup(table, ids)  # This kernel checks the ids' range itself.
    check_ids(ids, len(table), "id")
    return table.take(ids, axis=0)  # This is several times quicker than `table[ids]`.


def _lookup_gradient(xp: Any, grad: Any, out: Any, table: Any, ids: Any, total: Any = None) -> Any:
    if total is None:
        total = xp.zeros(table.shape, grad.dtype)
    if xp is not np:
        xp.add.at(total, ids, grad)
        return total
    # NumPy's add.at is quick only on vectors, so each element gets a position of its own.
    width = math.prod(table.shape[1:])
    positions = ids.reshape(-1, 1).astype(np.int64) * width + np.arange(width)
    np.add.at(total.reshape(-1), positions.ravel(), grad.ravel())
    return total


def _lookup_rule(table: Shape, ids: Shape) -> Rule:
    """Return a rule such as (rows, d2), (d0, d1) -> (d0, d1, d2), which needs all the rows."""
    output = rules.factors(len(ids) + len(table) - 1)
    id_dims = output[: len(ids)]
    row_dims = output[len(ids) :]
    return Rule((("rows", *row_dims), id_dims), output)


LOOKUP = define(
    "embedding",
    _lookup,
    _lookup_gradient,
    None,
    rule=_lookup_rule,
    adds_to_total=[0],
    examples=[example((5, 3), Ids((4, 2), 5))],
)


def _valid(xp: Any, ids: Any, count: int) -> Any:
    """Return the ids after checking their range. A GPU reports a bad one later, and uses 0."""
    if xp is np:
        check_ids(ids, count, "id")
        return ids
    return _lookup(xp, xp.arange(count), ids)


def _key(xp: Any, x: Any, ids: Sequence[Any], axis: int) -> tuple[Any, ...]:
    """Return NumPy's index in which the arrays of ids apply to the axes from `axis` on."""
    valid = [_valid(xp, each, x.shape[at]) for at, each in enumerate(ids, start=axis)]
    return (builtins.slice(None),) * axis + tuple(valid)


def _gather_gradient(xp: Any, grad: Any, out: Any, x: Any, *ids: Any, axis: int) -> Any:
    result = xp.zeros(x.shape, grad.dtype)
    xp.add.at(result, _key(xp, x, ids, axis), grad)
    return result


def _gather_rule(x: Shape, *ids: Shape, axis: int) -> Rule:
    """Return a rule such as (x0, x1, x2), (d0,) -> (x0, d0, x2), which needs x1 whole."""
    dims = tuple(f"x{each}" for each in range(len(x)))
    together = rules.broadcasting(*ids)
    output = (*dims[:axis], *together.output, *dims[axis + len(ids) :])
    return Rule((dims, *together.inputs), output)


# Each array of ids indexes one axis, from `axis` on. The arrays broadcast against each other.
GATHER = define(
    "gather",
    lambda xp, x, *ids, axis: x[_key(xp, x, ids, axis)],
    _gather_gradient,
    rule=_gather_rule,
    examples=[
        example((2, 3, 2), Ids((4,), 3), axis=1),
        example((3, 4, 2), Ids((2, 1), 3), Ids((3,), 4), axis=0),
    ],
)


@method()
def gather(x: Any, index: Any, axis: int | None = None) -> Any:
    """Return the parts of `x` at the given positions of an axis, which is by default the first."""
    if checked(index).ndim == 2:
        index = squeeze(index, 1)
    if index.ndim > 1:
        raise ValueError(f"index must have the shape [N] or [N, 1], not {index.shape}")
    return apply(GATHER, x, index, axis=axis_of(as_int(axis or 0), checked(x).ndim))


def _one_hot(xp: Any, ids: Any, *, count: int) -> Any:
    return (_valid(xp, ids, count)[..., None] == xp.arange(count)).astype("float32")


def _one_hot_rule(ids: Shape, *, count: int) -> Rule:
    dims = rules.factors(len(ids))
    return Rule((dims,), (*dims, count))


ONE_HOT = define(
    "one_hot",
    _one_hot,
    rule=_one_hot_rule,
    dtype=lambda *_, **__: "float32",
    examples=[example(Ids((4, 2), 3), count=3)],
)


def one_hot(x: Any, num_classes: int) -> Any:
    """Replace each id by a float32 vector that has a one at that position, and zeros elsewhere."""
    if as_int(num_classes) < 1:
        raise ValueError(f"num_classes must be at least 1, not {num_classes}")
    return apply(ONE_HOT, x, count=int(num_classes))
