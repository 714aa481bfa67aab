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
        self.local_rank = self.rank  # as in Paddle


class _ProcessGroup:
    def __init__(self, group: "Group") -> None:
        self.rank = lambda: group.rank
        self.size = lambda: group.nranks
        self.name = lambda: group.backend


class Group:
    def __init__(self, id: int, ranks: Sequence[int], group: oarlock.Group | None) -> None:
        self.id, self.name, self.ranks = id, f"group_{id}", list(ranks)
        self.oarlock = group  # None on a rank that is no member
        self.rank = group.rank if group else -1
        self.nranks = self.world_size = len(ranks) if group else -1
        self.backend = "NCCL" if group and group.backend == "nccl" else "GLOO"
        self.process_group = _ProcessGroup(self)

    def is_member(self) -> bool:
        return self.oarlock is not None

    def get_group_rank(self, rank: int) -> int:
        return self.ranks.index(rank) if rank in self.ranks else -1

    def get_global_rank(self, rank: int) -> int:
        return self.ranks[rank]


def _checked(backend: str) -> str:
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
        backend = _checked(os.environ.get("PADDLE_DISTRI_BACKEND", "").lower())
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
    timeout: datetime.timedelta | None = None,  # that of oarlock.init() holds for all groups
) -> Group:
    _checked((backend or "").lower())
    world, id = get_group().oarlock, next(_ids)
    assert world
    members = sorted(world.ranks if ranks is None else ranks)
    _groups[id] = Group(id, members, world.subgroup(members) if world.rank in members else None)
    return _groups[id]


def destroy_process_group(group: Group | None = None) -> None:
    for id in [group.id] if group else list(_groups):
        _groups.pop(id, None)


def get_backend(group: Group | None = None) -> str:
    return (group or get_group()).backend


def get_rank(group: Group | None = None) -> int:
    return group.rank if group else ParallelEnv().rank


def get_world_size(group: Group | None = None) -> int:
    return group.nranks if group else ParallelEnv().world_size


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return 0 in _groups
