"""A connection between a pool's caller and one of its ranks.

Both sides prove that they hold the pool's token before anything else is read, in the same way as
ranks do to each other. A message then travels as a fixed start, the message itself, and its frames.

The two messages of a quick call are so common that they are left out: the start says it all.
"""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.env.values import LOOPBACK
from oarlock.errors import Error
from oarlock.kernels.peers import listener
from oarlock.pool import messages
from oarlock.rendezvous import protocol

CALLER = 1 << 31  # In the handshake, this stands for the caller's rank.
_CONNECT_WITHIN = 60.0  # seconds
# This has the sizes of the message and of the first frame, how many frames there are, and the
# number of a Run that is left out. The sizes of any further frames follow.
_START = struct.Struct("!IQIq")
_NO_RUN = -1
_QUIET_RETURN = messages.Returned(has_written=False)
_PIECE = 1 << 16  # Up to so many bytes are copied, to be sent or received in one system call.


class Invitation(NamedTuple):
    """How the ranks reach the caller."""

    token: bytes
    address: str  # This is a Unix socket's, or with a port a host's. It may then be empty.
    port: int


class Connection:
    """Any thread may use this. The connection's end shows only in `receive`."""

    def __init__(self, connected: socket.socket, expected: Any) -> None:
        connected.settimeout(None)
        self._socket = connected
        self._expected = expected
        self._unread = bytearray()
        self._sending = threading.Lock()
        self._receiving = threading.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, frames: Sequence[Any] = ()) -> None:
        """The frames are bytes, or other buffers whose items are bytes."""
        self.send_encoded(encode(message, frames))

    def send_encoded(self, pieces: list[Any]) -> None:
        with self._sending, contextlib.suppress(OSError):
            for piece in pieces:
                self._socket.sendall(piece, socket.MSG_NOSIGNAL)

    def has_whole_message(self) -> bool:
        """Read some of what has come, without waiting. Say whether that is all `receive` needs."""
        with self._receiving:
            try:
                self._unread += self._socket.recv(_PIECE, socket.MSG_DONTWAIT)
                length, first, count, _ = _START.unpack_from(self._unread)
            except (OSError, struct.error):
                return False
        return bool(count == 1 and len(self._unread) >= _START.size + length + first)

    def receive(self) -> tuple[Any, list[bytearray]]:
        """Return the next message and its frames. Raises EOFError once the other side has gone."""
        with self._receiving:
            try:
                length, first, count, number = _START.unpack(self._read(_START.size))
                sizes = [first][:count]
                if count > 1:
                    sizes += struct.unpack(f"!{count - 1}Q", self._read(8 * (count - 1)))
                message: object = _QUIET_RETURN
                if length:
                    message = protocol.decode(bytes(self._read(length)), self._expected)
                elif number != _NO_RUN:
                    message = messages.Run(number, "", [])
                return message, list(map(self._read, sizes))
            except OSError:
                raise EOFError from None

    def hang_up(self) -> None:
        """End any `receive` or `send` that waits, on either side."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._sending, self._receiving:
            self._socket.close()

    def disown(self) -> None:
        """In a forked child, let go of the socket, which would hide the parent's death."""
        if self._socket.fileno() >= 0:
            os.close(self._socket.detach())

    def _read(self, size: int) -> bytearray:
        if not self._unread and 0 < size < _PIECE:
            self._unread += self._socket.recv(_PIECE)
        start = self._unread[:size]
        del self._unread[:size]
        if len(start) == size:
            return start
        whole = bytearray(size)
        whole[: len(start)] = start
        _fill(self._socket, memoryview(whole)[len(start) :])
        return whole


def encode(message: object, frames: Sequence[Any]) -> list[Any]:
    """Return the pieces for `send_encoded`."""
    data, number = b"", _NO_RUN
    if type(message) is messages.Run and not message.file:
        number = message.number
    elif type(message) is not messages.Returned or message.has_written:
        data = protocol.encode(message)
    first, *others = list(map(len, frames)) or [0]
    start = _START.pack(len(data), first, len(frames), number)
    if others:
        start += struct.pack(f"!{len(others)}Q", *others)
    if first < _PIECE and not others:
        return [b"".join([start, data, *frames])]
    return [start + data, *frames]


def connect(invitation: Invitation, number: int) -> socket.socket:
    """On a rank, connect to the caller, which is told the `number`."""
    address: str | tuple[str, int] = invitation.address
    if invitation.port:
        came_from = os.environ.get("SSH_CONNECTION", "").partition(" ")[0].removeprefix("::ffff:")
        address = invitation.address or came_from or LOOPBACK, invitation.port
    try:
        connected = listener.connect(address)
        connected.settimeout(_CONNECT_WITHIN)
        for step in listener.handshake(invitation.token, number, CALLER, "pool"):
            if step.sending:
                connected.sendall(step.buffer)
            else:
                _fill(connected, memoryview(step.buffer))
    except OSError as error:
        raise Error(
            f"cannot reach the pool's caller at {address!r} ({error}); "
            "each host must be able to connect to any port of the caller's"
        ) from None
    return connected


def _fill(connected: socket.socket, rest: memoryview) -> None:
    while rest:
        count = connected.recv_into(rest)
        if not count:
            raise ConnectionResetError("it has hung up")
        rest = rest[count:]
