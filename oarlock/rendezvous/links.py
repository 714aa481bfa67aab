"""ZeroMQ sockets that control who may connect, and that notice when a connection has ended.

Over TCP they use CURVE, so nothing reaches the program from a peer without the job's token.
"""

import contextlib
import hmac
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import zmq
from zmq.utils import z85

from oarlock.linux import tcp
from oarlock.rendezvous import liveness
from oarlock.rendezvous.keys import Keys
from oarlock.rendezvous.sockets import Socket, is_readable, new_context, send_frames, shared_socket

_CONNECT_TIMEOUT = 5  # A connection that is not up after so many seconds is begun anew.
# Without heartbeats, the kernel asks a peer's host once a second when it has been quiet for
# _KEEPALIVE_AFTER seconds, and gives up after so many tries.
_KEEPALIVE_AFTER = 2
_KEEPALIVE_TRIES = 8
# For this many seconds, a handshake may fail only because a proxy's target is not up yet.
_HANDSHAKE_PATIENCE = 2.0
# ZeroMQ reports a disconnection before it forgets the peer, so one probe could come too early.
# The peers are probed this many seconds after the report.
_PROBE_DELAYS = (0.02, 0.2, 1.0)
_DELAY_PER_PEER = 0.0002

# These are plain integers, because combining pyzmq's enums adds milliseconds to every rank's start.
_HANDSHAKE_REJECTED = int(zmq.EVENT_HANDSHAKE_FAILED_AUTH) | int(
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
)
_HANDSHAKE_FAILED = _HANDSHAKE_REJECTED | int(zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL)
_OPENED = int(zmq.EVENT_CONNECTED) | int(zmq.EVENT_ACCEPTED)
_MONITORED_EVENTS = (
    int(zmq.EVENT_HANDSHAKE_SUCCEEDED) | int(zmq.EVENT_DISCONNECTED) | _HANDSHAKE_FAILED | _OPENED
)
_DONTWAIT = int(zmq.DONTWAIT)


class _MonitoredSocket:
    """A socket, and a `monitor` socket on which ZeroMQ reports its handshakes and disconnections.

    The owner waits for either of `sockets` to become readable. `largest` limits the bytes of one
    incoming frame. With `heartbeats`, a peer that is stopped counts as gone; see liveness.py.
    Without them, only a peer that has exited does, or one whose host cannot be reached.
    """

    def __init__(self, kind: int, largest: int, heartbeats: bool, own_context: bool) -> None:
        self._own_context = own_context
        self._heartbeats = heartbeats
        self._connections = liveness.Connections(self._read_events)
        self._next_check = 0.0
        new_socket: Callable[[int], Socket] = shared_socket
        if own_context:
            new_socket = new_context().socket

        self.socket = new_socket(kind)
        self.socket.linger = 0
        self.socket.maxmsgsize = largest
        self.socket.sndhwm = 0  # A high-water mark of 0 makes a queue unlimited.
        self.socket.rcvhwm = 0
        if heartbeats:
            self.socket.heartbeat_ivl = round(liveness.HEARTBEAT_INTERVAL * 1000)
            self.socket.heartbeat_timeout = 0
            if not tcp.counts_packets():
                timeout = liveness.SILENCE_LIMIT - liveness.HEARTBEAT_INTERVAL
                self.socket.heartbeat_timeout = round(timeout * 1000)
        else:
            self.socket.tcp_keepalive = 1
            self.socket.tcp_keepalive_idle = _KEEPALIVE_AFTER
            self.socket.tcp_keepalive_intvl = 1
            self.socket.tcp_keepalive_cnt = _KEEPALIVE_TRIES

        monitor_address = f"inproc://{os.urandom(8).hex()}"
        self.socket.monitor(monitor_address, _MONITORED_EVENTS)
        self.monitor = new_socket(zmq.PAIR)
        self.monitor.linger = 0
        self.monitor.rcvhwm = 0  # If this queue were ever full, all of ZeroMQ would stop.
        self.monitor.connect(monitor_address)
        self.sockets = (self.socket, self.monitor)

    @property
    def is_sending(self) -> bool:
        """Whether a living peer's link has yet to carry something that was sent."""
        return any(info.is_sending for info in self._connections.infos())

    @property
    def has_unsent(self) -> bool:
        """Whether the link has not even begun to carry something."""
        return any(info.has_unsent for info in self._connections.infos())

    def close(self, linger: float = 0) -> None:
        """Close both sockets, and wait up to `linger` seconds for the last messages to arrive.

        ZeroMQ waits only when a context ends, so only a socket with its own context can linger.
        """
        assert self._own_context or not linger
        if self.socket.closed:
            return
        if not linger:
            self._close(0)
            return
        with self._connections.held_until_delivered(linger):
            self._close(linger)

    def _close(self, linger: float) -> None:
        self.socket.disable_monitor()
        self.monitor.close()
        self.socket.close(round(linger * 1000))
        if self._own_context:
            self.socket.context.term()

    def _look(self) -> float | None:
        """Take in what has become of the connections, and return in how many seconds to repeat."""
        self._read_events()
        if not self._heartbeats or not self._connections:
            return None
        if time.monotonic() >= self._next_check:
            self._connections.end_the_silent()
            self._next_check = time.monotonic() + liveness.CHECK_INTERVAL
        return max(0.001, self._next_check - time.monotonic())

    def _read_events(self) -> None:
        while is_readable(self.monitor):
            header, address = self.monitor.recv_multipart()
            event, descriptor = struct.unpack_from("=HI", header)
            if event & _OPENED and address.startswith(b"tcp:"):
                self._connections.add(descriptor)
            elif event == zmq.EVENT_DISCONNECTED:
                self._connections.remove(descriptor)
            self._on_event(event)

    def _on_event(self, event: int) -> None:
        raise NotImplementedError


class Link(_MonitoredSocket):
    """A connection to a Listener. It retries until the Listener is up, but once lost it stays lost.

    `state` starts as "connecting". It then becomes either "refused", or "up" and later "lost".
    The owner must skip empty messages, which are the Listener's probes.
    """

    def __init__(
        self,
        address: str,
        keys: Keys | None,
        largest: int,
        *,
        heartbeats: bool = False,
        may_linger: bool = False,
    ) -> None:
        super().__init__(zmq.DEALER, largest, heartbeats, own_context=may_linger)
        self.state = "connecting"
        self._first_failure: float | None = None
        self.socket.connect_timeout = _CONNECT_TIMEOUT * 1000
        self.socket.ipv6 = "[" in address
        if keys is None:
            self.socket.reconnect_ivl = 10
        else:
            self.socket.reconnect_ivl = 50
            self.socket.curve_serverkey = keys.server_public
            self.socket.curve_publickey = keys.client_public
            self.socket.curve_secretkey = keys.client_secret
        self.socket.connect(address)

    def check(self) -> str:
        """Bring `state` up to date, and return it. A lost Link may still have unread messages.

        With heartbeats, the owner must also call this every `liveness.CHECK_INTERVAL`.
        """
        self._read_events()
        if self.state == "up":
            self._look()
        return self.state

    def _on_event(self, event: int) -> None:
        if self.state == "up" and event == zmq.EVENT_DISCONNECTED:
            self.state = "lost"
        elif self.state == "connecting" and event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.state = "up"
        elif self.state == "connecting" and event & _HANDSHAKE_FAILED:
            self._note_failed_handshake(event)

    def _note_failed_handshake(self, event: int) -> None:
        now = time.monotonic()
        if self._first_failure is None:
            self._first_failure = now
        if event & _HANDSHAKE_REJECTED or now - self._first_failure > _HANDSHAKE_PATIENCE:
            self.state = "refused"


class Listener(_MonitoredSocket):
    """A server's socket, which can find out which of its peers have disconnected.

    ZeroMQ reports that a connection has ended, but not whose. After such a report the Listener
    therefore probes its peers with an empty message, which needs no answer. Sending it fails for
    exactly the peers that have gone.
    """

    def __init__(self, largest: int, *, heartbeats: bool = False) -> None:
        super().__init__(zmq.ROUTER, largest, heartbeats, own_context=True)
        self.socket.router_mandatory = 1
        self.socket.backlog = 4096
        self.rejected_handshakes = 0
        self._probe_times: list[float] = []

    def listen(self, address: str, keys: Keys | None = None) -> str:
        """Bind an address, and return it with the port that was chosen. Raises OSError.

        Keys also apply to every later address, so addresses without keys must be bound first.
        """
        self.socket.ipv6 = "[" in address
        if keys is not None:
            self._require_keys(keys)
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            raise OSError(error.errno, os.strerror(error.errno or 0)) from None
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, peer: bytes, frames: Sequence[Any]) -> bool:
        """Send frames to a peer without blocking. Return False if the peer has gone."""
        try:
            send_frames(self.socket, [peer, *frames], copy=False, flags=_DONTWAIT)
        except zmq.ZMQError:
            return False
        return True

    def until_probe(self) -> float | None:
        """Return in how many seconds `absent` must be called, or None if no peer can be absent."""
        until_look = self._look()
        if not self._probe_times:
            return until_look
        until_probe = max(0.0, self._probe_times[0] - time.monotonic())
        return min(until_probe, until_look or until_probe)

    def absent(self, peers: Iterable[bytes]) -> list[bytes]:
        """If a probe is due, return those of the peers that have disconnected.

        Their last messages may still be unread, so the caller should serve before it acts on this.
        """
        if self.until_probe() != 0:
            return []
        del self._probe_times[0]
        return [peer for peer in peers if not self.send(peer, [b""])]

    def _on_event(self, event: int) -> None:
        if event & _HANDSHAKE_REJECTED:
            self.rejected_handshakes += 1
        if event == zmq.EVENT_DISCONNECTED:
            self._schedule_probes(time.monotonic())

    def _schedule_probes(self, now: float) -> None:
        # A probe goes to every peer, so with many of them the disconnections are taken in batches.
        shortest = len(self._connections) * _DELAY_PER_PEER
        times = [now + max(delay, shortest) for delay in _PROBE_DELAYS]
        # The next probe is never put off, or a stream of disconnections could delay it for ever.
        times[0] = min([times[0], *self._probe_times])
        self._probe_times = times

    def _require_keys(self, keys: Keys) -> None:
        """Turn on CURVE, and start the handler that ZeroMQ asks about each client's key."""
        self.socket.curve_server = True
        self.socket.curve_secretkey = keys.server_secret
        self.socket.zap_domain = b"oarlock"
        # Should the handler ever be missing, this refuses all clients instead of admitting them.
        self.socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        handler = self.socket.context.socket(zmq.REP)
        handler.linger = 0
        handler.bind("inproc://zeromq.zap.01")
        threading.Thread(target=_authenticate, args=(handler, keys), daemon=True).start()


def _authenticate(handler: Socket, keys: Keys) -> None:
    """Answer ZeroMQ's authentication requests (ZAP), and admit only the job's own client key.

    This runs in a thread, so that a busy program does not hold up handshakes. pyzmq's zmq.auth
    would do the same, but it imports asyncio, which is slow to load.
    """
    expected_key = z85.decode(keys.client_public)
    with handler, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, id, _, _, _, mechanism, *credentials = handler.recv_multipart()
            if mechanism == b"CURVE" and hmac.compare_digest(credentials[0], expected_key):
                status = b"200"
            else:
                status = b"400"
            handler.send_multipart([version, id, status, b"", b"", b""])
