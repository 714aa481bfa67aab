"""Sends an op to eager or static mode, whichever its inputs belong to."""

from typing import Any

import numpy as np

from oarlock.graph import devices, program, rules
from oarlock.graph.program import Variable
from oarlock.graph.table import Op, define, example, given_dtype
from oarlock.graph.tensor import Tensor, compute
from oarlock.graph.value import Value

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
    for each in inputs:
        if not isinstance(each, Tensor):
            break
    else:
        if inputs or program.in_dynamic_mode():
            return compute(op, inputs, attrs)
    if not all(isinstance(each, Variable) for each in inputs):
        kinds = ", ".join(type(each).__name__ for each in inputs)
        raise TypeError(
            f"{op.name} needs only tensors, or only a program's variables, not {kinds}; convert "
            "arrays with to_tensor, and make a program's layers in static mode"
        )
    return program.default_main_program().global_block().append(op, inputs, attrs)


def as_shape(shape: Any) -> rules.Shape:
    return tuple(map(int, shape if np.iterable(shape) else [shape]))


def checked(x: Any) -> Any:
    if not isinstance(x, Value):
        raise TypeError(f"expected a tensor, not {type(x).__name__}; convert it with to_tensor")
    return x


def to_tensor(data: Any, dtype: Any = None, place: Any = None, stop_gradient: bool = True) -> Any:
    """A copy of the data. Python's floats become float32."""
    if isinstance(data, Variable):
        return data
    array = data.array if isinstance(data, Tensor) else data
    if not hasattr(array, "dtype"):
        array = np.array(data, dtype)
        array = array.astype(np.float32) if dtype is None and array.dtype == float else array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers, not {array.dtype}")
    if program.in_dynamic_mode():
        target = devices.as_place(place) if place else devices.current()
        value: Any = Tensor(target.copy(array, dtype or array.dtype))
    else:
        value = apply(CONSTANT, values=np.array(devices.to_host(array), dtype))
    value.stop_gradient = stop_gradient
    return value


def beside(x: Any, data: Any, dtype: Any = None) -> Any:
    """A number or an array, as a constant in the mode and the place of `x`."""
    if isinstance(checked(x), Tensor):
        if not devices.is_array(data):
            data = np.asarray(data, dtype)
        if dtype is None or data.dtype == dtype:
            return Tensor(x.place.hold(data))
        return Tensor(x.place.copy(data, dtype))
    values = devices.as_numpy(data, dtype).copy()
    block = program.default_main_program().global_block()
    if values.ndim:
        return block.append(CONSTANT, [], {"values": values})
    return block.append(FILL, [], {"shape": (), "value": values.item(), "dtype": values.dtype})
