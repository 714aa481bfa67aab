"""The structures and constants of PMIx's binary interface, for versions 3 and later."""

import ctypes
from collections.abc import Mapping
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p
from typing import Any

SUCCESS = 0
ERR_NOT_SUPPORTED = -47
OPERATION_SUCCEEDED = -157  # A call returns this if it has finished, and will make no callback.
ALL_RANKS = 0xFFFFFFFE
_INFO, _ARRAY = 24, 39


class Rank(c_uint32):
    """PMIx tells a rank from any other number."""


class Proc(ctypes.Structure):
    _fields_ = (("namespace", c_char * 256), ("rank", c_uint32))


class Bytes(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("size", c_size_t))


class _Array(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("items", c_void_p))


class Info(ctypes.Structure):
    """A key with a value. In C, `data` is a union of all types."""

    _fields_ = (
        ("key", c_char * 512),
        ("flags", c_uint32),
        ("_padding", c_uint32),
        ("type", c_uint16),
        ("data", c_void_p * 3),
    )

    def as_bytes(self) -> bytes:
        """Return a value that is text or bytes."""
        value = Bytes.from_buffer(self.data)
        if self.type == _CODES[c_char_p]:
            return ctypes.string_at(value.start)
        return ctypes.string_at(value.start, value.size)


_CODES: dict[type, int] = {
    c_bool: 1,
    c_char_p: 3,
    c_uint16: 13,
    c_uint32: 14,
    Rank: 40,
}

Procs = POINTER(Proc)
Infos = POINTER(Info)
Done = ctypes.CFUNCTYPE(None, c_int, c_void_p)
FenceDone = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, c_void_p, c_void_p)
GroupDone = ctypes.CFUNCTYPE(None, c_int, Infos, c_size_t, c_void_p, c_void_p, c_void_p)

# The library reads what it is given later, on its own thread. So Python must not free it.
_kept: list[object] = []


def keep(value: Any) -> Any:
    _kept.append(value)
    return value


def infos(*entries: Mapping[str, Any]) -> "ctypes.Array[Info]":
    """Build an array of keys and values. A value is text, C data or a mapping."""
    pairs = [pair for each in entries for pair in each.items()]
    array = keep((Info * len(pairs))())
    for info, (key, value) in zip(array, pairs, strict=True):
        info.key = key.encode()
        if isinstance(value, str):
            value = c_char_p(value.encode(errors="surrogateescape"))
        elif isinstance(value, Mapping):
            value = _Array(_INFO, len(value), ctypes.addressof(infos(value)))
        if isinstance(value, _Array):
            info.type, value = _ARRAY, c_void_p(ctypes.addressof(keep(value)))
        else:
            info.type = _CODES[type(value)]
        ctypes.memmove(info.data, ctypes.byref(keep(value)), ctypes.sizeof(value))
    return array  # type: ignore[no-any-return]
