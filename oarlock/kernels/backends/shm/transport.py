"""Messages through shared memory, with a ring buffer for each direction between two ranks.

A sender makes its ring for its first message, so only the pairs that talk use any memory. A socket
carries the ring's descriptor to the receiver, and is then closed. If the sender cannot make or pass
a ring, the messages go over that socket instead. That happens when many receivers have yet to take
their descriptors, because Linux limits those in flight to a user's `ulimit -n`.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterable
from typing import Any

from oarlock import interrupts, linux
from oarlock.kernels.backends import _native
from oarlock.kernels.backends.shm import descriptors
from oarlock.kernels.backends.transport import SocketStream, Stream, StreamTransport
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import CLOSED, EXIT_KNOWN_WITHIN, await_bytes

# A ring holds this many bytes, which must be a power of two. It must have room for all that a send
# promises to buffer, with the headers.
_CAPACITY = 256 << 10

# The first byte on the socket says which way the messages come.
_BY_RING, _BY_SOCKET = b"r", b"s"


class SharedMemoryTransport(StreamTransport):
    """Uses rings for the members on this host, and sockets for any on other hosts."""

    def open_stream(self, call: Call, connection: socket.socket) -> Stream:
        if not self.members.directory.is_on_this_host(self.members.ranks[call.root]):
            return super().open_stream(call, connection)
        return _LocalStream(self.members, call, connection)


class _LocalStream:
    """Becomes a ring or a plain socket when it is first used."""

    def __init__(self, members: Members, call: Call, connection: socket.socket) -> None:
        self._connection = connection
        self._call = call
        self._peer = members.ranks[call.root]
        self._is_crowded = members.directory.is_crowded
        self._stream: Stream | None = None

    def move(self, buffers: Iterable[Any], monitor: CallMonitor) -> None:
        if self._stream is None:  # A receiver has always called `await_bytes` before this.
            with interrupts.deferred:
                self._stream = self._open_for_sending()
        self._stream.move(buffers, monitor)

    def await_bytes(self, monitor: CallMonitor) -> None:
        if self._stream is None:
            with interrupts.deferred:
                self._stream = self._open_for_receiving(monitor)
        self._stream.await_bytes(monitor)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._connection.close()

    def _open_for_sending(self) -> Stream:
        try:
            descriptor = linux.anonymous_memory(_native.ring_size(_CAPACITY))
            try:
                ring = _native.Ring(descriptor, _CAPACITY, True, self._is_crowded)
                socket.send_fds(self._connection, [_BY_RING], [descriptor])
            finally:
                os.close(descriptor)
        except OSError:
            with contextlib.suppress(ConnectionError):  # A later wait names the rank that is gone.
                self._connection.send(_BY_SOCKET)
            return SocketStream(self._peer, self._connection, sending=True)
        self._connection.close()
        return _RingStream(self._peer, ring)

    def _open_for_receiving(self, monitor: CallMonitor) -> Stream:
        await_bytes(self._peer, self._connection, monitor)
        way, received, _, _ = socket.recv_fds(self._connection, 1, 1)
        if way == _BY_SOCKET:
            return SocketStream(self._peer, self._connection, sending=False)
        if not received:
            raise descriptors.no_memory(self._call, "its descriptor did not arrive")
        try:
            ring = _native.Ring(received[0], _CAPACITY, False, self._is_crowded)
        finally:
            os.close(received[0])
        self._connection.close()
        return _RingStream(self._peer, ring)


class _RingStream:
    def __init__(self, peer: int, ring: _native.Ring) -> None:
        self._peer = peer
        self._ring = ring

    def move(self, buffers: Iterable[Any], monitor: CallMonitor) -> None:
        ring = self._ring
        for buffer in buffers:
            done = 0
            while done < len(buffer):
                count = ring.move(buffer, done)
                if not count:
                    self._wait(monitor)
                done += count

    def await_bytes(self, monitor: CallMonitor) -> None:
        self._wait(monitor)

    def close(self) -> None:
        self._ring.close()

    def _wait(self, monitor: CallMonitor) -> None:
        """Wait until the ring has room for its sender, or bytes for its receiver."""
        ring = self._ring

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
