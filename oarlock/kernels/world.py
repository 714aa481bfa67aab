"""`oarlock.init()`, which connects a rank to the rest of its job."""

import os
import sys
from functools import partial

from oarlock import interrupts, limits
from oarlock.env.inherited import CONNECTED
from oarlock.env.kinds import BACKENDS
from oarlock.env.parallel import ParallelEnv
from oarlock.env.rank_id import name_ranks
from oarlock.errors import Error
from oarlock.kernels import generations, subgroups
from oarlock.kernels.backends.nccl import cuda
from oarlock.kernels.backends.selection import TransportOptions
from oarlock.kernels.calls import Call, caller
from oarlock.kernels.generations import GroupRegistry
from oarlock.kernels.group import Group
from oarlock.kernels.peers.directory import INIT, PeerDirectory
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import Timeout
from oarlock.kernels.state import GroupState
from oarlock.rendezvous.store.wait import check_timeout

_initializing = interrupts.OneAtATime()
_worlds: dict[str, Group] = {}  # by each name of a backend that `init` returns the group for


def init(backend: str = "auto", timeout: float | None = None) -> Group:
    """Return the group of all the job's ranks, or a group of one outside a job. All ranks call it.

    `timeout` is how many seconds this call and any collective wait for a rank: by default, 30
    minutes. A second call returns the same group, with the new timeout if it gives one. If it names
    another backend, it returns another group.
    """
    if backend not in BACKENDS:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}"
        )
    if timeout is not None:
        timeout = check_timeout(timeout)
    return _initializing.run(INIT, partial(_find_or_make_world, backend, timeout))


def backends_in_use() -> list[str]:
    """Return, for each group that `init` has made here, the backend that it was asked for."""
    first_names: dict[Group, str] = {}
    for name, world in _worlds.items():
        first_names.setdefault(world, name)
    return list(first_names.values())


@limits.explained()
def _find_or_make_world(backend: str, timeout: float | None) -> Group:
    global _worlds
    if not _worlds:
        _check_role(ParallelEnv())
    registry = generations.job_registry()
    if timeout is not None:
        registry.timeout.seconds = timeout
    directory = registry.open(registry.timeout)
    # Only some ranks may have a world, as after an interrupt or when one of them has been replaced.
    # All then make it again.
    complete = {key: world for key, world in _worlds.items() if world._state.is_complete}
    if backend not in complete:
        worlds_so_far = len(set(complete.values()))
        name = f"world {ParallelEnv().attempt} {directory.generation} {worlds_so_far}"
        world = connect(registry, backend, name, registry.timeout, _worlds.get(backend))
        worlds = {key: other for key, other in _worlds.items() if other is not world}
        # The first world also serves "auto", and the name of the backend that it really got.
        for key in backend, "auto", world.backend:
            if key not in complete:
                worlds[key] = world
        _worlds = worlds  # With one assignment, an interrupt cannot leave half of the names.
        registry.add(world)
    return _worlds[backend]


@interrupts.defer
def connect(
    registry: GroupRegistry, backend: str, name: str, timeout: Timeout, held: Group | None = None
) -> Group:
    """Make a group of all the registry's ranks. The caller adds it to the registry.

    If the script may still hold a group that this one succeeds, that object becomes the new group.
    """
    directory = registry.open(timeout)
    members = Members(directory, name, range(len(directory.peers)), timeout)
    options = _choose_options(directory, backend)
    if members.size > 1 and (options.mpi or "mpi4py.MPI" in sys.modules):
        from oarlock.kernels.backends import mpi

        if options.mpi:
            mpi.load(directory)
        mpi.guard_exit(registry.current_directory)
    call = Call("oarlock.init", caller(), detail=_describe(options))
    subgroups.await_same_call(members, call, "backend")
    if members.size > 1 and (options.tcp or directory.spans_hosts):
        directory.open_tcp(timeout)
    group = held or Group.__new__(Group)
    Group.__init__(group, GroupState(members, options, call), registry, ParallelEnv().local_rank)
    return group


def _check_role(place: ParallelEnv) -> None:
    """Refuse a process that is not one of the job's ranks."""
    if place.server_index is not None:
        raise Error(
            "a parameter server has no part in the trainers' group; "
            "call oarlock.init() under `if fleet.is_worker():`"
        )
    pid = str(os.getpid())
    if place.world_size > 1 and os.environ.setdefault(CONNECTED, pid) != pid:
        raise Error(
            f"this process is a child of rank {place.rank}, which has joined the group already; "
            'call oarlock.init() under `if __name__ == "__main__":`'
        )


def _choose_options(directory: PeerDirectory, backend: str) -> TransportOptions:
    has_peers = len(directory.peers) > 1
    without_kernel = [rank for rank, peer in enumerate(directory.peers) if not peer.has_kernel]
    if backend == "shm" and without_kernel and has_peers:
        raise Error(
            f"oarlock was installed without its C kernel for {name_ranks(without_kernel)}; install "
            "a C compiler and Python's headers and reinstall oarlock, or pass backend='tcp'"
        )
    if backend == "shm" and directory.spans_hosts:
        raise Error("the shm backend cannot connect several hosts; pass backend='auto'")
    device = None
    if backend == "nccl" or (backend == "auto" and has_peers and cuda.is_wanted()):
        device = cuda.bind()
    return TransportOptions(
        tcp=backend == "tcp" or bool(without_kernel), gpu=device, mpi=backend == "mpi" and has_peers
    )


def _describe(options: TransportOptions) -> str:
    """Say what the ranks must agree on, as the argument that would ask for it."""
    if options.gpu is not None:
        return "backend='nccl'"
    if options.mpi:
        return "backend='mpi'"
    if options.tcp:
        return "backend='tcp'"
    return ""
