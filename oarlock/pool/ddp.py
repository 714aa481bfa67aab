"""Moves PyTorch's DDP wrappers to the new default group, so that a typo does not cost them.

A wrapper that depends on more than that group is left as recovery/ has retired it: it raises an
error that says how to make it again. This module is imported only once PyTorch has a group.
"""

import math
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from oarlock.recovery import torch_groups

_DRIFT = (
    "oarlock: the ranks' weights are drifting apart, probably as an error or an interrupt has left "
    "their optimizers at different steps; load one checkpoint on all ranks, or make the DDP "
    "wrapper, the optimizer and any scheduler again"
)


@dataclass
class _Resync:
    """A wrapper has been moved, and its ranks are not yet known to be in step."""

    hook: Any
    checksum: float | None = None  # This is that of rank 0's weights, once they have been copied.


_movable: "weakref.WeakSet[Any]" = weakref.WeakSet()  # These have lost their group.
_resyncs: "weakref.WeakKeyDictionary[Any, _Resync]" = weakref.WeakKeyDictionary()


def describe_losses() -> list[str]:
    """Name the things of this rank's that the user must make again after an error."""
    losses = []
    if len(dist.distributed_c10d._world.pg_map) > 1:
        losses.append("PyTorch's subgroups and what uses them")
    if not all(map(_is_movable, torch_groups.wrappers)):
        losses.append("DDP wrappers with hooks, a group of their own or changed parameters")
    return losses


def leave_group() -> None:
    """Call this before the groups are destroyed."""
    for wrapper, parameters in list(torch_groups.wrappers.items()):
        _end_resync(wrapper)
        if _is_movable(wrapper):
            _movable.add(wrapper)
        # Nothing would average the gradients of an earlier forward pass, so autograd must refuse.
        for parameter in parameters:
            torch.autograd.graph.increment_version(parameter)


def give_up() -> None:
    """Leave all wrappers retired."""
    _movable.clear()


def move() -> None:
    """Call this once the default group has been made again. It involves no other rank."""
    while _movable:
        wrapper = _movable.pop()
        try:
            wrapper.__setstate__({})  # This is how an unpickled wrapper joins the default group.
        except Exception:  # The user may have changed the module so that DDP refuses it.
            torch_groups.wrappers.pop(wrapper, None)
            continue
        del wrapper.forward  # This was the refusal.
        # The ranks may have stopped at different points, and these decide on collectives.
        wrapper.require_forward_param_sync = True
        wrapper._has_rebuilt_buckets = wrapper._static_graph_delay_allreduce_enqueued = False
        _resyncs[wrapper] = _Resync(wrapper.register_forward_pre_hook(_resync))


def _is_movable(wrapper: Any) -> bool:
    # PyTorch also uses a communication hook for mixed precision and for fused optimizers.
    extras = "_comm_hooks", "_delay_all_reduce_params", "_use_python_reducer", "device_mesh"
    has_extras = any(getattr(wrapper, name, None) for name in extras)
    if has_extras or wrapper.process_group is not dist.group.WORLD:
        return False
    # A parameter that is frozen for the moment would never be averaged again.
    trainable, _ = wrapper._build_params_for_reducer()
    return set(trainable) == torch_groups.wrappers[wrapper]


@torch._disable_dynamo  # type: ignore[untyped-decorator, unused-ignore]
def _resync(wrapper: Any, inputs: Any) -> None:
    """Copy rank 0's weights as a new wrapper does, since some ranks may have taken one more step.

    This waits for the next training step, in which all ranks are sure to use the same wrapper.
    """
    resync = _resyncs.get(wrapper)  # A copy of the wrapper has the hook too.
    if resync is None or not torch.is_grad_enabled():
        return
    if resync.checksum is None:
        for parameter in wrapper._module_parameters:
            dist.broadcast(parameter.detach(), 0)
        resync.checksum = _gather_checksums(wrapper)[0]
    elif wrapper._join_config.enable:  # A rank that has run out of inputs would not take part.
        _end_resync(wrapper)
    elif wrapper.require_backward_grad_sync:
        _check_for_drift(wrapper, resync.checksum)


def _check_for_drift(wrapper: Any, before: float) -> None:
    """Whatever else differs between the ranks, such as momentum, shows in their first update."""
    first, *others = _gather_checksums(wrapper)
    # Ranks with different numbers of threads may round their sums differently.
    are_equal = all(math.isclose(first, other, rel_tol=1e-12) for other in others)
    if are_equal and first == before:  # There has been no update yet.
        return
    _end_resync(wrapper)
    if not are_equal and math.isfinite(first) and dist.get_rank() == 0:
        print(_DRIFT, file=sys.stderr, flush=True)


def _gather_checksums(wrapper: Any) -> list[float]:
    parameters = torch_groups.wrappers[wrapper]
    own = math.fsum(each.detach().abs().sum(dtype=torch.float64).item() for each in parameters)
    checksums = torch.zeros(dist.get_world_size(), dtype=torch.float64, device=wrapper.device)
    checksums[dist.get_rank()] = own
    dist.all_reduce(checksums)
    return list(checksums.tolist())


def _end_resync(wrapper: Any) -> None:
    if resync := _resyncs.pop(wrapper, None):
        resync.hook.remove()
