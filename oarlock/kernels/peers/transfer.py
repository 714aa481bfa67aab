"""Moves bytes over several sockets at once, so that no order of sending can deadlock."""

import contextlib
import errno
import os
import select
import socket
import time
from collections.abc import Iterable, Sequence
from typing import Any

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.linux import tcp

# All of these are in seconds.
TICK = 0.01  # A wait lets its monitor look for errors this often.
_SPIN = 200e-6  # A wait spins first, because waking from a sleep takes longer than a small message.
EXIT_KNOWN_WITHIN = 2.0  # After a peer's connection closes, the store usually says why this soon.

CLOSED = "closed its connection, or cannot be reached"  # This is all to say if the store does not.

# A read says ENOTCONN if this host has refused the connection at once, for lack of a route.
_NO_ROUTE = errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ETIMEDOUT, errno.ENOTCONN


class NoRoute(Error):
    """A connection to another host could not be made."""


class Flow:
    """The bytes that go to a rank of the job, or come from it, over one socket.

    The buffers are flat and made of bytes. Each is taken from `buffers` only once the one before is
    complete, so a generator can choose the next buffer by what has arrived.
    """

    __slots__ = ("_buffers", "_remaining", "broken_at", "connection", "errno", "peer", "sending")

    def __init__(
        self, peer: int, connection: socket.socket, sending: bool, buffers: Iterable[Any]
    ) -> None:
        self.peer = peer
        self.connection = connection
        self.sending = sending
        self.broken_at = 0.0  # the time at which the connection was found to be closed
        self.errno: int | None = None  # the reason for that, if it was an error
        self._buffers = iter(buffers)
        self._remaining: Any = b""

    def advance(self) -> bool:
        """Move as many bytes as possible without blocking, and say whether that was all of them."""
        while True:
            while not len(self._remaining):
                buffer = next(self._buffers, None)
                if buffer is None:
                    return True
                self._remaining = buffer
            try:
                if self.sending:
                    count = self.connection.send(self._remaining, socket.MSG_NOSIGNAL)
                else:
                    count = self.connection.recv_into(self._remaining)
            except BlockingIOError:
                return False
            except OSError as error:
                if interrupts.is_interrupt(error):  # An alarm's TimeoutError is an OSError too.
                    raise
                self.errno = error.errno
                count = 0
            if not count:
                self.broken_at = self.broken_at or time.monotonic()
                return False
            if count == len(self._remaining):
                self._remaining = b""
            else:
                self._remaining = memoryview(self._remaining)[count:]


def transfer(flows: Sequence[Flow], monitor: CallMonitor) -> None:
    """Move all the bytes of all the flows. Raises NoRoute if the network turns one away."""
    for flow in flows:
        monitor.follow(flow.peer, flow.connection)
    unfinished = [flow for flow in flows if not flow.advance()]
    if not unfinished:
        return
    try:
        while unfinished:
            for flow in unfinished:
                if flow.errno in _NO_ROUTE and tcp.is_tcp(flow.connection):
                    raise NoRoute(f"there is no route to the host of rank {flow.peer}")
            ready = await_any(unfinished, monitor)
            unfinished = [
                flow
                for flow in unfinished
                if flow.connection.fileno() not in ready or not flow.advance()
            ]
    finally:
        monitor.finish()


def await_bytes(peer: int, connection: socket.socket, monitor: CallMonitor) -> None:
    """Wait until there is something to read, and leave it unread."""
    flow = Flow(peer, connection, False, [])
    try:
        while True:
            await_any([flow], monitor)
            with contextlib.suppress(ConnectionError):
                if connection.recv(1, socket.MSG_PEEK):
                    return
            flow.broken_at = time.monotonic()
    finally:
        monitor.finish()


def await_any(flows: Sequence[Flow], monitor: CallMonitor) -> dict[int, int]:
    """Wait until some flows can advance, and return the events by descriptor."""
    wanted: dict[int, int] = {}
    for flow in flows:
        if flow.broken_at:
            continue
        descriptor = flow.connection.fileno()
        event = select.POLLIN
        if flow.sending:
            event = select.POLLOUT
        wanted[descriptor] = wanted.get(descriptor, 0) | event
    poller = select.poll()
    for descriptor, events in wanted.items():
        poller.register(descriptor, events)

    ready = spin(poller)
    while not ready:
        began = time.monotonic()
        ready = poller.poll(1000 * TICK)
        if not ready:
            monitor.tick(lambda: sorted({flow.peer for flow in flows}), began)
            for flow in flows:
                check_connection(flow.peer, flow.broken_at, began, monitor)
    return dict(ready)


def spin(poller: "select.poll") -> list[tuple[int, int]]:
    """Poll for a moment without sleeping, and return the events that have come, if any."""
    until = time.monotonic() + _SPIN
    while not (ready := poller.poll(0)) and time.monotonic() < until:
        os.sched_yield()
    return ready


def check_connection(peer: int, broken_at: float, now: float, monitor: CallMonitor) -> None:
    """Raise PeerLost if a connection has closed, and the store has had its time to say why."""
    if broken_at and now > broken_at + EXIT_KNOWN_WITHIN:
        monitor.lose(peer, CLOSED)
