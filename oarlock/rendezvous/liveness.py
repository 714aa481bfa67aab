"""Tells a slow peer from a dead one: a peer lives for as long as packets with data come from it.

ZeroMQ's own rule is that a whole message must come in time. On a slow link a large message breaks
that rule, and its heartbeats wait behind it. So ZeroMQ only sends the heartbeats, which keep an
idle connection from falling silent, and the kernel is asked what has arrived. Only where the kernel
cannot say does ZeroMQ's rule apply.
"""

import contextlib
import select
import socket
import time
from collections.abc import Callable, Iterator

from oarlock.linux import tcp

HEARTBEAT_INTERVAL = 1.0
CHECK_INTERVAL = 0.5
SILENCE_LIMIT = 6.0  # These are five seconds after the heartbeat that was due.
# A longer pause between two checks counts as only so many seconds. This process was suspended then,
# and its peers may have been too, as when a scheduler suspends the whole job.
_LONGEST_PAUSE = 2 * CHECK_INTERVAL


class Connections:
    """The TCP connections of one ZeroMQ socket, by the descriptors that its monitor reports.

    ZeroMQ's own thread closes those descriptors, and their numbers may then mean other files. But
    it reports each disconnection first, and `read_reports` must pass all of those to `remove`.
    """

    def __init__(self, read_reports: Callable[[], None]) -> None:
        self._read_reports = read_reports
        self._peers: dict[int, _Peer] = {}

    def __len__(self) -> int:
        return len(self._peers)

    def add(self, descriptor: int) -> None:
        self._peers[descriptor] = _Peer()

    def remove(self, descriptor: int) -> None:
        self._peers.pop(descriptor, None)

    def infos(self) -> list[tcp.TcpInfo]:
        found = []
        for _, connection in self._copies():
            with connection, contextlib.suppress(OSError):
                found.append(tcp.info_of(connection))
        return found

    def end_the_silent(self) -> None:
        """Shut the connections of the peers that are gone, which ZeroMQ then reports as usual."""
        for peer, connection in self._copies():
            with connection, contextlib.suppress(OSError):
                if peer.has_fallen_silent(connection):
                    connection.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def held_until_delivered(self, seconds: float) -> Iterator[None]:
        """Keep the connections open after the block, until their last bytes have arrived.

        A closed connection answers a peer's heartbeat with a reset, and drops what it has not sent.
        """
        deadline = time.monotonic() + seconds
        with contextlib.ExitStack() as stack:
            held = [stack.enter_context(connection) for _, connection in self._copies()]
            yield
            for connection in held:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
            for connection in held:
                with contextlib.suppress(OSError):
                    while tcp.info_of(connection).is_sending and time.monotonic() < deadline:
                        time.sleep(0.001)

    def _copies(self) -> Iterator[tuple["_Peer", socket.socket]]:
        """Yield a handle on each connection, which the caller must close."""
        self._read_reports()
        for descriptor, peer in list(self._peers.items()):
            try:
                connection = tcp.copy_of(descriptor)
            except OSError:
                continue
            self._read_reports()
            if self._peers.get(descriptor) is peer:
                yield peer, connection
            else:
                connection.close()


class _Peer:
    def __init__(self) -> None:
        self._packets = 0
        self._checked_at = time.monotonic()
        self._silent_for = 0.0

    def has_fallen_silent(self, connection: socket.socket) -> bool:
        now = time.monotonic()
        self._silent_for += min(now - self._checked_at, _LONGEST_PAUSE)
        self._checked_at = now
        packets = tcp.info_of(connection).packets_received
        if not self._packets:
            # By default, a few lost heartbeats in a row would put the next try past the limit.
            tcp.retry_promptly(connection)
        if packets != self._packets or not packets:
            self._packets = packets
            self._silent_for = 0.0
        return self._silent_for >= SILENCE_LIMIT and not _has_unread_data(connection)


def _has_unread_data(connection: socket.socket) -> bool:
    """If this process is too busy to read, then the peer may have had no room to send more."""
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
