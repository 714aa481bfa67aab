"""The means to free a thread that waits in a framework's C++.

Only the end of its socket frees a thread that waits in Gloo or in a store. Sockets are told apart
by their addresses, so those of the user's own code are never touched.
"""

import contextlib
import functools
import os
import socket
import stat
import threading
from collections.abc import Callable, Iterator
from typing import Any

from oarlock.kernels.cancellation import GroupDropped

Address = tuple[str, int]

TICK = 0.005  # A wait that has no event to end it looks again after this many seconds.

dropped = threading.Event()  # This is set from a drop until groups may be made again.


def raise_if_dropped() -> None:
    if dropped.is_set():
        raise GroupDropped("the framework's groups were dropped")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function by `wrapper`, which gets the function before its own arguments."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return wrapper(function, *arguments, **named)

    setattr(owner, name, wrapped)


def call_unless_dropped(function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Call a function on a thread, and leave that thread behind if the groups are dropped."""
    results: list[Any] = []
    errors: list[BaseException] = []

    def call() -> None:
        try:
            results.append(function(*arguments, **named))
        except BaseException as error:
            errors.append(error.with_traceback(None))

    thread = threading.Thread(target=call, name="oarlock-connecting", daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(TICK)
        raise_if_dropped()
    if errors:
        raise errors.pop()
    return results.pop()


def shut_down(published: bytes, stores: set[Address]) -> None:
    """End the connections to these stores, and those of the Gloo groups that have `published`.

    The descriptors stay open, for their owners to close.
    """
    for connection in _sockets():
        with connection, contextlib.suppress(OSError):  # It may not be connected.
            is_internet = connection.family in (socket.AF_INET, socket.AF_INET6)
            kind = connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
            if not is_internet or kind != socket.SOCK_STREAM:
                continue
            local, remote = connection.getsockname()[:2], connection.getpeername()[:2]
            # One end of each of Gloo's connections is where a rank listens.
            is_gloos = _is_published(local, published) or _is_published(remote, published)
            if is_gloos or remote in stores:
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


def _is_published(address: Address, published: bytes) -> bool:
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
