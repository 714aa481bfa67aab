"""Ops that rearrange or convert elements."""

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph import devices, rules
from oarlock.graph.dispatch import apply, as_shape, beside, checked
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import Ids, define, example, given_dtype
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import Value, method
from oarlock.kernels.fused import gpu_ops
from oarlock.kernels.fused.ids import out_of_range


def axis_of(axis: int, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise ValueError(f"there is no axis {axis} among {ndim}")
    return int(axis) % ndim


CAST = define(
    "cast",
    lambda xp, x, *, dtype: x.astype(dtype),
    lambda xp, g, y, x, *, dtype: g.astype(x.dtype),
    dtype=given_dtype,
    examples=[example((4, 3), dtype="float64"), example((4, 3), dtype="int32")],
)


@method("astype")
def cast(x: Any, dtype: Any) -> Any:
    return x if checked(x).dtype == dtype else apply(CAST, x, dtype=np.dtype(dtype))


def _middle(shape: Shape, keep: tuple[int, int], to: Shape) -> Shape:
    """The new lengths of the axes between those that are kept at either end."""
    old = shape[keep[0] : len(shape) - keep[1]]
    if UNKNOWN in old:
        return to
    size, rest = math.prod(old), math.prod(n for n in to if n != UNKNOWN)
    new = tuple(size // rest if n == UNKNOWN and rest else n for n in to)
    if math.prod(new) != size or UNKNOWN in new:
        raise ValueError(f"{list(old)} cannot become {list(to)}")
    return new


def _reshape(xp: Any, x: Any, *, keep: tuple[int, int], to: Shape) -> Any:
    ends = x.shape[: keep[0]], x.shape[x.ndim - keep[1] :]
    return x.reshape((*ends[0], *_middle(x.shape, keep, to), *ends[1]))


def _reshape_rule(x: Shape, *, keep: tuple[int, int], to: Shape) -> Rule:
    dims, end = rules.factors(len(x)), len(x) - keep[1]
    front, back = dims[: keep[0]], dims[end:]
    return Rule(((*front, *x[keep[0] : end], *back),), (*front, *_middle(x, keep, to), *back))


RESHAPE = define(
    "reshape",
    _reshape,
    lambda xp, g, y, x, **_: g.reshape(x.shape),
    rule=_reshape_rule,
    examples=[
        example((3, 4, 2), keep=(1, 0), to=(2, -1)),
        example((2, 2, 3), keep=(0, 1), to=(4,)),
    ],
)


@method()
def reshape(x: Any, shape: Sequence[int]) -> Any:
    """One length may be -1, and a 0 keeps the length that its axis has."""
    old, new = checked(x)._shape, as_shape(shape)
    if new.count(UNKNOWN) > 1 or min(new, default=0) < UNKNOWN or 0 in new[len(old) :]:
        raise ValueError(f"{list(old)} cannot become {list(new)}")
    # Axes that stay as they are can stay sharded.
    front = back = 0
    lengths = [old[axis] if n == 0 else n for axis, n in enumerate(new)]

    def stays(was: int, now: int) -> bool:
        if now == UNKNOWN and (others := math.prod(n for n in lengths if n != UNKNOWN)):
            return old.count(UNKNOWN) == lengths.count(UNKNOWN) - (was != UNKNOWN) and (
                abs(math.prod(old)) == others * abs(was)
            )
        return was == now

    while front < min(len(old), len(new)) and (not new[front] or stays(old[front], new[front])):
        front += 1
    while front + back < min(len(old), len(new)) and stays(old[~back], lengths[~back]):
        back += 1
    return apply(RESHAPE, x, keep=(front, back), to=tuple(lengths[front : len(new) - back]))


def _replace_axes(x: Any, start: int, stop: int, to: Shape) -> Any:
    return apply(RESHAPE, x, keep=(start, x.ndim - stop), to=to)


@method()
def flatten(x: Any, start_axis: int = 0, stop_axis: int = -1) -> Any:
    if not checked(x).ndim:
        return unsqueeze(x, 0)
    return _replace_axes(x, axis_of(start_axis, x.ndim), axis_of(stop_axis, x.ndim) + 1, (UNKNOWN,))


@method()
def unsqueeze(x: Any, axis: int | Sequence[int]) -> Any:
    for each in as_shape(axis):
        at = axis_of(each, checked(x).ndim + 1)
        x = _replace_axes(x, at, at, (1,))
    return x


@method()
def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Any:
    axes = as_shape(() if axis is None else axis) or range(checked(x).ndim)
    for at in sorted({axis_of(each, x.ndim) for each in axes}, reverse=True):
        x = _replace_axes(x, at, at + 1, ()) if x.shape[at] == 1 else x
    return x


def _transpose_rule(x: Shape, *, perm: Shape) -> Rule:
    dims = rules.factors(len(perm))
    return Rule((dims,), tuple(dims[axis] for axis in perm))


TRANSPOSE = define(
    "transpose",
    lambda xp, x, *, perm: x.transpose(perm),
    lambda xp, g, y, x, *, perm: g.transpose(tuple(map(perm.index, range(len(perm))))),
    rule=_transpose_rule,
    examples=[example((2, 3, 4), perm=(1, 2, 0))],
)


@method()
def transpose(x: Any, perm: Sequence[int]) -> Any:
    order = tuple(axis_of(axis, checked(x).ndim) for axis in perm)
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"perm must name each of {x.ndim} axes once, unlike {list(perm)}")
    return apply(TRANSPOSE, x, perm=order)


def swap_last_axes(x: Any) -> Any:
    return transpose(x, [*range(x.ndim - 2), -1, -2])


Value.T = property(lambda x: transpose(x, range(x.ndim)[::-1]))  # type: ignore[attr-defined]


def _concat_rule(*shapes: Shape, axis: int) -> Rule:
    dims = rules.factors(len(shapes[0]))
    lengths = [shape[axis] if axis < len(shape) else 0 for shape in shapes]
    total = UNKNOWN if UNKNOWN in lengths else sum(lengths)
    *inputs, output = ((*dims[:axis], n, *dims[axis + 1 :]) for n in [*lengths, total])
    return Rule(tuple(inputs), output)


def _concat_gradient(xp: Any, index: int, g: Any, y: Any, *xs: Any, axis: int) -> Any:
    start = sum(x.shape[axis] for x in xs[:index])
    return g[
        (builtins.slice(None),) * axis + (builtins.slice(start, start + xs[index].shape[axis]),)
    ]


CONCAT = define(
    "concat",
    lambda xp, *xs, axis: xp.concatenate(xs, axis),
    _concat_gradient,
    rule=_concat_rule,
    variadic=True,
    examples=[example((3, 2), (3, 1), (3, 4), axis=1)],
)


def concat(x: Sequence[Any], axis: int = 0) -> Any:
    if len({checked(each).dtype for each in x}) != 1:
        raise TypeError("concat needs one or more tensors, all of one dtype")
    return apply(CONCAT, *x, axis=axis_of(axis, x[0].ndim))


def stack(x: Sequence[Any], axis: int = 0) -> Any:
    return concat([unsqueeze(each, axis) for each in x], axis)


def _slice_rule(x: Shape, *, axis: int, span: tuple[Any, ...]) -> Rule:
    dims = rules.factors(len(x))
    length = len(range(1 << 60 if x[axis] == UNKNOWN else x[axis])[builtins.slice(*span)])
    if x[axis] == UNKNOWN and length != 1:  # a 1 must be known, as it broadcasts
        length = UNKNOWN
    before, after = ((*dims[:axis], n, *dims[axis + 1 :]) for n in (x[axis], length))
    return Rule((before,), after)


def _key(axis: int, span: tuple[Any, ...]) -> tuple[builtins.slice, ...]:
    return (builtins.slice(None),) * axis + (builtins.slice(*span),)


def _slice_gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: int, span: tuple[Any, ...]) -> Any:
    result = xp.zeros(x.shape, g.dtype)
    result[_key(axis, span)] = g
    return result


SLICE = define(
    "strided_slice",
    lambda xp, x, *, axis, span: x[_key(axis, span)],
    _slice_gradient,
    rule=_slice_rule,
    examples=[example((3, 5), axis=1, span=(1, None, 2))],
)


def slice(input: Any, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int]) -> Any:
    for axis, start, end in zip(axes, starts, ends, strict=True):
        input = apply(SLICE, input, axis=axis_of(axis, checked(input).ndim), span=(start, end, 1))
    return input


@method()
def split(x: Any, num_or_sections: int | Sequence[int], axis: int = 0) -> list[Any]:
    length, sizes = checked(x).shape[axis_of(axis, x.ndim)], num_or_sections
    sizes = [length // sizes] * sizes if isinstance(sizes, int) else sizes
    sizes = [length - sum(sizes) - 1 if size == UNKNOWN else size for size in sizes]
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"a length of {length} cannot be split into {num_or_sections}")
    ends = np.cumsum(sizes).tolist()
    return [slice(x, [axis], [end - n], [end]) for n, end in zip(sizes, ends, strict=True)]


def check_integers(ids: Any, what: str) -> None:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{what}s must be integers, not {ids.dtype}")


def check_ids(ids: Any, count: int, what: str) -> None:
    """Check ids that are on the host. NumPy would count a negative one from the end."""
    check_integers(ids, what)
    if ids.size and (wrong := (ids < 0) | (ids >= count)).any():
        raise ValueError(out_of_range(what, int(ids[wrong][0]), count))


def _lookup(xp: Any, table: Any, ids: Any) -> Any:
    if xp is not np:
        check_integers(ids, "id")
        return gpu_ops.lookup(table, ids)
    check_ids(ids, len(table), "id")
    return table[ids]


def _lookup_gradient(xp: Any, g: Any, y: Any, table: Any, ids: Any) -> Any:
    result = xp.zeros(table.shape, g.dtype)
    xp.add.at(result, ids, g)
    return result


def _lookup_rule(table: Shape, ids: Shape) -> Rule:
    dims = rules.factors(len(ids) + len(table) - 1)
    return Rule((("rows", *dims[len(ids) :]), dims[: len(ids)]), dims)


LOOKUP = define(
    "embedding",
    _lookup,
    _lookup_gradient,
    None,
    rule=_lookup_rule,
    examples=[example((5, 3), Ids((4, 2), 5))],
)


def _as_ids(x: Any, rows: Any) -> Any:
    """Return rows of `x` as a constant beside it, with the negative ones counted from the end."""
    length = max(x.shape[0], 0)
    if not devices.is_array(rows):
        rows = np.asarray(rows)
    xp = devices.library_of(rows)
    with devices.working_on(rows):
        if rows.dtype.kind == "i":
            rows = rows.astype(np.int64, copy=False)
            rows = xp.where(rows < 0, rows + length, rows)
    if xp is np and isinstance(x, Tensor) and x.place != devices.CPU:
        check_ids(rows, length, "id")  # The GPU would report a bad one only later.
    return beside(x, rows)


@method()
def __getitem__(x: Any, key: Any) -> Any:
    """Integers, slices, None and ..., or else one array of rows."""
    if isinstance(key, Value):
        return apply(LOOKUP, x, key)
    if isinstance(key, list) or devices.is_array(key):
        return apply(LOOKUP, x, _as_ids(x, key))
    keys = key if isinstance(key, tuple) else (key,)
    axis, spare = 0, x.ndim - sum(each is not None and each is not ... for each in keys)
    if spare < 0:
        raise IndexError(f"too many indices for the shape {x.shape}")
    for each in keys:
        if each is ...:
            axis += spare
        elif each is None:
            x, axis = unsqueeze(x, axis), axis + 1
        elif isinstance(each, builtins.slice):
            span = each.start, each.stop, each.step
            x, axis = x if span == (None,) * 3 else apply(SLICE, x, axis=axis, span=span), axis + 1
        else:
            at, length = operator.index(each), x.shape[axis]
            if length != UNKNOWN and not -length <= at < length:
                raise IndexError(f"there is no index {at} in a length of {length}")
            row = apply(SLICE, x, axis=axis, span=(at, at + 1 or None, 1))
            x = _replace_axes(row, axis, axis + 1, ())
    return x
