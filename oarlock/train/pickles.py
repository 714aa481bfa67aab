"""Reads and writes pickles that hold only arrays and plain values, and runs no code from them.

A pickle is a program. It names functions, and calls them with arguments of its choice. The reader
here never imports what a pickle names. It has a stand-in for each of the few names that Paddle's
files use, and refuses all others. Even NumPy's own constructors are replaced, because they can be
made to treat a file's bytes as pointers.
"""

import io
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.kernels.arrays.dtypes import is_bfloat16
from oarlock.train.safetensors_io import damaged


def serialize(values: Iterable[Any], protocol: int) -> bytes:
    """Return one pickle for each value, end to end. An array that they share is stored once."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, protocol)
    for value in values:
        pickler.dump(value)
    return buffer.getvalue()


def read(file: BinaryIO, path: str) -> list[Any]:
    """Return the value of each pickle in a file."""
    size = os.fstat(file.fileno()).st_size
    # A damaged length must not make the reader ask for more memory than the whole file takes.
    source = SimpleNamespace(read=lambda count: file.read(min(count, size)), readline=file.readline)
    unpickler = _Unpickler(source, encoding="latin1")  # This reads Python 2's bytes as text.
    values = []
    try:
        while file.tell() < size:
            values.append(unpickler.load())
        return list(_finish(values, {}))
    except _Refused as refused:
        raise Error(
            f"{path} holds {refused}, and oarlock loads only arrays of numbers and plain values, "
            "because anything else could run code; save it again with only those"
        ) from None
    except Exception as error:  # A damaged pickle can fail in any way at all.
        if isinstance(error, MemoryError | OSError) or interrupts.is_interrupt(error):
            raise
        raise damaged(path, "its pickle is cut short or invalid") from None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Write an array without naming NumPy's private modules, which differ between 1 and 2."""
        if not isinstance(value, np.ndarray):
            return NotImplemented
        if is_bfloat16(value.dtype):
            value = value.view(np.uint16)  # This is how Paddle stores bfloat16.
        return np.ndarray, (0,), (1, value.shape, value.dtype, False, value.tobytes())


class _Refused(Exception):
    """The pickle asks for something that has no stand-in. The argument says what."""


class _DType:
    """Stands in for `numpy.dtype`."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
            raise _Refused(f"an array of the dtype {code[:20]!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for `numpy.ndarray`, which a pickle first makes empty and then fills."""

    def __setstate__(self, state: Any) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: _DType, shape: Any, order: Any) -> Any:
    if isinstance(data, str):
        data = data.encode("latin1")
    array = np.frombuffer(data, dtype.dtype).reshape(shape, order=order)
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _dense_tensor(source: Any, variables: Any = None) -> Any:
    """Stand in for `eval("data", {"data": array})`, as Paddle writes a tensor of static mode."""
    if not isinstance(source, str) or source != "data":
        raise _Refused("a call of eval")
    return variables["data"]


_STAND_INS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # Protocol 2 has no bytes.
    "builtins.bytes": lambda: b"",
    "builtins.complex": complex,
    "builtins.eval": _dense_tensor,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "builtins.tuple": tuple,
    "collections.OrderedDict": OrderedDict,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C")[()],
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.dtype": _DType,
    "numpy.ndarray": lambda _: _Array(),
}


class _Unpickler(pickle._Unpickler):
    """This extends the reader in Python, as one damaged byte can make that in C fill the memory."""

    dispatch = pickle._Unpickler.dispatch.copy()
    # A bytearray is allocated before it is read, so it is read as bytes instead.
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]
    # These find a function in a cache of the process, without asking `find_class`.
    del dispatch[pickle.EXT1[0]], dispatch[pickle.EXT2[0]], dispatch[pickle.EXT4[0]]

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        stand_in = _STAND_INS.get(f"{module}.{name}")
        if stand_in is None:
            raise _Refused(repr(f"{module}.{name}"[:100]))
        # A pickle can set attributes on what it is given, so it gets a function of its own.
        return lambda *arguments: stand_in(*arguments)


def _finish(value: Any, finished: dict[int, Any]) -> Any:
    """Return the value with arrays in place of their stand-ins. What was shared stays shared."""
    if isinstance(value, _Array):
        return value.array
    if isinstance(value, _DType):
        return value.dtype
    if callable(value):
        raise _Refused("a class or a function")
    if not isinstance(value, dict | list | tuple):
        return value
    if id(value) not in finished:
        items: list[Any]
        if isinstance(value, dict):
            items = [(key, _finish(item, finished)) for key, item in value.items()]
        else:
            items = [_finish(item, finished) for item in value]
        finished[id(value)] = type(value)(items)
    return finished[id(value)]
