"""Chooses a team's backend, and finds the members of a new group."""

import hashlib
import numbers
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock.errors import CollectiveMismatch
from oarlock.kernels.arguments import check_rank
from oarlock.kernels.backends.base import Alone, Backend
from oarlock.kernels.calls import Call, compare
from oarlock.kernels.peers.directory import PeerDirectory
from oarlock.kernels.peers.members import Members
from oarlock.kernels.work_queue import WorkQueue

if TYPE_CHECKING:
    from oarlock.kernels.backends.nccl.backend import Nccl


class TransportOptions(NamedTuple):
    """What a group, and each that is made from it, travels by."""

    tcp: bool  # even on one host
    gpu: int | None  # the rank's device, for NCCL
    mpi: bool = False


def connect(team: Members, means: TransportOptions, call: Call) -> Backend:
    """The team's backend for the CPU. All members call it together."""
    hosts = len(team.by_host())
    if team.size == 1:
        return Alone(team)
    if means.mpi:
        from oarlock.kernels.backends.mpi import Mpi

        return Mpi(team)
    if means.tcp or hosts == team.size:
        from oarlock.kernels.backends.tcp import Tcp

        return Tcp(team)
    if hosts == 1:
        from oarlock.kernels.backends.shm.backend import SharedMemory

        return SharedMemory(team, call)
    from oarlock.kernels.backends.hierarchical import HierarchicalBackend

    return HierarchicalBackend(team, call)


def on_gpu(host: Backend, lane: WorkQueue, device: int, call: Call) -> "Nccl":
    from oarlock.kernels.backends.nccl import cuda

    cuda.load_nccl()  # for its errors
    from oarlock.kernels.backends.nccl.backend import Nccl

    return Nccl(host, lane, device, call)


def name_for(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def check_members(ranks: Iterable[Any], team: Members) -> list[int]:
    """As ranks of the job."""
    chosen = [check_rank("each member", rank, team.size) for rank in ranks]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"ranks must name each member once, not {chosen}")
    if team.rank not in chosen:
        raise ValueError(f"only its members call subgroup, and {team.rank} is not among {chosen}")
    return [team.members[rank] for rank in chosen]


def meet(mesh: PeerDirectory, name: str, members: Sequence[int], call: Call) -> None:
    """Waits for the members, who must make the same call."""
    if len(members) == 1:
        return
    met = mesh.store.exchange(
        f"{call} at {call.place}",
        (call.signature, call.place, str(call)[:200]),
        name=name,
        members=members,
    )
    if len({signature for signature, _, _ in met.values()}) > 1:
        listing, minority = compare(
            [(rank, text, at) for rank, (_, at, text) in sorted(met.items())]
        )
        Members(mesh, name, members).vigil(call).report_mismatch(minority)
        raise CollectiveMismatch(f"the ranks made different calls:{listing}")


def check_choice(color: Any, key: Any) -> None:
    if not (color is None or isinstance(color, str) or hasattr(color, "__index__")):
        raise TypeError(f"color must be an integer, a string or None, not {color!r}")
    if not isinstance(key, numbers.Real):
        raise TypeError(f"key must be a number, not {key!r}")


def members_of(color: Any, choices: Sequence[tuple[Any, Any]], team: Members) -> list[int]:
    """From each rank's color and key, the ranks of the job that have this color, in order."""
    ranks = [rank for rank, (theirs, _) in enumerate(choices) if theirs == color]
    return [team.members[rank] for rank in sorted(ranks, key=lambda rank: choices[rank][1])]
