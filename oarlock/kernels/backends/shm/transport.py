"""Messages through shared memory, with a ring buffer for each direction between two ranks.

A sender makes its ring for its first message, so only the pairs that talk use any memory. A socket
carries the ring's descriptor to the receiver, and is then closed.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterable
from typing import Any

from oarlock import linux
from oarlock.kernels.backends.shm import _native, descriptors
from oarlock.kernels.backends.transport import SocketTransport, Stream
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import CLOSED, EXIT_KNOWN_WITHIN

# A ring holds this many bytes, which must be a power of two. It must have room for all that a send
# promises to buffer, with the headers.
_CAPACITY = 256 << 10


class SharedMemoryTransport(SocketTransport):
    """Uses rings for the members on this host, and sockets for any on other hosts."""

    def open_stream(self, call: Call, connection: socket.socket) -> Stream:
        if not self.members.directory.is_on_this_host(self.members.ranks[call.root]):
            return super().open_stream(call, connection)
        return _RingStream(self.members, call, connection)


class _RingStream:
    def __init__(self, members: Members, call: Call, connection: socket.socket) -> None:
        self._connection = connection
        self._call = call
        self._peer = members.ranks[call.root]
        self._is_crowded = members.directory.is_crowded
        self._ring: _native.Ring | None = None

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # An interrupt may have cut `__init__` short.
            self._connection.close()

    def move(self, buffers: Iterable[Any], monitor: CallMonitor) -> None:
        ring = self._ring or self._create_ring()
        for buffer in buffers:
            done = 0
            while done < len(buffer):
                count = ring.move(buffer, done)
                if not count:
                    self._wait(ring, monitor)
                done += count

    def await_bytes(self, monitor: CallMonitor) -> None:
        ring = self._ring or self._receive_ring(monitor)
        self._wait(ring, monitor)

    def close(self) -> None:
        self._connection.close()
        if self._ring is not None:
            self._ring.close()

    def _wait(self, ring: _native.Ring, monitor: CallMonitor) -> None:
        """Wait until the ring has room for its sender, or bytes for its receiver."""

        def awaited() -> list[int]:
            if ring.is_ready():
                return []
            return [self._peer]

        closed_at = None
        try:
            while not ring.wait():
                monitor.tick(awaited)
                if ring.is_closed() and not ring.is_ready():
                    closed_at = closed_at or time.monotonic()
                    if time.monotonic() > closed_at + EXIT_KNOWN_WITHIN:
                        monitor.lose(self._peer, CLOSED)
        finally:
            monitor.finish()

    def _create_ring(self) -> _native.Ring:
        with self._connection:
            try:
                descriptor = linux.anonymous_memory(_native.ring_size(_CAPACITY))
            except OSError as error:
                raise descriptors.no_memory(self._call, error.strerror) from None
            try:
                self._ring = _native.Ring(descriptor, _CAPACITY, True, self._is_crowded)
                descriptors.send(self._connection, [descriptor])
            finally:
                os.close(descriptor)
        return self._ring

    def _receive_ring(self, monitor: CallMonitor) -> _native.Ring:
        received = descriptors.receive(self._peer, self._connection, monitor)
        if not received:
            raise descriptors.no_memory(self._call, "its descriptor did not arrive")
        try:
            self._ring = _native.Ring(received[0], _CAPACITY, False, self._is_crowded)
        finally:
            os.close(received[0])
        self._connection.close()
        return self._ring
