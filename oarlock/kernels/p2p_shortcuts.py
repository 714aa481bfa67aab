"""The Python side of the `send` and `recv` that run in C (backends/native/messenger.c)."""

from types import FrameType
from typing import Any

import numpy as np

from oarlock.kernels import message_notes
from oarlock.kernels.arrays.host import Array, bytes_of
from oarlock.kernels.backends.transport import StreamTransport
from oarlock.kernels.calls import Call, caller

# The C code takes arrays of these dtypes, and writes these names into their notes.
DTYPE_NAMES = {np.dtype(code): np.dtype(code).name.encode() for code in "?bBhHiIlLqQefdFD"}


class MessengerOwner:
    """The C code calls these methods. _native.pyi says when."""

    def __init__(self, transport: StreamTransport) -> None:
        self._transport = transport

    def remark_for(self, frame: FrameType) -> bytes | None:
        site = caller()
        if site != (frame.f_code.co_filename, frame.f_lineno):
            return None
        note = message_notes.write(Call("send", site))
        return note.removeprefix(message_notes.layout_of(None, ()))

    def finish(self, rank: int, sending: bool, x: Array, tag: int, head: bytes, done: int) -> None:
        detail = message_notes.detail_of(tag)
        call = _call(rank, sending)._replace(dtype=x.dtype, shape=x.shape, detail=detail)
        data: Any = bytes_of(x).data
        self._transport.move(call, bytearray(head), data, done)

    def break_off(self, rank: int, sending: bool, error: BaseException) -> None:
        self._transport.break_off(_call(rank, sending), error)


def _call(rank: int, sending: bool) -> Call:
    if sending:
        return Call("send", caller(), root=rank)
    return Call("recv", caller(), root=rank)
