"""Where other ranks connect to this one. Both sides prove that they hold the job's token.

    door:  a challenge
    guest: a challenge of its own, its rank and its purpose, signed along with the door's challenge
    door:  a signature of all that

The token itself never travels, and nothing more is read from a guest until it has been let in.
"""

import contextlib
import hashlib
import hmac
import os
import selectors
import socket
import struct
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from oarlock import linux
from oarlock.errors import Error

_CHALLENGE = 16
_SIGNATURE = 32
_REQUEST = struct.Struct(f"<{_CHALLENGE}sI16s")
_MAX_UNPROVEN = 1024  # connections; beyond it the oldest is dropped


@dataclass
class _Guest:
    challenge: bytes = field(default_factory=lambda: os.urandom(_CHALLENGE))
    said: bytes = b""


def connect(address: str | tuple[str, int]) -> socket.socket:
    """A failure shows at the first read, like that of a rank that dies a moment later."""
    if isinstance(address, str):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect_ex(address)  # it fails instead of queueing if it may not block
        return _tuned(connection)
    family, _, _, _, resolved = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    connection = _tuned(socket.socket(family))
    connection.connect_ex(resolved)
    return connection


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setblocking(False)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class PeerListener:
    """A thread of its own lets guests in, so that dialling never waits for this rank's script."""

    def __init__(self, token: bytes, rank: int) -> None:
        self.name = linux.fileless_address(f"oarlock-{os.urandom(16).hex()}")
        self._token = token
        self._rank = rank
        self._selector = selectors.DefaultSelector()
        self._unproven: dict[socket.socket, _Guest] = {}
        self._admitted: dict[tuple[int, bytes], socket.socket] = {}
        self._arrival = threading.Condition()
        self._trouble = ""
        self._open = True
        self._pid = os.getpid()
        self._listen(socket.AF_UNIX, self.name)
        threading.Thread(target=self._serve, name="oarlock-door", daemon=True).start()

    def close(self) -> None:
        self._open = False
        if os.getpid() == self._pid:  # a forked child has no thread to wake
            connect(self.name).close()

    def listen_on(self, host: str) -> int:
        """Also take guests over TCP. Returns the port."""
        try:
            family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            return int(self._listen(family, address).getsockname()[1])
        except OSError as error:
            raise Error(f"cannot listen for other ranks on {host!r}: {error.strerror}") from None

    def take(self, rank: int, purpose: str, timeout: float) -> socket.socket | None:
        key = rank, _shortened(purpose)
        with self._arrival:
            if not self._arrival.wait_for(lambda: key in self._admitted, timeout) and self._trouble:
                raise Error(f"cannot accept a connection ({self._trouble}); raise ulimit -n")
            return self._admitted.pop(key, None)

    def greeting(self, rank: int, purpose: str) -> Iterator[tuple[bool, bytes | bytearray]]:
        """A guest's side, at another rank's door: buffers to send (True) or to fill, in turn."""
        challenge, answer = bytearray(_CHALLENGE), bytearray(_SIGNATURE)
        yield False, challenge
        request = _REQUEST.pack(os.urandom(_CHALLENGE), self._rank, _shortened(purpose))
        yield True, request + self._sign(b"guest", rank, challenge + request)
        yield False, answer
        if not hmac.compare_digest(answer, self._sign(b"door", rank, challenge + request)):
            raise Error(f"whatever answers at rank {rank}'s address does not belong to this job")

    def _sign(self, role: bytes, door: int, said: bytes | bytearray) -> bytes:
        return hmac.digest(self._token, b"%s %d %s" % (role, door, said), "sha256")

    def _listen(self, family: socket.AddressFamily, address: object) -> socket.socket:
        listener = socket.socket(family)
        listener.bind(address)  # type: ignore[arg-type]
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, listener)
        return listener

    def _serve(self) -> None:
        while self._open:
            for key, _ in self._selector.select():
                if key.data in self._unproven:
                    self._hear(key.data)
                elif key.data.fileno() >= 0:  # else it was dropped in this very turn
                    self._accept(key.data)
        for connection in (
            *(key.data for key in self._selector.get_map().values()),
            *self._admitted.values(),
        ):
            connection.close()
        self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = _tuned(listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            if self._unproven:
                self._release(next(iter(self._unproven))).close()
            else:
                self._trouble = str(error.strerror)
                time.sleep(0.1)  # the listener stays readable, and no event says when to retry
            return
        self._trouble = ""
        if len(self._unproven) >= _MAX_UNPROVEN:
            self._release(next(iter(self._unproven))).close()
        guest = self._unproven[connection] = _Guest()
        self._selector.register(connection, selectors.EVENT_READ, connection)
        with contextlib.suppress(OSError):
            connection.send(guest.challenge, socket.MSG_NOSIGNAL)

    def _hear(self, connection: socket.socket) -> None:
        guest, due = self._unproven[connection], _REQUEST.size + _SIGNATURE
        try:
            more = connection.recv(due - len(guest.said))
        except BlockingIOError:
            return
        except OSError:
            more = b""
        guest.said += more
        if more and len(guest.said) < due:
            return
        self._release(connection)
        request, signature = guest.said[: _REQUEST.size], guest.said[_REQUEST.size :]
        said = guest.challenge + request
        if not hmac.compare_digest(signature, self._sign(b"guest", self._rank, said)):
            connection.close()
            return
        with contextlib.suppress(OSError):  # it will show when the connection is used
            connection.send(self._sign(b"door", self._rank, said), socket.MSG_NOSIGNAL)
        _, rank, purpose = _REQUEST.unpack(request)
        with self._arrival:
            self._admitted[rank, purpose] = connection
            self._arrival.notify_all()

    def _release(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._unproven[connection]
        return connection


def _shortened(purpose: str) -> bytes:
    return hashlib.blake2b(purpose.encode(), digest_size=16).digest()
