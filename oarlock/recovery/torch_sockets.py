"""Finds the sockets of Gloo and of PyTorch's store. Only their end frees a thread that waits there.

Sockets are told apart by their addresses, so those of the user's own code are never touched.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Iterator
from typing import Any

Address = tuple[str, int]


def shut_down(is_wanted: Callable[[Address, Address], bool]) -> None:
    """End this process's TCP connections whose local and remote address `is_wanted` accepts.

    The descriptors stay open, for their owners to close.
    """
    for connection in _sockets():
        with connection, contextlib.suppress(OSError):  # It may not be connected.
            is_internet = connection.family in (socket.AF_INET, socket.AF_INET6)
            if not is_internet or connection.type != socket.SOCK_STREAM:
                continue
            if is_wanted(connection.getsockname()[:2], connection.getpeername()[:2]):
                connection.shutdown(socket.SHUT_RDWR)


def _sockets() -> Iterator[socket.socket]:
    """Yield a duplicate of each socket, which stays the same even if its owner closes it."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            # Closing the duplicate of a file would release the process's locks on that file.
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                continue
            duplicate = os.dup(descriptor)
        except OSError:
            continue
        try:
            # With this flag, a default timeout does not make Python change the socket's mode.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            yield socket.socket(type=kind, fileno=duplicate)
        except OSError:
            os.close(duplicate)


def published_by_gloo(store: Any, size: int) -> bytes:
    """Return what a Gloo group's ranks have put in its store, which includes where they listen."""
    values: list[bytes] = []
    interface = 0
    while store.check([f"{interface}/0"]):
        values += [store.get(f"{interface}/{rank}") for rank in range(size)]
        interface += 1
    return b"".join(values)


def is_published(address: Address, published: bytes) -> bool:
    """Say whether an address is among those of `published_by_gloo`, which are C's `sockaddr`."""
    host, port = address
    if ":" in host:
        # Four bytes of flow information lie between the port and the address.
        packed = bytes(4) + socket.inet_pton(socket.AF_INET6, host.partition("%")[0])
    else:
        packed = socket.inet_pton(socket.AF_INET, host)
    return port.to_bytes(2, "big") + packed in published


def resolve(host: str, port: int) -> set[Address]:
    """Return each form in which a connection to a host may give its remote address."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError:
        return set()
    hosts = {str(entry[4][0]) for entry in found}
    return {(prefix + each, port) for each in hosts for prefix in ("", "::ffff:")}


def is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True
