"""Small helpers for any ZeroMQ socket."""

import functools
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import zmq

Socket: TypeAlias = "zmq.Socket[bytes]"

# pyzmq's flags are enums, and each operation on one costs about as much as a system call.
_POLLIN = int(zmq.POLLIN)
_SNDMORE = int(zmq.SNDMORE)


@functools.cache
def _context_of(pid: int) -> "zmq.Context[Socket]":
    """Return a process's context. A forked child cannot use its parent's, and gets its own.

    The cache keeps every context alive, because one that the garbage collector freed would wait
    for ever for sockets that are freed after it.
    """
    return zmq.Context()


def shared_context() -> "zmq.Context[Socket]":
    return _context_of(os.getpid())


def is_readable(socket: Socket) -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & _POLLIN)


def poll_timeout(seconds: float | None) -> int | None:
    """Return a delay as the milliseconds for a poll, rounded up. None stands for no limit."""
    if seconds is None:
        return None
    return round(seconds * 1000) + 1


def send_frames(socket: Socket, frames: Sequence[Any], *, copy: bool, flags: int = 0) -> None:
    """Do what `socket.send_multipart` does, in half the time for small frames."""
    for frame in frames[:-1]:
        socket.send(frame, flags | _SNDMORE, copy=copy)
    socket.send(frames[-1], flags, copy=copy)
