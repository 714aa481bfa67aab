"""`x[key]` and `x[key] = value`, which take NumPy's keys and are made of the indexing ops."""

import operator
from typing import Any

import numpy as np

from oarlock.errors import Error
from oarlock.graph import devices, rules
from oarlock.graph.dispatch import apply, constant_for
from oarlock.graph.ops.arithmetic import sum_to
from oarlock.graph.ops.indexing import GATHER, LOOKUP, SLICE, Span, check_ids
from oarlock.graph.ops.layout import cast, replace_axes, squeeze, transpose, unsqueeze
from oarlock.graph.rules import UNKNOWN, Rule, Shape
from oarlock.graph.table import Ids, define, example
from oarlock.graph.tensor import Tensor
from oarlock.graph.value import Value, method, needs_gradient

# The output has a row for each axis, with the positions of the elements that are not zero.
NONZERO = define(
    "nonzero",
    lambda xp, mask: xp.stack(xp.nonzero(mask)).astype("int64", copy=False),
    rule=lambda mask: Rule((mask,), (len(mask), UNKNOWN)),
    dtype=lambda _: "int64",
    examples=[example(Ids((4, 3), 2))],
)


def _is_array(item: Any) -> bool:
    """Say whether an item of a key is a mask or a set of ids, and not a single position."""
    return isinstance(item, Value | list | tuple | range) or devices.is_array(item)


def _as_array(item: Any) -> Any:
    """Return a list as a NumPy array. A tensor, a variable or an array stays as it is."""
    if isinstance(item, Value) or devices.is_array(item):
        return item
    if len(item) == 0:
        return np.zeros(0, np.int64)
    return np.asarray(item)


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype.kind == "b"


def _as_ids(x: Any, axis: int, positions: Any) -> Any:
    """Return positions on an axis of `x` as ids. In an array, negative ones count from the end."""
    if isinstance(positions, Value):
        return positions
    length = max(x.shape[axis], 0)
    xp = devices.library_of(positions)
    with devices.working_on(positions):
        if positions.dtype.kind == "i":
            positions = positions.astype(np.int64, copy=False)
            positions = xp.where(positions < 0, positions + length, positions)
    if xp is np and isinstance(x, Tensor) and x.place != devices.CPU:
        check_ids(positions, length, "id")  # The GPU would report a bad id only later.
    return constant_for(x, positions)


def _ids_of_mask(x: Any, axis: int, mask: Any) -> list[Any]:
    """Return the ids that a mask selects, for each of the axes that it covers from `axis` on."""
    covered = x.shape[axis : axis + mask.ndim]
    pairs = zip(covered, mask.shape, strict=True)
    if not covered or any(own != its and UNKNOWN not in (own, its) for own, its in pairs):
        raise IndexError(f"a mask of the shape {list(mask.shape)} does not fit {covered}")
    if not isinstance(mask, Value):
        mask = constant_for(x, mask)
    positions = apply(NONZERO, mask)
    return [_select(positions, 0, each) for each in range(mask.ndim)]


def _select(x: Any, axis: int, position: int) -> Any:
    """Take one position of an axis, and remove that axis."""
    length = x.shape[axis]
    if length != UNKNOWN and not -length <= position < length:
        raise IndexError(f"there is no index {position} in a length of {length}")
    span: Span = (position, position + 1, 1)
    if position == -1:
        span = (-1, None, 1)
    return replace_axes(apply(SLICE, x, axis=axis, span=span), axis, axis + 1, ())


def _gather(x: Any, ids_by_axis: dict[int, Any]) -> Any:
    """Index some axes by arrays. Unless those axes are neighbours, the new axes come first."""
    axes = list(ids_by_axis)
    if axes == [0]:
        return apply(LOOKUP, x, ids_by_axis[0])
    if axes[-1] - axes[0] < len(axes):
        return apply(GATHER, x, *ids_by_axis.values(), axis=axes[0])
    others = [axis for axis in range(x.ndim) if axis not in axes]
    return apply(GATHER, transpose(x, axes + others), *ids_by_axis.values(), axis=0)


def _items_of(key: Any) -> list[Any]:
    if not isinstance(key, tuple):
        key = (key,)
    if any(isinstance(item, bool) for item in key):  # Python would take it for 0 or 1.
        raise IndexError("True or False alone cannot be an index; use a number, None or a mask")
    return [_as_array(item) if _is_array(item) else item for item in key]


def _axes_taken(item: Any) -> int:
    if item is None or item is ...:
        return 0
    if _is_mask(item):
        return int(item.ndim)
    return 1


@method()
def __getitem__(x: Any, key: Any) -> Any:
    """Index `x` with integers, slices, None, `...`, masks, and lists or arrays of positions.

    As in Paddle, the integers and the slices apply first, and the arrays to what remains.
    """
    items = _items_of(key)
    axes_in_ellipsis = x.ndim - sum(map(_axes_taken, items))
    if axes_in_ellipsis < 0:
        raise IndexError(f"too many indices for the shape {x.shape}")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one `...`")

    ids_by_axis: dict[int, Any] = {}
    axis = 0
    for item in items:
        if item is ...:
            axis += axes_in_ellipsis
        elif item is None:
            x = unsqueeze(x, axis)
            axis += 1
        elif isinstance(item, slice):
            start, stop, step = (_bound(each) for each in (item.start, item.stop, item.step))
            if (start, stop, step) != (None, None, None):
                x = apply(SLICE, x, axis=axis, span=(start, stop, step))
            axis += 1
        elif _is_mask(item):
            ids_by_axis.update(enumerate(_ids_of_mask(x, axis, item), start=axis))
            axis += item.ndim
        elif _is_array(item):
            ids_by_axis[axis] = _as_ids(x, axis, item)
            axis += 1
        else:
            x = _select(x, axis, operator.index(item))
    if ids_by_axis:
        return _gather(x, ids_by_axis)
    return x


def _bound(number: Any) -> int | None:
    if number is None:
        return None
    return operator.index(number)


# An assignment numbers the elements of `x`, and indexes those numbers with its key. So one op,
# which writes values at such numbers, serves every kind of key.
NUMBER = define(
    "number_elements",
    lambda xp, x: xp.arange(x.size, dtype="int64").reshape(x.shape),
    rule=rules.unchanged,
    dtype=lambda _: "int64",
    examples=[example((4, 3))],
)


def _put(xp: Any, x: Any, numbers: Any, value: Any) -> Any:
    result = xp.append(x, xp.zeros(1, x.dtype))
    result[_without_repeats(xp, numbers, x.size)] = value
    return result[:-1].reshape(x.shape)


def _put_gradient_of_value(xp: Any, grad: Any, out: Any, x: Any, numbers: Any, value: Any) -> Any:
    padded = xp.append(grad, xp.zeros(1, grad.dtype))
    return sum_to(padded[_without_repeats(xp, numbers, x.size)], value.shape)


def _without_repeats(xp: Any, numbers: Any, size: int) -> Any:
    """Keep only the last use of each element's number, and point the others at a spare element.

    A value that a later one replaces then gets no gradient. The host decides which is last, because
    a GPU writes in any order.
    """
    flat = devices.to_host(numbers).ravel()
    uses = np.arange(flat.size)
    last_use = np.empty(size, np.int64)
    last_use[flat] = uses
    return xp.asarray(np.where(last_use[flat] == uses, flat, size).reshape(numbers.shape))


def _put_rule(x: Shape, numbers: Shape, value: Shape) -> Rule:
    pairs = zip(reversed(value), reversed(numbers), strict=False)
    if len(value) > len(numbers) or any(
        given not in (1, due, UNKNOWN) and due != UNKNOWN for given, due in pairs
    ):
        raise ValueError(f"a value of {list(value)} does not fit the items of {list(numbers)}")
    return rules.unchanged(x, numbers, value)


PUT = define(
    "set_value",
    _put,
    lambda xp, grad, out, x, numbers, value: _put(xp, grad, numbers, 0),
    None,
    _put_gradient_of_value,
    rule=_put_rule,
    examples=[example((4, 3), Ids((2, 2), 11), (2,)), example((3,), Ids((5,), 3), (5,))],
)


def _assigned_value(x: Any, value: Any, ndim: int) -> Any:
    """Return a value in the dtype of `x`, without surplus leading axes of length 1."""
    if not isinstance(value, Value):
        value = constant_for(x, value, x.dtype)
    for _ in range(value.ndim - ndim):
        value = squeeze(value, 0)
    return cast(value, x.dtype)


def setitem(x: Any, index: Any, value: Any) -> Any:
    """Return a copy of `x` in which `x[index]` is replaced by a value, which may broadcast."""
    numbers = apply(NUMBER, x)[index]
    return apply(PUT, x, numbers, _assigned_value(x, value, numbers.ndim))


@method()
def __setitem__(x: Any, key: Any, value: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError("a program's variable cannot change; use x = static.setitem(x, key, value)")
    if _is_recorded(x, value):
        numbers = apply(NUMBER, x)[key]
        _record_assignment(x, numbers, _assigned_value(x, value, numbers.ndim))
    else:
        _overwrite(x, key, value)
        x._note_overwriting()


def _is_recorded(x: Tensor, value: Any) -> bool:
    """Say whether a gradient must pass through an assignment to `x`."""
    if x.dtype.kind != "f":
        return False
    involved = [x]
    while involved[-1]._viewed is not None:
        involved += involved[-1]._viewed.inputs
    if isinstance(value, Tensor):
        involved.append(value)
    return any(needs_gradient(PUT, [each]) for each in involved)


def _record_assignment(x: Tensor, numbers: Any, value: Tensor) -> None:
    """Give new values and a new origin to a tensor, and to those that it is a view of."""
    is_leaf = x._origin is None and not x._origin_freed
    is_parameter = type(x) is not Tensor  # Even a frozen one must stay in its optimizer's memory.
    if is_parameter or (is_leaf and not x.stop_gradient):
        raise Error("assign to a parameter, or to a leaf that needs a gradient, inside no_grad()")
    result = apply(PUT, x, numbers, value)
    if x._viewed is not None:
        op, (source,), attrs = x._viewed
        numbers_in_source = apply(op, apply(NUMBER, source), **attrs).flatten()[numbers]
        _record_assignment(source, numbers_in_source, value)
    x._become(result)


def _overwrite(x: Tensor, key: Any, value: Any) -> None:
    """Write into a tensor's memory. With a key that has no arrays, only the items are touched."""
    if any(map(_is_array, _items_of(key))):
        x.set_value(setitem(x, key, value))
        return
    view = __getitem__(x, key)
    value = _assigned_value(x, value, view.ndim)
    _put_rule(x._shape, view._shape, value._shape)
    with devices.working_on(x.array):
        view.array[...] = x.place.hold(value.array)
