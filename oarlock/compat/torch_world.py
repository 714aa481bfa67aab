"""Makes the oarlock group behind each of torch.distributed's groups."""

import functools
import os
import socket
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from oarlock.compat.torch_errors import raise_for_torch
from oarlock.compat.torch_group import ProcessGroup
from oarlock.env.parallel import ParallelEnv
from oarlock.errors import Error
from oarlock.kernels import calls, generations, world
from oarlock.kernels.generations import GroupRegistry
from oarlock.kernels.group import Group
from oarlock.kernels.peers.monitor import Timeout
from oarlock.rendezvous.standalone.join import join_on_one_host
from oarlock.rendezvous.store.client import RendezvousClient
from oarlock.rendezvous.store.messages import ADDRESS_VARIABLE
from oarlock.rendezvous.store.wait import check_timeout

calls.look_past(os.path.dirname(dist.__path__[0]))


class _Introduction(NamedTuple):
    """What each rank of a new default group tells the others, through PyTorch's store."""

    is_job_rank: bool  # A launcher gave it the same rank and world size as PyTorch has.
    random_name: str  # Rank 0's becomes the group's name.
    host: str


def create(options: Any, kind: type[ProcessGroup] = ProcessGroup) -> ProcessGroup:
    """Make a process group from PyTorch's options. Only the group's members call this."""
    # PyTorch's `_new_process_group_helper` has called the function that has called this one. It has
    # put the backends of other devices into a group of its own, which it is about to discard.
    others = sys._getframe(2).f_locals["pg"]
    try:
        group = kind(_connect(options), options.global_ranks_in_group, others)
        group._set_default_timeout(options.timeout)
    except Exception as error:
        raise_for_torch(error, kind.advice)
    _keep_native_hooks_off()
    if others._device_types:
        _keep_gpu_messages_batched()
    return group


class _HookForOtherGroups:
    """Stands in for a class of PyTorch's hooks, and attaches none to oarlock's groups."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook

    def attach(self, group: Any, *arguments: Any) -> Any:
        if isinstance(group, ProcessGroup):
            return None
        return self._hook.attach(group, *arguments)


@functools.cache
def _keep_native_hooks_off() -> None:
    """PyTorch 2.16 attaches these hooks to each new group, and they need a backend in C++."""
    c10d = dist.distributed_c10d
    for name in "HealthCheckHook", "FlightRecorderHook":
        if hook := getattr(c10d, name, None):
            setattr(c10d, name, _HookForOtherGroups(hook))


@functools.cache
def _keep_gpu_messages_batched() -> None:
    """Give a P2POp on a GPU the group of PyTorch's own that has NCCL.

    `batch_isend_irecv` batches messages only on such a group. If NCCL got them one at a time, two
    ranks that both begin with a send would wait for each other.
    """
    initialize = dist.P2POp.__init__

    @functools.wraps(initialize)
    def initialize_for_nccl(op: Any, *arguments: Any, **named: Any) -> None:
        initialize(op, *arguments, **named)
        if isinstance(op.group, ProcessGroup):
            others = op.group._others
            if torch.device(op.tensor.device.type) in others._device_types:
                op.group = others

    dist.P2POp.__init__ = initialize_for_nccl


def _connect(options: Any) -> Group:
    default = dist.group.WORLD
    if isinstance(default, ProcessGroup):
        return default.group.subgroup(options.global_ranks_in_group or range(default.size()))
    timeout = Timeout(check_timeout(options.timeout))
    everyones = _introduce(options.store, options.group_rank, options.group_size)
    registry = _find_registry(everyones, options.group_rank, timeout)
    group = world.connect(registry, "cpu", everyones[0].random_name, timeout)
    registry.add(group)
    return group


def _introduce(store: Any, rank: int, size: int) -> list[_Introduction]:
    place = ParallelEnv()
    was_launched = ADDRESS_VARIABLE in os.environ or place.local_size < place.world_size
    is_job_rank = was_launched and (place.rank, place.world_size) == (rank, size)
    # PyTorch's store keeps its keys when a group is destroyed and made again.
    turn = (store.add("oarlock/arrivals", 1) - 1) // size
    mine = f"{is_job_rank:d} {os.urandom(16).hex()} {socket.gethostname()}"
    store.set(f"oarlock/{turn}/{rank}", mine)
    everyones = []
    for each in range(size):
        flag, name, host = store.get(f"oarlock/{turn}/{each}").decode().split(" ", 2)
        everyones.append(_Introduction(flag == "1", name, host))
    return everyones


def _find_registry(everyones: list[_Introduction], rank: int, timeout: Timeout) -> GroupRegistry:
    """Use the job's own store if possible, because its agent can name the ranks that are absent."""
    if len(everyones) == 1:
        return generations.private_registry(None, 0)
    if all(each.is_job_rank for each in everyones):
        return generations.job_registry(anew_in_child=True)
    if len({each.host for each in everyones}) > 1:
        raise Error(
            "the oarlock backend connects several hosts only if a launcher has numbered the ranks"
        )
    connection = join_on_one_host(everyones[0].random_name, rank, len(everyones))
    return generations.private_registry(RendezvousClient(connection, timeout.seconds), rank)
