"""Small helpers for any ZeroMQ socket."""

import contextlib
import functools
import os
import socket as plain_sockets
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import zmq

from oarlock import limits, linux

Socket: TypeAlias = "zmq.Socket[bytes]"

# pyzmq's flags are enums, and each operation on one costs about as much as a system call.
_POLLIN = int(zmq.POLLIN)
_SNDMORE = int(zmq.SNDMORE)

_PIECE = 64 << 10
LARGEST_PIECE = _PIECE + 1024  # Encryption adds a few bytes.

# A context starts this many threads, and with its first connection opens about this many files.
_THREADS = 2
_DESCRIPTORS = 8


class _Context(zmq.Context):  # type: ignore[type-arg]
    """By this class, launcher/preload/ending.py knows that a context is not the script's."""

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit, pyzmq would wait for ever for the sockets of threads that no longer run. It
        # refrains only while its module's globals last, and a preloaded rank may get here later.
        if not is_finalizing():
            super().__del__()


def new_context() -> "zmq.Context[Socket]":
    """Return a context whose threads run. Raises MachineError where ZeroMQ would abort."""
    limits.check_room(_THREADS, _DESCRIPTORS)
    context: zmq.Context[Socket] = _Context()
    # The default allows 1,023 sockets, and a trainer needs three for each parameter server.
    context.set(zmq.MAX_SOCKETS, int(context.get(zmq.SOCKET_LIMIT)))
    context.socket(zmq.PAIR).close()  # The first socket starts the threads.
    return context


@functools.cache
def _context_of(pid: int) -> "zmq.Context[Socket]":
    """Return a process's context. A forked child cannot use its parent's, and gets its own.

    The cache keeps every context alive, because one that the garbage collector freed would wait
    for ever for sockets that are freed after it.
    """
    return new_context()


def shared_context() -> "zmq.Context[Socket]":
    return _context_of(os.getpid())


class _SharedSocket(zmq.Socket):  # type: ignore[type-arg]
    # pyzmq's own destructor is written in Python, and so could swallow an interrupt.
    __del__ = zmq.backend.Socket.close


def shared_socket(kind: int) -> Socket:
    """Make a socket in the shared context, which closes quietly when it is freed."""
    return _SharedSocket(shared_context(), kind)


def bind_unix(socket: Socket, address: str) -> None:
    """Bind "ipc://PATH" as a file if that is possible, and always as an abstract address.

    The second has no file that a cleaner of /tmp could remove. No folder protects it either, so
    only this user and root are let in.
    """
    path = address.removeprefix("ipc://").removeprefix("@")
    if linux.is_own_folder(os.path.dirname(path)):
        with contextlib.suppress(zmq.ZMQError):
            socket.bind(f"ipc://{path}")
    for uid in os.geteuid(), 0:
        (as_signed,) = struct.unpack("i", struct.pack("I", uid))  # pyzmq takes only a C int.
        socket.setsockopt(zmq.IPC_FILTER_UID, as_signed)
    socket.bind(f"ipc://@{path}")


def find_unix(address: str) -> str | None:
    """Return the address at which a server that has bound "ipc://..." listens, if it still does."""
    path = address.removeprefix("ipc://").removeprefix("@")
    for ours, theirs in (linux.fileless_address(path), f"ipc://@{path}"), (path, address):
        with plain_sockets.socket(plain_sockets.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(ours)
            except BlockingIOError:  # The server is there, but busy or suspended.
                pass
            except OSError:
                continue
            else:
                _, owner = linux.peer_of(probe)
                if ours != path and os.geteuid() not in (owner, 0):
                    continue  # The server would silently refuse us at its abstract address.
            return theirs
    return None


def is_readable(socket: Socket) -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & _POLLIN)


def poll_timeout(seconds: float | None) -> int | None:
    """Return a delay as the milliseconds for a poll, rounded up. None stands for no limit."""
    if seconds is None:
        return None
    return round(seconds * 1000) + 1


def in_pieces(data: bytes) -> list[zmq.Frame]:
    """Cut a message into frames, which the receiver must join. All recipients can share them.

    ZeroMQ's one thread encrypts a whole frame at a time. With small ones it serves all connections
    in turn, so that none falls silent, and it never holds a large copy for each.
    """
    starts = range(0, len(data), _PIECE)
    return [zmq.Frame(data[start : start + _PIECE], copy=True) for start in starts]


def send_frames(socket: Socket, frames: Sequence[Any], *, copy: bool, flags: int = 0) -> None:
    """Do what `socket.send_multipart` does, in half the time for small frames."""
    for frame in frames[:-1]:
        socket.send(frame, flags | _SNDMORE, copy=copy)
    socket.send(frames[-1], flags, copy=copy)
