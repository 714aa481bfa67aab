"""The Python side of the `send` and `recv` that run in C (backends/native/messenger.c)."""

import functools
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from oarlock.kernels import message_notes
from oarlock.kernels.arrays.host import Array, bytes_of
from oarlock.kernels.backends.base import Methods
from oarlock.kernels.backends.transport import StreamTransport, Transport
from oarlock.kernels.backends.wire import PythonWire
from oarlock.kernels.calls import Call, Site, caller

# The C code takes arrays of these dtypes, and writes these names into their notes.
DTYPE_NAMES = {np.dtype(code): np.dtype(code).name.encode() for code in "?bBhHiIlLqQefdFD"}


class InHand(NamedTuple):
    """The containers in which `Messages` and its inbox keep their messages.

    The C code stands back while Python has a message that it could overtake, and enters its own
    messages here before it lets other threads run.
    """

    in_progress: set[Any]
    sends: dict[Any, None]
    recvs: dict[Any, None]
    stored: dict[Any, Any]
    readers: dict[int, Any]


def make(transport: Transport, general: Methods, in_hand: InHand) -> Methods:
    """Return the shortcuts by the names of Group's methods, if the transport can have any."""
    if not isinstance(transport, StreamTransport) or type(transport.wire) is PythonWire:
        return {}
    from oarlock.kernels.backends import _native

    assert isinstance(transport.wire, _native.Wire)
    own = transport.wire, transport.members.rank, _Owner(transport), np.ndarray, DTYPE_NAMES
    messenger = _native.Messenger(*own, general["send"], general["recv"], *in_hand)
    return {"send": messenger.send, "recv": messenger.recv, "_try_shortcut": messenger.attempt}


class _Owner:
    """The C code calls these methods. _native.pyi says when."""

    def __init__(self, transport: StreamTransport) -> None:
        self._transport = transport

    def remark_for(self, frame: FrameType) -> tuple[bytes, bool]:
        site = caller()
        return _remark_at(site), site == (frame.f_code.co_filename, frame.f_lineno)

    def check_receiver(self, rank: int) -> int:
        return self._transport.check_receiver(rank)

    def check_open(self) -> None:
        self._transport.members.directory.raise_if_dropped()

    def finish(self, rank: int, sending: bool, x: Array, tag: int, head: bytes, done: int) -> None:
        detail = message_notes.detail_of(tag)
        call = _call(rank, sending)._replace(dtype=x.dtype, shape=x.shape, detail=detail)
        data: Any = bytes_of(x).data
        self._transport.move(call, bytearray(head), data, done)

    def break_off(self, rank: int, sending: bool, error: BaseException) -> None:
        self._transport.break_off(_call(rank, sending), error)


@functools.lru_cache(1024)
def _remark_at(site: Site) -> bytes:
    note = message_notes.write(Call("send", site))
    return note.removeprefix(message_notes.layout_of(None, ()))


def _call(rank: int, sending: bool) -> Call:
    if sending:
        return Call("send", caller(), root=rank)
    return Call("recv", caller(), root=rank)
