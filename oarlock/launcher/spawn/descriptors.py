"""Passes the caller's descriptors to the ranks, over a Unix socket.

The ranks could inherit them, but only through the keeper and the agent. A pipe would then not reach
its end when the caller and the ranks have closed it.

A request is a packet of integers, the first of which is its kind. One kind goes on with the attempt
and the indexes of some descriptors, and its answer is one byte with those descriptors attached. The
other goes on with the index of a lock and an operation of fork_locks.py, and gets one integer.
"""

import contextlib
import errno
import fcntl
import functools
import os
import selectors
import socket
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence

from oarlock import linux

NO_ATTEMPT = -1  # A process that is not a rank gives this as its attempt.
# Descriptors that are on their way count against the sender's limit on open files.
_PER_PACKET = 16
_SPARE = 256
_FETCH, _USE_LOCK = range(2)


class DescriptorServer:
    """Holds a copy of each descriptor, so that the caller may close its own.

    `streams` are the indexes of the pipes and sockets. The server closes each of those once all
    `clients` have it in the `last_attempt`, since no rank can need it after that.

    Each of the `locks` is a function that does an operation on one lock.
    """

    def __init__(
        self,
        address: str,
        descriptors: Sequence[int],
        streams: Collection[int],
        clients: int,
        last_attempt: int,
        locks: Sequence[Callable[[int], int]],
    ) -> None:
        self._locks = locks
        self._address = address
        self._originals = descriptors
        self._clients = clients
        self._last_attempt = last_attempt
        self._clients_left = dict.fromkeys(streams, clients)
        self._copies: dict[int, int] = {}  # by index
        self._sockets: set[socket.socket] = set()

    def open(self, selector: selectors.BaseSelector) -> None:
        """Begin to serve. Whoever runs the selector must call the `data` of each ready key."""
        needed = len(self._originals) + self._clients * _PER_PACKET + _SPARE
        linux.allow_descriptors(len(linux.open_files()) + needed)
        for index, descriptor in enumerate(self._originals):
            self._copies[index] = duplicate(descriptor)
        self._selector = selector
        self._listener = self._adopt(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._listener.bind(self._address)
        self._listener.listen(socket.SOMAXCONN)
        selector.register(self._listener, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        while self._copies:
            os.close(self._copies.popitem()[1])
        while self._sockets:
            self._sockets.pop().close()

    def _adopt(self, new: socket.socket) -> socket.socket:
        adopted = move_socket(new)
        self._sockets.add(adopted)
        return adopted

    def _accept(self) -> None:
        client = self._adopt(self._listener.accept()[0])
        answer = functools.partial(self._answer, client)
        self._selector.register(client, selectors.EVENT_READ, answer)
        if not linux.is_own_user(client):  # Any user can reach the address.
            self._hang_up(client)

    def _answer(self, client: socket.socket) -> None:
        try:
            kind, *arguments = array("i", client.recv(1024))
            if kind == _USE_LOCK:
                index, operation = arguments
                client.send(array("i", [self._locks[index](operation)]), socket.MSG_NOSIGNAL)
            else:
                self._send_descriptors(client, *arguments)
        except (ConnectionError, LookupError, ValueError):  # The client is done, or has died.
            self._hang_up(client)

    def _send_descriptors(self, client: socket.socket, attempt: int, *indexes: int) -> None:
        socket.send_fds(client, [b"."], [self._copies[index] for index in indexes])
        if attempt < self._last_attempt:
            return
        for index in self._clients_left.keys() & indexes:
            self._clients_left[index] -= 1
            if not self._clients_left[index]:
                os.close(self._copies.pop(index))

    def _hang_up(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        self._sockets.remove(client)
        client.close()


def new_address() -> str:
    return linux.fileless_address(f"oarlock-descriptors-{os.urandom(12).hex()}")


def fetch(address: str, indexes: Sequence[int], attempt: int) -> dict[int, int]:
    """In a rank, return a descriptor of its own for each of these indexes."""
    linux.allow_descriptors(len(indexes) + _SPARE)
    fetched: dict[int, int] = {}
    with _connect(address) as server:
        for start in range(0, len(indexes), _PER_PACKET):
            wanted = indexes[start : start + _PER_PACKET]
            server.send(array("i", [_FETCH, attempt, *wanted]))
            answer, descriptors, _, _ = socket.recv_fds(server, 1, len(wanted))
            if not answer:
                raise ConnectionResetError("the caller of spawn() has not sent its shared objects")
            if len(descriptors) < len(wanted):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            fetched.update(zip(wanted, descriptors, strict=True))
    for descriptor in fetched.values():
        os.set_inheritable(descriptor, False)
    return fetched


def use_lock(address: str, index: int, operation: int) -> int:
    """In a rank, have the caller do an operation on one of its locks, and return the answer."""
    with _connect(address) as server:  # Threads and forked children could not share a connection.
        server.send(array("i", [_USE_LOCK, index, operation]))
        answer = array("i", server.recv(1024))
    if not answer:
        raise ConnectionResetError("the caller of spawn(), which has this lock, has gone")
    return answer[0]


@contextlib.contextmanager
def _connect(address: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.settimeout(None)  # The rank's code may have set a default.
        server.connect(address)
        yield server


def duplicate(descriptor: int) -> int:
    """Return a copy of a descriptor that does not take the place of a closed standard stream."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)


def move(descriptor: int) -> int:
    """Close a new descriptor, and return its `duplicate`."""
    try:
        return duplicate(descriptor)
    finally:
        os.close(descriptor)


def move_socket(new: socket.socket) -> socket.socket:
    """Do as `move` does. The result blocks, whatever default timeout the caller has set."""
    moved = socket.socket(fileno=move(new.detach()))
    moved.settimeout(None)
    return moved
