"""Accepts the connections of other ranks. Both sides first prove that they hold the job's token.

    listener:  a challenge
    client:    a challenge of its own, its rank and its purpose, and a signature of all of the above
    listener:  its own signature of the same bytes

The token itself never travels, and nothing more is read from a client until it has been admitted.
A connection's *purpose* is a name by which the code that expects the connection can ask for it.
"""

import _socket
import contextlib
import functools
import hashlib
import hmac
import os
import selectors
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oarlock import interrupts, limits, linux
from oarlock.errors import Error
from oarlock.linux import tcp

_CHALLENGE_BYTES = 16
_SIGNATURE_BYTES = 32
_REQUEST = struct.Struct(f"<{_CHALLENGE_BYTES}sI16s")  # a challenge, a rank and a purpose's hash
_MAX_UNPROVEN = 1024  # With more connections than this in the handshake, the oldest is dropped.
_RETRY_AFTER = 0.1  # After an error a socket stays readable, and no event says when to try again.


class HandshakeStep(NamedTuple):
    sending: bool  # If this is false, the buffer is to be filled.
    buffer: bytes | bytearray


@dataclass
class _Client:
    """A connection that has yet to prove that it belongs to the job."""

    challenge: bytes = field(default_factory=lambda: os.urandom(_CHALLENGE_BYTES))
    received: bytes = b""


class _Connection(socket.socket):
    """A socket that closes without a warning when it is freed, and runs no Python code for that."""

    __del__ = _socket.socket.close


def connect(address: str | tuple[str, int]) -> socket.socket:
    """Start connecting to a listener's Unix socket, or to its host and port.

    A failure shows only at the first read, like that of a rank that dies a moment later.
    """
    if isinstance(address, str):
        connection: socket.socket = _Connection(socket.AF_UNIX)
        # This connects while the socket still blocks. Otherwise a full backlog would make it fail.
        connection.connect_ex(address)
        return _configure(connection)
    family, resolved = _resolve(*address)
    connection = _configure(_Connection(family))
    connection.connect_ex(resolved)
    return connection


def handshake(token: bytes, own_rank: int, rank: int, purpose: str) -> Iterator[HandshakeStep]:
    """Yield the steps that a client of a rank's listener takes."""
    challenge = bytearray(_CHALLENGE_BYTES)
    yield HandshakeStep(False, challenge)
    request = _REQUEST.pack(os.urandom(_CHALLENGE_BYTES), own_rank, _hash_of(purpose))
    yield HandshakeStep(True, request + _sign(token, b"client", rank, challenge + request))
    signature = bytearray(_SIGNATURE_BYTES)
    yield HandshakeStep(False, signature)
    if not hmac.compare_digest(signature, _sign(token, b"listener", rank, challenge + request)):
        raise Error(f"whatever answers at rank {rank}'s address does not belong to this job")


def _sign(token: bytes, role: bytes, listening_rank: int, data: bytes | bytearray) -> bytes:
    return hmac.digest(token, b"%s %d %s" % (role, listening_rank, data), "sha256")


def _resolve(host: str, port: int) -> tuple[int, Any]:
    # This runs no Python code that could lose an interrupt. A host as text would go through a
    # codec, and `socket.getaddrinfo` swallows any ValueError while it turns numbers into enums.
    family, _, _, _, address = _socket.getaddrinfo(host.encode(), port, 0, socket.SOCK_STREAM)[0]
    return family, address


def _configure(connection: socket.socket) -> socket.socket:
    connection.setblocking(False)
    if tcp.is_tcp(connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class PeerListener:
    """Admits clients on a thread of its own, so that dialling never waits for a rank's script.

    With `on_admitted`, each connection goes to that function with its rank, instead of to `take`.
    """

    def __init__(
        self,
        token: bytes,
        rank: int,
        on_admitted: Callable[[int, socket.socket], None] | None = None,
    ) -> None:
        self._on_admitted = on_admitted
        self.address = linux.fileless_address(f"oarlock-{os.urandom(16).hex()}")
        self._token = token
        self._rank = rank
        self._selector = selectors.DefaultSelector()
        self._unproven: dict[socket.socket, _Client] = {}
        self._admitted: dict[tuple[int, bytes], socket.socket] = {}  # by rank and purpose
        self._arrival = threading.Condition()
        self._accept_error = ""
        self._failure: Exception | None = None  # This has cost the thread a connection.
        self._is_open = True
        self._pid = os.getpid()
        self._listen(socket.AF_UNIX, self.address)
        # Freeing a Thread runs Python code. Held weakly, it is freed by the thread itself.
        self._thread: weakref.ref[threading.Thread] | None = None

    def start(self) -> None:
        thread = threading.Thread(target=self._serve, name="oarlock-listener", daemon=True)
        thread.start()
        self._thread = weakref.ref(thread)

    def close(self) -> None:
        """Have the thread close all sockets that nobody has taken, and end."""
        self._is_open = False
        if os.getpid() == self._pid:  # A forked child has no thread to wake.
            connect(self.address).close()

    def join(self, deadline: float) -> None:
        if self._thread is not None and (thread := self._thread()) is not None:
            thread.join(max(0, deadline - time.monotonic()))

    def listen_on(self, host: str) -> int:
        """Accept clients over TCP as well, and return the port."""
        try:
            family, address = _resolve(host, 0)
            return int(self._listen(family, address).getsockname()[1])
        except OSError as error:
            raise Error(f"cannot listen for other ranks on {host!r}: {error.strerror}") from None

    def await_any(self, ranks: Sequence[int], purpose: str, timeout: float) -> bool:
        """Wait until one of these ranks has connected for a purpose, and say whether one has."""
        hashed = _hash_of(purpose)

        def has_arrived() -> bool:
            return any((rank, hashed) in self._admitted for rank in ranks)

        if has_arrived():
            return True
        if timeout:
            with interrupts.deferred, self._arrival:
                if self._arrival.wait_for(has_arrived, timeout):
                    return True
        if self._failure:
            cause = limits.explain(self._failure) or repr(self._failure)
            raise Error(f"cannot accept a connection: {cause}") from self._failure
        if self._accept_error:
            raise Error(f"cannot accept a connection ({self._accept_error}); raise ulimit -n")
        return False

    @interrupts.defer
    def take(self, rank: int, purpose: str, timeout: float) -> socket.socket | None:
        """Return a rank's connection for a purpose, or None if it does not come in time."""
        if not self.await_any([rank], purpose, timeout):
            return None
        return self._admitted.pop((rank, _hash_of(purpose)), None)

    def handshake_with(self, rank: int, purpose: str) -> Iterator[HandshakeStep]:
        """Yield the steps that this process takes as a client of another rank's listener."""
        return handshake(self._token, self._rank, rank, purpose)

    def _listen(self, family: int, address: object) -> socket.socket:
        listening = socket.socket(family)
        listening.bind(address)  # type: ignore[arg-type]
        listening.listen(socket.SOMAXCONN)
        listening.setblocking(False)
        self._selector.register(listening, selectors.EVENT_READ, listening)
        return listening

    def _serve(self) -> None:
        while self._is_open:
            try:
                self._serve_ready_sockets()
            except Exception as error:  # Even a signature fails when memory runs out.
                # The traceback keeps the connection open. So its rank waits, and this one fails
                # first and is blamed.
                self._failure = self._failure or error
                time.sleep(_RETRY_AFTER)
        for key in list(self._selector.get_map().values()):
            key.data.close()
        self._selector.close()
        while self._admitted:
            self._admitted.popitem()[1].close()

    def _serve_ready_sockets(self) -> None:
        for key, _ in self._selector.select():
            if key.data in self._unproven:
                self._read_request(key.data)
            elif key.data.fileno() >= 0:  # Otherwise it is a client that was just dropped.
                self._accept(key.data)

    def _accept(self, listening: socket.socket) -> None:
        try:
            connection = _configure(_Connection(fileno=listening.accept()[0].detach()))
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            if self._unproven:
                self._drop_oldest_client()
            else:
                self._accept_error = str(error.strerror)
                time.sleep(_RETRY_AFTER)
            return
        self._accept_error = ""
        if len(self._unproven) >= _MAX_UNPROVEN:
            self._drop_oldest_client()
        client = self._unproven[connection] = _Client()
        self._selector.register(connection, selectors.EVENT_READ, connection)
        with contextlib.suppress(OSError):
            connection.send(client.challenge, socket.MSG_NOSIGNAL)

    def _read_request(self, connection: socket.socket) -> None:
        """Read more of a client's request. Once that is complete, admit or drop the client."""
        client = self._unproven[connection]
        expected = _REQUEST.size + _SIGNATURE_BYTES
        try:
            more = connection.recv(expected - len(client.received))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        client.received += more
        if more and len(client.received) < expected:
            return
        self._stop_reading(connection)
        request = client.received[: _REQUEST.size]
        signature = client.received[_REQUEST.size :]
        signed = client.challenge + request
        if not hmac.compare_digest(signature, _sign(self._token, b"client", self._rank, signed)):
            connection.close()
            return
        with contextlib.suppress(OSError):  # A failure will show when the connection is used.
            connection.send(
                _sign(self._token, b"listener", self._rank, signed), socket.MSG_NOSIGNAL
            )
        _, rank, purpose = _REQUEST.unpack(request)
        if self._on_admitted:
            self._on_admitted(rank, connection)
            return
        with self._arrival:
            self._admitted[rank, purpose] = connection
            self._arrival.notify_all()

    def _drop_oldest_client(self) -> None:
        connection = next(iter(self._unproven))
        self._stop_reading(connection)
        connection.close()

    def _stop_reading(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._unproven[connection]


@functools.lru_cache(256)
def _hash_of(purpose: str) -> bytes:
    return hashlib.blake2b(purpose.encode(), digest_size=16).digest()
