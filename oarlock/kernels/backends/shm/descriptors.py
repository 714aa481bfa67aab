"""Hands anonymous shared memory from one rank to another, over a Unix socket."""

import contextlib
import os
import socket
from collections.abc import Sequence

from oarlock.errors import Error
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import await_bytes


def send(connection: socket.socket, descriptors: Sequence[int]) -> None:
    """Send one descriptor, or none to say that the memory could not be made."""
    with contextlib.suppress(ConnectionError):  # A later wait will name the rank that is gone.
        socket.send_fds(connection, [b"."], descriptors)


def receive(peer: int, connection: socket.socket, monitor: CallMonitor) -> list[int]:
    """Return what a rank of the job has passed to `send`. The caller must close it."""
    await_bytes(peer, connection, monitor)
    descriptors = socket.recv_fds(connection, 1, 1)[1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return descriptors


def no_memory(call: Call, problem: str | None) -> Error:
    return Error(
        f"{call} cannot get shared memory ({problem}); raise the job's limit on "
        "memory, on open files (ulimit -n) or on file size (ulimit -f)"
    )
