"""Sends an op to eager or static mode, whichever its inputs belong to, and makes constants."""

from typing import Any

import numpy as np

from oarlock.graph import devices, program, rules
from oarlock.graph.program import Variable
from oarlock.graph.table import Op, define, example, given_dtype
from oarlock.graph.tensor import Tensor, as_array, compute
from oarlock.graph.value import Value

# These two ops are defined here instead of in ops/, because all the others need constants.
CONSTANT = define(
    "assign_value",
    lambda xp, *, values: xp.array(values),
    rule=lambda *, values: rules.source(shape=values.shape),
    dtype=lambda *, values: values.dtype,
    examples=[example(values=np.eye(3))],
)
FILL = define(
    "fill_constant",
    lambda xp, *, shape, value, dtype: xp.full(shape, value, dtype),
    rule=rules.source,
    dtype=given_dtype,
    examples=[example(shape=(3, 2), value=1.5, dtype="float64")],
)


def apply(op: Op, /, *inputs: Any, **attrs: Any) -> Any:
    """Compute an op on tensors, or append it to the default program for variables.

    An op with no inputs follows the current mode.
    """
    # Every eager op passes through here, and this loop is quicker than all().
    for each in inputs:
        if not isinstance(each, Tensor):
            return _append(op, inputs, attrs)
    if program.state.tracer:
        return program.state.tracer.record(apply, op, *inputs, **attrs)
    if inputs or program.in_dynamic_mode():
        return compute(op, inputs, attrs)
    return _append(op, inputs, attrs)


def _append(op: Op, inputs: tuple[Any, ...], attrs: dict[str, Any]) -> Variable:
    if not all(isinstance(each, Variable) for each in inputs):
        kinds = ", ".join(type(each).__name__ for each in inputs)
        raise TypeError(
            f"{op.name} needs only tensors, or only a program's variables, not {kinds}; convert "
            "arrays with to_tensor, and make a program's layers in static mode"
        )
    return program.default_main_program().global_block().append(op, inputs, attrs)


def as_shape(shape: Any) -> rules.Shape:
    """Return one integer, or any iterable of integers, as a tuple."""
    if np.iterable(shape):
        return tuple(map(as_int, shape))
    return (as_int(shape),)


def as_int(number: Any) -> int:
    """Return a length, an axis or a count as an integer. In eager mode it may be a tensor."""
    if isinstance(number, Variable):
        raise TypeError(
            f"{number.name} has no value while its program is built, so it cannot be a length; "
            "give a number, or -1 for a length that the feed decides"
        )
    return int(number)


def checked(x: Any) -> Any:
    """Return `x` if it is a tensor or a variable, and otherwise raise TypeError."""
    if not isinstance(x, Value):
        raise TypeError(f"expected a tensor, not {type(x).__name__}; convert it with to_tensor")
    return x


def to_tensor(data: Any, dtype: Any = None, place: Any = None, stop_gradient: bool = True) -> Any:
    """Return a copy of the data as a tensor, or in static mode as a constant of the program.

    Python's floats become float32. A program's variable is returned as it is.
    """
    if isinstance(data, Variable):
        return data
    array = as_array(data)
    if program.state.tracer:
        return program.state.tracer.record(to_tensor, array, dtype, place, stop_gradient)
    if not hasattr(array, "dtype"):
        array = np.array(data, dtype)
        if dtype is None and array.dtype == float:
            array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers, not {array.dtype}")

    value: Any
    if program.in_dynamic_mode():
        value = Tensor(devices.place_or_current(place).copy(array, dtype or array.dtype))
    else:
        value = apply(CONSTANT, values=np.array(devices.to_host(array), dtype))
    value.stop_gradient = stop_gradient
    return value


def constant_for(x: Any, data: Any, dtype: Any = None) -> Any:
    """Return a number or an array as a constant that an op can take together with `x`.

    For a tensor that is a tensor in the same place, and for a variable it is a variable.
    """
    if program.state.tracer:
        return program.state.tracer.record(constant_for, x, data, dtype)
    if isinstance(checked(x), Tensor):
        if not devices.is_array(data):
            data = np.asarray(data, dtype)
        if dtype is None or data.dtype == dtype:
            return Tensor(x.place.hold(data))
        return Tensor(x.place.copy(data, dtype))
    values = devices.as_numpy(data, dtype).copy()
    if values.ndim == 0:
        return _append(FILL, (), {"shape": (), "value": values.item(), "dtype": values.dtype})
    return _append(CONSTANT, (), {"values": values})
