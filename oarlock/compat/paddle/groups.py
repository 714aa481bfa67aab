"""paddle.distributed's groups, and a rank's place among them."""

import datetime
import itertools
import os
from collections.abc import Sequence

import oarlock
from oarlock.errors import Error

__all__ = [
    "Group",
    "ParallelEnv",
    "destroy_process_group",
    "get_backend",
    "get_group",
    "get_rank",
    "get_world_size",
    "init_parallel_env",
    "is_available",
    "is_initialized",
    "new_group",
]

_BACKENDS = {"gloo": "cpu", "nccl": "nccl", "auto": "auto", "": "auto"}

_groups: dict[int, "Group"] = {}
_ids = itertools.count(1)


class ParallelEnv(oarlock.ParallelEnv):
    def __init__(self) -> None:
        super().__init__()
        self.local_rank = self.rank  # Paddle's own `local_rank` is the rank in the whole job.


class _ProcessGroup:
    """The part of Paddle's C++ process group that scripts reach through `group.process_group`."""

    def __init__(self, group: "Group") -> None:
        self.rank = lambda: group.rank
        self.size = lambda: group.nranks
        self.name = lambda: group.backend


class Group:
    """Paddle's group. A rank that is not a member has one too, whose rank and size are -1."""

    def __init__(self, id: int, ranks: Sequence[int], group: oarlock.Group | None) -> None:
        self.id = id
        self.name = f"group_{id}"
        self.ranks = list(ranks)
        self.oarlock = group  # This is None on a rank that is not a member.
        self.rank = -1
        self.nranks = -1
        self.backend = "GLOO"
        if group is not None:
            self.rank = group.rank
            self.nranks = len(ranks)
            if group.backend == "nccl":
                self.backend = "NCCL"
        self.world_size = self.nranks
        self.process_group = _ProcessGroup(self)

    def is_member(self) -> bool:
        return self.oarlock is not None

    def get_group_rank(self, rank: int) -> int:
        if rank not in self.ranks:
            return -1
        return self.ranks.index(rank)

    def get_global_rank(self, rank: int) -> int:
        return self.ranks[rank]


def _oarlock_backend(backend: str) -> str:
    """Return oarlock's name for one of Paddle's backends, or raise if it has none."""
    if backend in ("cncl", "xccl", "bkcl"):
        raise Error(
            f"oarlock can launch ranks for {backend}, but has no kernels for it; "
            "use backend='gloo' or --device cpu, or run the script on Paddle itself"
        )
    if backend not in _BACKENDS:
        raise ValueError(f"the backend must be gloo or nccl, not {backend!r}")
    return _BACKENDS[backend]


def init_parallel_env() -> Group:
    if 0 not in _groups:
        backend = _oarlock_backend(os.environ.get("PADDLE_DISTRI_BACKEND", "").lower())
        world = oarlock.init(backend)
        _groups[0] = Group(0, world.ranks, world)
    return _groups[0]


def get_group(id: int = 0) -> Group:
    if id not in _groups:
        raise RuntimeError("there is no such group; call paddle.distributed.init_parallel_env()")
    return _groups[id]


def new_group(
    ranks: Sequence[int] | None = None,
    backend: str | None = None,
    timeout: datetime.timedelta | None = None,  # It is ignored, as all groups share one timeout.
) -> Group:
    _oarlock_backend((backend or "").lower())
    world = get_group().oarlock
    assert world
    id = next(_ids)
    if ranks is None:
        ranks = world.ranks
    members = sorted(ranks)
    subgroup = None
    if world.rank in members:
        subgroup = world.subgroup(members)
    _groups[id] = Group(id, members, subgroup)
    return _groups[id]


def destroy_process_group(group: Group | None = None) -> None:
    if group is None:
        _groups.clear()
    else:
        _groups.pop(group.id, None)


def get_backend(group: Group | None = None) -> str:
    return (group or get_group()).backend


def get_rank(group: Group | None = None) -> int:
    if group is None:
        return ParallelEnv().rank
    return group.rank


def get_world_size(group: Group | None = None) -> int:
    if group is None:
        return ParallelEnv().world_size
    return group.nranks


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return 0 in _groups
