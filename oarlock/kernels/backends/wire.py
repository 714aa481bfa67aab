"""Moves the bytes of messages, and knows nothing about calls, errors or deadlines.

There is a stream of bytes in each direction between two ranks. A message in it is `FIELDS`, a note
and the data. Here a rank is a position in its group, and no method blocks for much over a tick.
"""

import contextlib
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

from oarlock import interrupts
from oarlock.kernels.peers.transfer import TICK, spin

FIELDS = struct.Struct("<IqQI")  # the context, the tag, the data's length, and the note's length
LONGEST_NOTE = 24 << 10  # in bytes

_HUNG_UP = select.POLLRDHUP | select.POLLHUP | select.POLLERR


class PythonWire:
    """A wire of sockets. native/wire.c has a faster one with the same methods and the same bytes.

    Only one thread at a time may `peek` at a stream or `move` its bytes. Any may `wait`.
    """

    def __init__(self) -> None:
        self._connections: dict[tuple[int, bool], socket.socket] = {}
        self._closed: set[tuple[int, bool]] = set()

    def attach(self, rank: int, sending: bool, connection: socket.socket) -> None:
        """Use this connection for one direction."""
        self._connections[rank, sending] = connection

    def is_attached(self, rank: int, sending: bool) -> bool:
        """Say whether the direction has a connection, or needs none."""
        return (rank, sending) in self._connections

    def peek(self, rank: int) -> tuple[int, int, int, bytes] | None:
        """Return the next message's context, tag, length and note, if all those have come."""
        head = self._peek_bytes(rank, FIELDS.size)
        if len(head) < FIELDS.size:
            return None
        context, tag, length, note_length = FIELDS.unpack(head)
        if note_length > LONGEST_NOTE:  # No rank sends that, and nothing after it can be trusted.
            self.shut(rank, False)
            return None
        note = self._peek_bytes(rank, FIELDS.size + note_length)[FIELDS.size :]
        if len(note) < note_length:
            return None
        return context, tag, length, note

    def move(self, rank: int, sending: bool, head: Any, data: Any, start: int) -> int:
        """Write or fill two buffers as if they were one, from `start` on. Return the new start."""
        connection = self._connections.get((rank, sending))
        parts = [memoryview(head)[start:], memoryview(data)[max(0, start - len(head)) :]]
        try:
            if connection is None:
                count = 0
            elif sending:
                count = connection.sendmsg(parts, (), socket.MSG_NOSIGNAL)
            else:
                count = connection.recvmsg_into(parts)[0]
        except BlockingIOError:
            self._await_any([(rank, sending)])
            return start
        except OSError as error:
            if interrupts.is_interrupt(error):  # An alarm's TimeoutError is an OSError too.
                raise
            count = 0
        if not count:
            self._closed.add((rank, sending))
            time.sleep(TICK)
        return start + count

    def wait(self, ranks: Sequence[int]) -> None:
        """Wait until more may have come from one of these ranks, or a tick has passed."""
        self._await_any([(rank, False) for rank in ranks])

    def allow_direct(self, rank: int, sending: bool, until: int, lock: Any) -> None:
        """Open a direction to the shortcuts, which only C has, or with `until=0` close it.

        From that `time.monotonic_ns()` on, they check the receiver before they send.
        """

    def is_closed(self, rank: int, sending: bool) -> bool:
        """Say whether either end has closed. What the other had written can still be read."""
        return (rank, sending) in self._closed

    def shut(self, rank: int, sending: bool) -> None:
        """Close this end of one direction."""
        self._closed.add((rank, sending))
        # The socket closes when no thread uses it any more. A forked child may hold it too, in
        # which case closing alone would tell nobody.
        connection = self._connections.pop((rank, sending), None)
        if connection is not None:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for direction in list(self._connections):
            self.shut(*direction)

    def _peek_bytes(self, rank: int, count: int) -> bytes:
        connection = self._connections.get((rank, False))
        if connection is None:
            return b""
        try:
            return connection.recv(count, socket.MSG_PEEK)
        except OSError as error:
            if interrupts.is_interrupt(error):
                raise
            return b""

    def _await_any(self, directions: Sequence[tuple[int, bool]]) -> None:
        poller = select.poll()
        watched = {}  # This also keeps the sockets open, so that no other file gets their numbers.
        for direction in directions:
            connection = self._connections.get(direction)
            if connection is not None and direction not in self._closed:
                watched[connection.fileno()] = direction, connection
                event = select.POLLOUT if direction[1] else select.POLLIN
                poller.register(connection, event | select.POLLRDHUP)
        for descriptor, events in spin(poller) or poller.poll(1000 * TICK):
            if events & _HUNG_UP:
                self._closed.add(watched[descriptor][0])
