"""ZeroMQ sockets that know who may connect, and that notice when a connection has ended.

Over TCP they use CURVE, so nothing reaches the program from a peer without the token.
"""

import contextlib
import functools
import hmac
import os
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import zmq
from zmq.utils import z85

from oarlock.rendezvous.keys import Keys

Socket: TypeAlias = "zmq.Socket[bytes]"

_SILENCE = 5  # seconds without an answer, after which a peer counts as gone
_DOUBT = 2.0  # for this long, a failed handshake may be a proxy's whose target is not up yet
_ROLL_CALLS = 0.02, 0.2, 1.0  # after a disconnection, which ZeroMQ reports before it acts on it
_REJECTED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_FAILED = _REJECTED | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL


@functools.cache
def _context_of(pid: int) -> "zmq.Context[Socket]":
    """Never freed: in the garbage collector it would wait for sockets that are freed after it."""
    return zmq.Context()


def shared_context() -> "zmq.Context[Socket]":
    return _context_of(os.getpid())


def is_readable(socket: Socket) -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)


class _Watched:
    """With `heartbeats`, a stopped process counts as gone; without, only an unreachable host."""

    def __init__(self, kind: int, largest: int, heartbeats: bool, own_context: bool) -> None:
        self._own_context = own_context
        context: zmq.Context[Socket] = zmq.Context() if own_context else shared_context()
        self.socket = socket = context.socket(kind)
        socket.linger, socket.maxmsgsize, socket.sndhwm, socket.rcvhwm = 0, largest, 0, 0
        if heartbeats:
            socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, _SILENCE * 1000
        else:
            socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, _SILENCE
            socket.tcp_keepalive_intvl, socket.tcp_keepalive_cnt = 1, _SILENCE
        name = f"inproc://{os.urandom(8).hex()}"
        socket.monitor(name, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _FAILED)
        self.monitor = context.socket(zmq.PAIR)
        self.monitor.linger = self.monitor.rcvhwm = 0  # a full one would stop all of ZeroMQ
        self.monitor.connect(name)
        self.sockets = socket, self.monitor  # to wait on

    def close(self, linger: float = 0) -> None:
        """Waits so long for what is unsent, which ZeroMQ does only when a context ends."""
        assert self._own_context or not linger
        if not self.socket.closed:
            self.socket.disable_monitor()
            self.monitor.close()
            self.socket.close(round(linger * 1000))
            if self._own_context:
                self.socket.context.term()

    def _events(self) -> Iterator[int]:
        while is_readable(self.monitor):
            yield struct.unpack_from("=H", self.monitor.recv_multipart()[0])[0]


class Link(_Watched):
    """A connection to a Listener. It waits for one that is not there yet, but never returns."""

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
        self.state = "connecting"  # then "refused"; or "up", and then "lost"
        self._failed_at = 0.0
        self.socket.reconnect_ivl = 50 if keys else 10
        self.socket.connect_timeout = 1000 * _SILENCE
        self.socket.ipv6 = "[" in address
        if keys:
            self.socket.curve_serverkey = keys.server_public
            self.socket.curve_publickey = keys.client_public
            self.socket.curve_secretkey = keys.client_secret
        self.socket.connect(address)

    def check(self) -> str:
        """Brings `state` up to date. Messages may still be unread when it is "lost"."""
        for event in self._events():
            if self.state == "up" and event == zmq.EVENT_DISCONNECTED:
                self.state = "lost"
            elif self.state == "connecting" and event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.state = "up"
            elif self.state == "connecting" and event & _FAILED:
                self._failed_at = self._failed_at or time.monotonic()
                if event & _REJECTED or time.monotonic() - self._failed_at > _DOUBT:
                    self.state = "refused"
        return self.state


class Listener(_Watched):
    """An empty message from it is a roll call, which needs no answer."""

    def __init__(self, largest: int, *, heartbeats: bool = False) -> None:
        super().__init__(zmq.ROUTER, largest, heartbeats, own_context=True)
        self.socket.router_mandatory, self.socket.backlog = 1, 4096
        self.strangers = 0  # handshakes that it has rejected
        self._roll_calls: list[float] = []

    def listen(self, address: str, keys: Keys | None = None) -> str:
        """Returns the address with its port. Any without keys must come first. Raises OSError."""
        self.socket.ipv6 = "[" in address
        if keys:
            self.socket.curve_server, self.socket.curve_secretkey = True, keys.server_secret
            self.socket.zap_domain = b"oarlock"
            self.socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)  # with no doorman, nobody enters
            doorman = self.socket.context.socket(zmq.REP)
            doorman.linger = 0
            doorman.bind("inproc://zeromq.zap.01")
            threading.Thread(target=_admit, args=(doorman, keys), daemon=True).start()
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            raise OSError(error.errno, os.strerror(error.errno or 0)) from None
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, peer: bytes, frames: Sequence[Any]) -> bool:
        """False if it has gone."""
        try:
            self.socket.send_multipart([peer, *frames], zmq.DONTWAIT, copy=False)
        except zmq.ZMQError:
            return False
        return True

    def until_roll_call(self) -> float | None:
        """Call `absent` after this many seconds. None while nobody can be."""
        now = time.monotonic()
        for event in self._events():
            self.strangers += bool(event & _REJECTED)
            if event == zmq.EVENT_DISCONNECTED:  # it does not say whose
                first, *later = (now + delay for delay in _ROLL_CALLS)
                self._roll_calls = [min([first, *self._roll_calls]), *later]
        return max(0.0, self._roll_calls[0] - now) if self._roll_calls else None

    def absent(self, peers: Iterable[bytes]) -> list[bytes]:
        """Read their last messages before acting on it."""
        if self.until_roll_call() != 0:
            return []
        del self._roll_calls[0]
        return [peer for peer in peers if not self.send(peer, [b""])]


def _admit(doorman: Socket, keys: Keys) -> None:
    """In a thread, so that a busy program does not hold up handshakes. zmq.auth loads asyncio."""
    expected = z85.decode(keys.client_public)
    with doorman, contextlib.suppress(zmq.ContextTerminated):
        while True:
            version, id, _, _, _, mechanism, *key = doorman.recv_multipart()
            known = mechanism == b"CURVE" and hmac.compare_digest(key[0], expected)
            doorman.send_multipart([version, id, b"200" if known else b"400", b"", b"", b""])
