"""Give every rank a descriptor of one piece of anonymous memory, which rank 0 creates."""

import contextlib
import os
import socket

from oarlock import linux
from oarlock.errors import Error, PeerLost
from oarlock.rendezvous.store import Store

CALL = "oarlock.init()"


def create(size: int) -> int:
    try:
        return linux.anonymous_memory(size)
    except OSError as error:
        raise Error(
            f"cannot reserve {size:,} bytes of shared memory ({error.strerror}); "
            "raise the job's memory limit, or its file size limit (ulimit -f)"
        ) from None


def share(store: Store, rank: int, size: int) -> tuple[int, dict[int, int]]:
    """Returns the descriptor, and every rank's pid."""
    with socket.socket(socket.AF_UNIX) as door:
        if rank == 0:
            name = linux.fileless_address(f"oarlock-{os.urandom(16).hex()}")
            door.bind(name)
            door.listen(socket.SOMAXCONN)
            pids, _ = _introduce(store, name)
            door.settimeout(min(store.timeout, 1e9))
            return _hand_out(door, create(size), len(pids) - 1), pids
        pids, name = _introduce(store, "")
        with contextlib.suppress(ConnectionError):
            door.connect(name)
            if descriptors := socket.recv_fds(door, 1, 1)[1]:
                os.set_inheritable(descriptors[0], False)
                return descriptors[0], pids
        raise PeerLost(f"{CALL} cannot finish: rank 0 failed before it had shared its memory")


def _introduce(store: Store, door: str) -> tuple[dict[int, int], str]:
    met = store.meet(CALL, (os.getpid(), door))
    return {rank: pid for rank, (pid, _) in met.items()}, met[0][1]


def _hand_out(door: socket.socket, descriptor: int, guests: int) -> int:
    while guests:
        with door.accept()[0] as guest:
            if linux.peer_of(guest)[1] == os.geteuid():  # any user can reach such an address
                guests -= 1
                with contextlib.suppress(ConnectionError):  # the first collective will name it
                    socket.send_fds(guest, [b"."], [descriptor])
    return descriptor
