"""Says how to pickle the objects that plain pickling would spoil, to the ranks and back.

A class is known here only by its name, and a library is used only through the objects at hand or
through `sys.modules`. So nothing is imported that the caller has not imported itself.
"""

import operator
import os
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any

# A reducer returns what `__reduce__` would, or NotImplemented for the usual way.
Reducer = Callable[[Any], Any]


class Unsendable(pickle.PicklingError):
    """An object cannot go to another process. The `fix` says what to do instead."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.fix = fix


class Reducers:
    """The reducers for what the ranks send back. Those for the way out are in a subclass."""

    def __init__(self) -> None:
        self._by_name: dict[str, Reducer] = {
            "_ctypes.PyCArrayType": _reduce_c_array_class,
            "_io.TextIOWrapper": _refuse_writable_file,
            "builtins.type": _reduce_c_metaclass,
            "multiprocessing.connection.Connection": _refuse_connection,
            "multiprocessing.shared_memory.ShareableList": _refuse_own_shared_memory,
            "multiprocessing.shared_memory.SharedMemory": _refuse_own_shared_memory,
            "paddle.base.framework.EagerParamBase": _reduce_paddle_parameter,
        }
        self._by_class: dict[type, Reducer | None] = {}

    def reduce(self, obj: Any) -> Any:
        """Return how to pickle an object, or NotImplemented for the usual way."""
        kind = type(obj)
        if kind not in self._by_class:
            self._by_class[kind] = self._choose(kind)
        reducer = self._by_class[kind]
        if reducer is None:
            return NotImplemented
        return reducer(obj)

    def _choose(self, kind: type) -> Reducer | None:
        for name in class_names(kind):
            if name in self._by_name:
                return self._by_name[name]
        if hasattr(kind, "fileno") and _pickles_its_attributes(kind):
            return _refuse_bare_descriptor
        return None


def class_names(kind: type) -> list[str]:
    """Return the full names of a class and of its bases, the nearest first."""
    return [f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__]


def resource_tracker() -> Any:
    """Return multiprocessing's link to the process that removes leftover names, if it is loaded."""
    return getattr(sys.modules.get("multiprocessing.resource_tracker"), "_resource_tracker", None)


def _refuse_connection(connection: Any) -> Any:
    if not connection.closed:
        raise Unsendable("its descriptor means nothing in another process")
    return NotImplemented


def _refuse_own_shared_memory(memory: Any) -> Any:
    """Refuse memory that a resource tracker of the rank's own is about to remove."""
    if resource_tracker()._pid is not None:
        raise Unsendable(
            "the rank's shared memory is removed when the rank exits",
            "create it in the caller, and pass it in",
        )
    return NotImplemented


def _refuse_writable_file(file: Any) -> Any:
    """cloudpickle turns a readable file into a StringIO, which would swallow all writes."""
    if file not in (sys.stdout, sys.stderr) and not file.closed and file.writable():
        raise Unsendable("it is an open file", "pass its path instead")
    return NotImplemented


def _pickles_its_attributes(kind: type) -> bool:
    """Say whether a class leaves pickling to `object`, which copies the instance's attributes."""
    methods = "__getstate__", "__reduce__", "__reduce_ex__"
    return all(getattr(kind, name, None) is getattr(object, name, None) for name in methods)


def _refuse_bare_descriptor(obj: Any) -> Any:
    """Refuse an object that holds its descriptor as a number, unless that of a standard stream."""
    try:
        descriptor = obj.fileno()
        os.fstat(descriptor)
    except Exception:  # It is closed, or only looks like a file.
        return NotImplemented
    numbers = [value for value in getattr(obj, "__dict__", {}).values() if type(value) is int]
    if descriptor > 2 and descriptor in numbers:
        raise Unsendable("its descriptor means nothing in another process")
    return NotImplemented


def _reduce_c_array_class(kind: Any) -> Any:
    """No module has a class like `c_int * 3` under its name, but that product finds it again."""
    if hasattr(kind, "_length_") and kind is kind._type_ * kind._length_:
        return operator.mul, (kind._type_, kind._length_)
    return NotImplemented


def _reduce_c_metaclass(kind: type) -> Any:
    """No module has the metaclass of a C structure or union, so it is found through their bases."""
    if c_types := sys.modules.get("_ctypes"):
        for base in c_types.Structure, c_types.Union:
            if kind is type(base):
                return type, (base,)
    return NotImplemented


def _reduce_paddle_parameter(parameter: Any) -> Any:
    """Paddle's own pickle of a parameter is that of a plain tensor, which has only its values."""
    base = sys.modules["paddle.base.framework"].EagerParamBase
    if type(parameter).__reduce_ex__ is not base.__reduce_ex__:
        return NotImplemented
    values = parameter.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    state = {
        **vars(parameter),
        "persistable": parameter.persistable,
        "stop_gradient": parameter.stop_gradient,
    }
    arguments = type(parameter), base, values, parameter.name
    # Pickle's order is: callable, arguments, state, list items, dict items, setter of the state.
    return _rebuild_paddle_parameter, arguments, state, None, None, _set_attributes


def _rebuild_paddle_parameter(kind: Any, base: Any, values: tuple[Any, Any], name: str) -> Any:
    rebuild, arguments = values
    tensor = rebuild(*arguments)
    parameter = base.__new__(kind)
    base.__init__(parameter, list(tensor.shape), tensor.dtype, name=name)
    parameter.get_tensor()._share_data_with(tensor.get_tensor())
    _reserve_paddle_name(name)
    return parameter


def _reserve_paddle_name(name: str) -> None:
    """Keep Paddle from giving a new parameter this name, by which optimizers keep their state.

    In "linear_2.w_0", each of the two numbers comes from a counter for the text before it.
    """
    counters = sys.modules["paddle.base.unique_name"].generator.ids
    for number in re.finditer(r"_(\d+)(?=\.|$)", name):
        prefix = name[: number.start()]
        counters[prefix] = max(counters[prefix], int(number[1]) + 1)


def _set_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(obj, name, value)
