"""Ops that select elements: slices, and lookups of rows by their ids."""

import builtins
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph import devices, rules
from oarlock.graph.dispatch import apply, checked, constant_for
from oarlock.graph.ops.layout import axis_of, replace_axes, unsqueeze
from oarlock.graph.parts import along_axis
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import Ids, define, example
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import Value, method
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
    return table[ids]


def _lookup_gradient(xp: Any, grad: Any, out: Any, table: Any, ids: Any) -> Any:
    result = xp.zeros(table.shape, grad.dtype)
    xp.add.at(result, ids, grad)
    return result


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
    examples=[example((5, 3), Ids((4, 2), 5))],
)


def _as_ids(x: Any, rows: Any) -> Any:
    """Return a list or an array of row numbers as ids for `x`. Negative ones count from the end."""
    length = max(x.shape[0], 0)
    if not devices.is_array(rows):
        rows = np.asarray(rows)
    xp = devices.library_of(rows)
    with devices.working_on(rows):
        if rows.dtype.kind == "i":
            rows = rows.astype(np.int64, copy=False)
            rows = xp.where(rows < 0, rows + length, rows)
    if xp is np and isinstance(x, Tensor) and x.place != devices.CPU:
        check_ids(rows, length, "id")  # The GPU would report a bad id only later.
    return constant_for(x, rows)


def _select(x: Any, axis: int, position: int) -> Any:
    """Take one position of an axis, and remove that axis."""
    length = x.shape[axis]
    if length != UNKNOWN and not -length <= position < length:
        raise IndexError(f"there is no index {position} in a length of {length}")
    span: Span = (position, position + 1, 1)
    if position == -1:
        span = (-1, None, 1)
    return replace_axes(apply(SLICE, x, axis=axis, span=span), axis, axis + 1, ())


@method()
def __getitem__(x: Any, key: Any) -> Any:
    """Index `x` with integers, slices, None and `...`, or else with one array of row numbers."""
    if isinstance(key, Value):
        return apply(LOOKUP, x, key)
    if isinstance(key, list) or devices.is_array(key):
        return apply(LOOKUP, x, _as_ids(x, key))
    if not isinstance(key, tuple):
        key = (key,)
    indexed_axes = len([item for item in key if item is not None and item is not ...])
    axes_in_ellipsis = x.ndim - indexed_axes
    if axes_in_ellipsis < 0:
        raise IndexError(f"too many indices for the shape {x.shape}")

    axis = 0
    for item in key:
        if item is ...:
            axis += axes_in_ellipsis
        elif item is None:
            x = unsqueeze(x, axis)
            axis += 1
        elif isinstance(item, builtins.slice):
            span = (item.start, item.stop, item.step)
            if span != (None, None, None):
                x = apply(SLICE, x, axis=axis, span=span)
            axis += 1
        else:
            x = _select(x, axis, operator.index(item))
    return x
