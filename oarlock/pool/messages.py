"""The messages between a pool's caller and its ranks, and the connection that carries them.

Each rank has one connection, on which both sides have proved the pool's token before anything else
is read. Pickles follow a message as raw frames.
"""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.launcher.failure.raised import Raised
from oarlock.rendezvous import protocol

_LENGTH = struct.Struct("!Q")
_MOST_JOINED = 1 << 17  # Frames of up to so many bytes in all are copied, to be sent in one piece.


class Run(NamedTuple):
    """Run a call. Its pickle is the one frame, unless it is in the `file` on the rank's host."""

    number: int
    file: str
    sizes: list[int]  # These are of the pickle and its buffers in that file.


class Keep(NamedTuple):
    """Put the one frame in a file for all ranks of this host. Without a frame, close that file."""


class Free(NamedTuple):
    """A call has failed elsewhere. If it still runs here, fail its waits for other ranks."""

    number: int


class Interrupt(NamedTuple):
    """Raise KeyboardInterrupt in a call, if it still runs."""

    number: int
    spares_imports: bool  # An import that stops halfway can leave a library broken for good.


class Locate(NamedTuple):
    """The answer is Located."""


class Close(NamedTuple):
    """Exit as a script does at its end."""


ToRank = Run | Keep | Free | Interrupt | Locate | Close


class Ready(NamedTuple):
    """The rank takes calls. It says so again in each attempt that it lives to see."""

    attempt: int
    pid: int
    host: str
    node: int


class Leaving(NamedTuple):
    """The attempt is ending, as when another rank has died."""


class Located(NamedTuple):
    may_have_groups: bool
    place: str  # If the main thread is in a call that may wait for other ranks, this names it.
    time: float
    cpu_time: float


class Kept(NamedTuple):
    file: str  # This is empty if the file could not be made, for the reason in `problem`.
    problem: str


class Returned(NamedTuple):
    """The frames are the result's pickle and its buffers."""

    number: int
    has_written: bool  # The rank may have printed something.


class Failed(NamedTuple):
    """The call has raised. The frames are those of `pickling.describe_error`."""

    number: int
    has_written: bool
    raised: Raised
    text: str  # This is what `str` makes of the exception.
    # With "own" the rank has failed by itself. A "victim" has lost a peer or was freed, and a
    # "stopped" rank was interrupted. With "result", it has only failed to send its result back.
    kind: str
    has_torch_group: bool


ToCaller = Ready | Leaving | Located | Kept | Returned | Failed


class Connection:
    """One thread receives, and any may send. The end of the connection shows only in `receive`."""

    def __init__(self, connected: socket.socket, expected: Any) -> None:
        connected.settimeout(None)
        self._socket = connected
        self._reader = open(connected.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._expected = expected
        self._sending = threading.Lock()

    def send(self, message: ToRank | ToCaller, frames: Sequence[Any] = ()) -> None:
        """The frames are bytes, or other buffers whose items are bytes."""
        sizes = [len(frame) for frame in frames]
        head = protocol.encode(message)
        pieces = [struct.pack(f"!QQ{len(sizes)}Q", len(head), len(sizes), *sizes), head, *frames]
        if sum(sizes) <= _MOST_JOINED:
            pieces = [b"".join(pieces)]
        with self._sending, contextlib.suppress(OSError):
            for piece in pieces:
                self._socket.sendall(piece, socket.MSG_NOSIGNAL)

    def receive(self) -> tuple[Any, list[bytearray]]:
        """Return the next message and its frames. Raises EOFError once the other side has gone."""
        head_size, count = struct.unpack("!QQ", self._read(2 * _LENGTH.size))
        sizes = struct.unpack(f"!{count}Q", self._read(count * _LENGTH.size))
        message = protocol.decode(bytes(self._read(head_size)), self._expected)
        return message, [self._read(size) for size in sizes]

    def hang_up(self) -> None:
        """End `receive`, and any `send` that waits."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Only the thread that receives may call this."""
        self.hang_up()
        with self._sending:
            self._socket.close()

    def disown(self) -> None:
        """In a forked child, let go of the socket, which would hide the parent's death."""
        if self._socket.fileno() >= 0:
            os.close(self._socket.detach())

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        try:
            count = self._reader.readinto(data)
        except OSError:
            count = -1
        if count != size:
            raise EOFError
        return data
