"""Connect a rank to the rest of its job."""

import os
import sys
import threading

from oarlock.env.inherited import CONNECTED
from oarlock.env.kinds import BACKENDS
from oarlock.env.parallel import ParallelEnv
from oarlock.env.rank_id import name_ranks
from oarlock.errors import Error
from oarlock.kernels.backends import selection
from oarlock.kernels.backends.nccl import cuda
from oarlock.kernels.calls import Call, caller
from oarlock.kernels.group import Group
from oarlock.kernels.peers.directory import PeerDirectory
from oarlock.kernels.peers.members import Members
from oarlock.rendezvous import api
from oarlock.rendezvous.store.client import RendezvousClient
from oarlock.rendezvous.store.wait import DEFAULT_TIMEOUT, check_timeout

_lock = threading.Lock()
_mesh: PeerDirectory | None = None
_worlds: dict[str, Group] = {}


def init(backend: str = "auto", timeout: float | None = None) -> Group:
    """The group of all the job's ranks; outside a job, a group of one. Every rank must call it.

    `timeout` is how many seconds this and any collective wait for a rank: by default, 30 minutes.
    A second call returns the same group, with the new timeout if it names one; or another group,
    if it names another backend.
    """
    global _mesh
    if backend not in BACKENDS:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}"
        )
    seconds = DEFAULT_TIMEOUT if timeout is None else check_timeout(timeout)
    with _lock:
        if not _mesh:
            _mesh = _join(ParallelEnv(), seconds)
        elif timeout is not None and len(_mesh.cards) > 1:
            _mesh.store.timeout = seconds
        if backend not in _worlds:
            name = f"world {len(set(_worlds.values()))}"
            world = _worlds[backend] = connect(_mesh, backend, ParallelEnv().local_rank, name)
            _worlds.setdefault("auto", world)
            _worlds.setdefault(world.backend, world)
        return _worlds[backend]


def connect(mesh: PeerDirectory, backend: str, local_rank: int, name: str) -> Group:
    """A group of all the mesh's ranks, with a name of its own."""
    ranks = range(len(mesh.cards))
    lacking = [rank for rank in ranks if not mesh.cards[rank].has_kernel]
    if backend == "shm" and lacking and len(ranks) > 1:
        raise Error(
            f"oarlock was installed without its C kernel for {name_ranks(lacking)}; install a C "
            "compiler and Python's headers and reinstall oarlock, or pass backend='tcp'"
        )
    if backend == "shm" and mesh.spans_hosts:
        raise Error("the shm backend cannot connect several hosts; pass backend='auto'")
    on_gpu = backend == "nccl" or (backend == "auto" and len(ranks) > 1 and cuda.is_wanted())
    tcp, by_mpi = bool(lacking) or backend == "tcp", backend == "mpi" and len(ranks) > 1
    means = selection.TransportOptions(tcp, cuda.bind() if on_gpu else None, by_mpi)
    if len(ranks) > 1 and (by_mpi or "mpi4py.MPI" in sys.modules):
        from oarlock.kernels.backends import mpi

        if by_mpi:
            mpi.load(mesh)
        mpi.guard_exit(mesh)
    chosen = "nccl" if on_gpu else "mpi" if by_mpi else "tcp" if tcp else ""
    call = Call("oarlock.init", caller(), detail=f"backend={chosen!r}" if chosen else "")
    selection.meet(mesh, "backend", ranks, call)
    if len(ranks) > 1 and (means.tcp or mesh.spans_hosts):
        mesh.open_tcp()
    team = Members(mesh, name, ranks)
    return Group(selection.connect(team, means, call), means, local_rank, call)


def _join(place: ParallelEnv, timeout: float) -> PeerDirectory:
    if place.server_index is not None:
        raise Error(
            "a parameter server has no part in the trainers' group; "
            "call oarlock.init() under `if fleet.is_worker():`"
        )
    if place.world_size == 1:
        return PeerDirectory(None, 0)
    if os.environ.setdefault(CONNECTED, str(os.getpid())) != str(os.getpid()):
        raise Error(
            f"this process is a child of rank {place.rank}, which has joined the group already; "
            'call oarlock.init() under `if __name__ == "__main__":`'
        )
    return mesh_of(place, api.connect(timeout))


def mesh_of(place: ParallelEnv, store: RendezvousClient) -> PeerDirectory:
    address = place.current_endpoint.rpartition(":")[0].strip("[]")
    return PeerDirectory(store, place.rank, place.node_rank, address)
