"""Moves bytes over several sockets at once, so that no order of sending can deadlock."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any

from oarlock.kernels.peers.monitor import CallMonitor

TICK = 0.01
_SPIN = 200e-6  # waking from a sleep takes longer than a small message does
NEWS_WITHIN = 2.0  # after a peer's connection closes, the rendezvous usually says why


class Flow:
    """Bytes to or from a rank of the job. Each buffer is asked for once the last is done with."""

    __slots__ = ("_buffers", "_left", "broken_at", "connection", "peer", "sending")

    def __init__(
        self, peer: int, connection: socket.socket, sending: bool, buffers: Iterable[Any]
    ) -> None:
        self.peer = peer
        self.connection = connection
        self.sending = sending
        self.broken_at = 0.0
        self._buffers = iter(buffers)
        self._left: Any = b""

    def advance(self) -> bool:
        """Does what it can without blocking, and says whether that was all."""
        while True:
            while not len(self._left):
                if (buffer := next(self._buffers, None)) is None:
                    return True
                self._left = buffer
            try:
                if self.sending:
                    count = self.connection.send(self._left, socket.MSG_NOSIGNAL)
                else:
                    count = self.connection.recv_into(self._left)
            except BlockingIOError:
                return False
            except OSError as error:
                if error.errno is None:  # a signal handler's, such as TimeoutError
                    raise
                count = 0
            if not count:
                self.broken_at = self.broken_at or time.monotonic()
                return False
            self._left = b"" if count == len(self._left) else memoryview(self._left)[count:]


def transfer(flows: Sequence[Flow], vigil: CallMonitor) -> None:
    """Buffers are flat, and of bytes."""
    if not (flows := [flow for flow in flows if not flow.advance()]):
        return
    try:
        while flows:
            ready = _await_any(flows, vigil)
            flows = [f for f in flows if not (f.connection.fileno() in ready and f.advance())]
    finally:
        vigil.over()


def await_bytes(peer: int, connection: socket.socket, vigil: CallMonitor) -> None:
    """Until there is something to read, which stays unread."""
    flow = Flow(peer, connection, False, [])
    try:
        while True:
            _await_any([flow], vigil)
            with contextlib.suppress(ConnectionError):
                if connection.recv(1, socket.MSG_PEEK):
                    return
            flow.broken_at = time.monotonic()
    finally:
        vigil.over()


def _await_any(flows: Sequence[Flow], vigil: CallMonitor) -> dict[int, int]:
    wanted: dict[int, int] = {}
    for flow in flows:
        if not flow.broken_at:
            descriptor = flow.connection.fileno()
            event = select.POLLOUT if flow.sending else select.POLLIN
            wanted[descriptor] = wanted.get(descriptor, 0) | event
    poller = select.poll()
    for descriptor, events in wanted.items():
        poller.register(descriptor, events)
    until = time.monotonic() + _SPIN
    while not (ready := poller.poll(0)) and time.monotonic() < until:
        os.sched_yield()
    while not ready:
        began = time.monotonic()
        if not (ready := poller.poll(1000 * TICK)):
            vigil.tick(lambda: sorted({flow.peer for flow in flows}), began)
            for flow in flows:
                if flow.broken_at and began > flow.broken_at + NEWS_WITHIN:
                    vigil.lose(flow.peer, "closed its connection, or cannot be reached")
    return dict(ready)
