"""Connect a rank to the rest of its job."""

import os
import threading

from oarlock.env.inherited import CONNECTED
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.kernels.backend import Backend
from oarlock.kernels.group import Group
from oarlock.rendezvous.store import Store
from oarlock.rendezvous.wait import DEFAULT_TIMEOUT, check_timeout

BACKENDS = ("auto", "shm")

_lock = threading.Lock()
_world: Group | None = None
_store: Store | None = None


def init(backend: str = "auto", timeout: float | None = None) -> Group:
    """The group of all the job's ranks; outside a job, a group of one. Every rank must call it.

    `timeout` is how many seconds this and any collective wait for a rank: by default, 30 minutes.
    A second call returns the same group, with the new timeout if it names one.
    """
    global _world, _store
    if backend not in BACKENDS:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}"
        )
    seconds = DEFAULT_TIMEOUT if timeout is None else check_timeout(timeout)
    with _lock:
        if _world is None:
            place = ParallelEnv()
            _store = Store(seconds) if place.world_size > 1 else None
            engine = _connect(_store, place) if _store else Backend()
            _world = Group(engine, place.rank, place.world_size, place.local_rank)
        elif _store and timeout is not None:
            _store.timeout = seconds
        return _world


def _connect(store: Store, place: ParallelEnv) -> Backend:
    if os.environ.setdefault(CONNECTED, str(os.getpid())) != str(os.getpid()):
        raise Error(
            f"this process is a child of rank {place.rank}, which has joined the group already; "
            'call oarlock.init() under `if __name__ == "__main__":`'
        )
    try:
        from oarlock.kernels.shm.backend import SharedMemory
    except ImportError as error:
        raise Error(
            "oarlock was installed without its C kernel, so ranks cannot be connected; "
            "install a C compiler and Python's headers, then reinstall oarlock"
        ) from error
    return SharedMemory(store, place.rank, place.world_size)
