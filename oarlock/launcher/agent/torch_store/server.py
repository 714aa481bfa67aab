"""The sockets of the TCPStore. None of them ever blocks, however a client behaves."""

import contextlib
import errno
import itertools
import selectors
import socket
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from oarlock.env.addresses import family_of
from oarlock.launcher.agent.torch_store import wire
from oarlock.launcher.agent.torch_store.wire import Request
from oarlock.rendezvous.protocol import Refusal

_READ_AT_ONCE = 1 << 16  # bytes
_SENT_AT_ONCE = 512  # parts of replies
_NO_SUCH_ADDRESS = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


class Owner(Protocol):
    """What a Server tells the object that uses it."""

    def on_connected(self, connection: "Connection") -> None:
        """The peer has shown that it is a TCPStore. Any other peer is dropped unannounced."""

    def on_request(self, connection: "Connection", request: Request) -> None:
        """Raising Refusal closes the connection."""

    def on_closed(self, connection: "Connection") -> None: ...

    def on_trouble(self, problem: str) -> None: ...


class Connection:
    """One client. Its next request is read only once the reply to the last one has been sent."""

    def __init__(
        self,
        peer: socket.socket,
        selector: selectors.BaseSelector,
        owner: Owner,
        on_closed: Callable[["Connection"], None],
    ) -> None:
        self.has_greeted = False
        self._socket = peer
        self._selector = selector
        self._owner = owner
        self._on_closed = on_closed
        self._unread = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._reader = self._read_requests()
        self._needed = next(self._reader)
        peer.setblocking(False)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        selector.register(peer, selectors.EVENT_READ, self.serve)

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def reply(self, *parts: bytes) -> None:
        """Send a reply. A failure is left for `serve` to find, so this calls nobody back."""
        self._unsent.extend(memoryview(part) for part in parts if part)
        with contextlib.suppress(OSError):
            self._send()
        if self._unsent:
            self._selector.modify(self._socket, selectors.EVENT_WRITE, self.serve)

    def serve(self) -> bool:
        """Do one bounded piece of work. Return False if there was nothing to do."""
        if not self.is_open:
            return False
        try:
            if self._unsent:
                self._send()
                self._selector.modify(self._socket, selectors.EVENT_READ, self.serve)
            else:
                self._receive()
        except BlockingIOError:
            return False
        except OSError:
            self.close()
            return False
        self._handle_unread()
        return True

    def close(self) -> None:
        if not self.is_open:
            return
        self._selector.unregister(self._socket)
        self._socket.close()
        self._on_closed(self)
        if self.has_greeted:
            self._owner.on_closed(self)

    def _send(self) -> None:
        unsent = self._unsent
        while unsent:
            count = self._socket.sendmsg(itertools.islice(unsent, _SENT_AT_ONCE))
            while unsent and count >= len(unsent[0]):
                count -= len(unsent.popleft())
            if count:
                unsent[0] = unsent[0][count:]

    def _receive(self) -> None:
        data = self._socket.recv(_READ_AT_ONCE)
        if not data:
            raise ConnectionResetError
        self._unread += data

    def _handle_unread(self) -> None:
        try:
            while len(self._unread) >= self._needed and not self._unsent:
                with memoryview(self._unread) as unread:
                    piece = bytes(unread[: self._needed])
                del self._unread[: self._needed]
                self._needed = self._reader.send(piece)
        except Refusal as refusal:
            if self.has_greeted:
                self._owner.on_trouble(f"dropped a client, because {refusal}")
            self.close()

    def _read_requests(self) -> wire.Reader:
        for expected in wire.GREETING:
            if (yield 1)[0] != expected:
                raise Refusal("it is not a TCPStore")
        self.has_greeted = True
        self._owner.on_connected(self)
        while True:
            self._owner.on_request(self, (yield from wire.read_request()))


class Server:
    """Its owner calls `serve` whenever `fileno` is readable."""

    def __init__(self, most_clients: int, owner: Owner) -> None:
        self._most_clients = most_clients
        self._owner = owner
        self._selector = selectors.EpollSelector()
        self._listeners: list[socket.socket] = []
        self._connections: dict[Connection, None] = {}  # The oldest comes first.

    @property
    def is_listening(self) -> bool:
        return bool(self._listeners)

    def fileno(self) -> int:
        return self._selector.fileno()

    def listen(self, addresses: Iterable[str], port: int) -> None:
        """Listen on each address that this host has. Raises OSError, and then listens on none."""
        for address in addresses:
            try:
                listener = _listen(address, port)
            except OSError as error:
                if error.errno in _NO_SUCH_ADDRESS:  # For example, IPv6 is switched off.
                    continue
                self.stop_listening()
                raise
            self._listeners.append(listener)
            self._selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))

    def stop_listening(self) -> None:
        """Free the port. The clients that have connected are served as before."""
        while self._listeners:
            with self._listeners.pop() as listener:
                self._selector.unregister(listener)

    def serve(self) -> None:
        for key, _ in self._selector.select(0):
            key.data()

    def close(self) -> None:
        self.stop_listening()
        for connection in list(self._connections):
            connection.close()
        self._selector.close()

    def _accept(self, listener: socket.socket) -> None:
        if listener not in self._listeners:
            return
        try:
            self._admit(listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as error:  # The listener would stay readable, and keep the agent busy.
            self._owner.on_trouble(f"can accept no more clients ({error.strerror})")
            self.stop_listening()

    def _admit(self, peer: socket.socket) -> None:
        if len(self._connections) >= self._most_clients:
            # Peers that say nothing, such as a port scanner's, must not keep the ranks out.
            silent = next((each for each in self._connections if not each.has_greeted), None)
            if silent is None:
                peer.close()
                self._owner.on_trouble(f"refused a client, as it has {self._most_clients:,}")
                return
            silent.close()
        forget = self._connections.pop
        connection = Connection(peer, self._selector, self._owner, forget)
        self._connections[connection] = None


def _listen(address: str, port: int) -> socket.socket:
    listener = socket.create_server((address, port), family=family_of(address), backlog=65535)
    listener.setblocking(False)
    return listener
