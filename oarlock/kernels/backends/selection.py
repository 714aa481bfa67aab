"""Chooses the backend for a group's members, and imports only the one that is chosen."""

from typing import TYPE_CHECKING, NamedTuple

from oarlock.kernels.backends.base import Alone, Backend
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.work_queue import WorkQueue

if TYPE_CHECKING:
    from oarlock.kernels.backends.nccl.backend import Nccl


class TransportOptions(NamedTuple):
    """How a group's data travels. The groups that are made from it inherit these options."""

    tcp: bool  # Use TCP even on one host.
    gpu: int | None  # The rank's device, if NCCL is to take arrays on the GPU.
    mpi: bool = False


def connect(members: Members, options: TransportOptions, call: Call) -> Backend:
    """Make the backend for arrays on the CPU. All members call this together."""
    host_count = len(members.by_host())
    if members.size == 1:
        return Alone(members)
    if options.mpi:
        from oarlock.kernels.backends.mpi import Mpi

        return Mpi(members, call)
    if options.tcp or host_count == members.size:
        if not members.directory.peers[members.directory.rank].has_kernel:
            from oarlock.kernels.backends.tcp.portable import PortableTcp

            return PortableTcp(members)
        from oarlock.kernels.backends.tcp.compiled import CompiledTcp

        return CompiledTcp(members)
    if host_count == 1:
        from oarlock.kernels.backends.shm.backend import SharedMemory

        return SharedMemory(members, call)
    from oarlock.kernels.backends.hierarchical import HierarchicalBackend

    return HierarchicalBackend(members, call)


def connect_gpus(host: Backend, queue: WorkQueue, device: int, call: Call) -> "Nccl":
    """Make the backend for arrays on the GPU, beside `host`. All members call this together."""
    from oarlock.kernels.backends.nccl import cuda

    cuda.load_nccl()  # If something is missing, this says what. The next import would not.
    from oarlock.kernels.backends.nccl.backend import Nccl

    return Nccl(host, queue, device, call)
