"""The note in a message's header, which says what the message holds and where it was sent.

A note starts with the message's *layout*: the name of its dtype, a zero byte, the number of axes in
one byte, and the length of each in eight. A recv fits a message if their layouts are equal. Then
come `_FIELDS`, the dtype's pickle if its name would not do to rebuild it, and the rest of the line
that describes the send in an error.
"""

import functools
import hashlib
import pickle
import struct
from typing import Any, NamedTuple

import numpy as np

from oarlock.kernels.calls import Call, name_dtype

_FIELDS = struct.Struct("<?H")  # whether the array is on a GPU, and the length of the pickle
_OBJECT, _INVALID = "an object", "invalid"  # These take the place of a dtype's name.

# All of these are in bytes. They keep 32 headers to a small part of a transport's buffer.
_LONGEST_NAME = 200
_LONGEST_REMARK = 1000
_LONGEST_PICKLE = 16 << 10  # Only a dtype with hundreds of fields comes near this.


class Note(NamedTuple):
    dtype_name: str
    shape: tuple[int, ...]
    on_gpu: bool
    pickled_dtype: bytes
    remark: str

    @property
    def is_array(self) -> bool:
        return self.dtype_name not in (_OBJECT, _INVALID)

    @property
    def dtype(self) -> Any:
        """The array's dtype, or None if there is no array or this rank cannot rebuild it.

        That is so if the dtype was too large, or if another kind of processor stores it otherwise.
        """
        if self.pickled_dtype:
            dtype = pickle.loads(self.pickled_dtype)
            if _name_of(dtype).decode(errors="replace") == self.dtype_name:
                return dtype
        elif self.is_array and self.dtype_name.isalnum():
            return np.dtype(self.dtype_name)
        return None

    def describe_send(self, dst: int, tag: int) -> str:
        if self.dtype_name == _INVALID:
            return f"send{self.remark}"
        call = Call("send", ("", 0), root=dst, detail=detail_of(tag, self.dtype_name == _OBJECT))
        if self.is_array:
            call = call._replace(dtype=self.dtype_name, shape=self.shape)
        return f"{call}{self.remark}"


def detail_of(tag: int | None, is_object: bool = False) -> str:
    """Return what the description of a message's call ends with."""
    details = []
    if is_object:
        details.append(_OBJECT)
    if tag != 0:
        details.append(f"tag={tag}")
    return ", ".join(details)


@functools.lru_cache(1024)
def layout_of(dtype: Any, shape: tuple[int, ...]) -> bytes:
    """Return the layout of an array, or with the dtype None that of an object."""
    return _name_of(dtype) + struct.pack(f"<xB{len(shape)}q", len(shape), *shape)


def _name_of(dtype: Any) -> bytes:
    if dtype is None:
        return _OBJECT.encode()
    name = name_dtype(dtype).encode(errors="replace")
    if len(name) > _LONGEST_NAME:
        digest = hashlib.blake2b(name, digest_size=8).hexdigest()
        name = name[:_LONGEST_NAME] + f"... {digest}".encode()
    return name


@functools.lru_cache(1024, typed=True)
def write(call: Call, on_gpu: bool = False) -> bytes:
    """Return the note of a send."""
    layout = layout_of(call.dtype, call.shape)
    if call.invalid:
        layout = _INVALID.encode() + bytes(2)
    pickled = b""
    if call.dtype is not None and (call.dtype.isbuiltin != 1 or call.dtype.char in "gG"):
        pickled = pickle.dumps(call.dtype)
    if len(pickled) > _LONGEST_PICKLE:
        pickled = b""
    remark = remark_on(call).encode(errors="replace")[:_LONGEST_REMARK]
    return layout + _FIELDS.pack(on_gpu, len(pickled)) + pickled + remark


def read(note: bytes) -> Note:
    name, _, rest = note.partition(b"\0")
    shape = struct.unpack_from(f"<{rest[0]}q", rest, 1)
    rest = rest[1 + 8 * len(shape) :]
    on_gpu, pickle_length = _FIELDS.unpack_from(rest)
    rest = rest[_FIELDS.size :]
    remark = rest[pickle_length:].decode(errors="replace")
    return Note(name.decode(errors="replace"), shape, on_gpu, rest[:pickle_length], remark)


def remark_on(call: Call) -> str:
    """Return what follows the call itself in the description of a send or recv."""
    remark = f" at {call.place}"
    if call.whole is not None:
        remark = f" in {call.whole.kind}{remark}"
    if call.invalid:
        remark += f": {call.detail}"
    return remark
