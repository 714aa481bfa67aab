"""Moves PyTorch's DDP wrappers to the new default group, so that a typo does not cost them.

A wrapper that depends on more than that group is left as recovery/ has retired it: it raises an
error that says how to make it again. This module is imported only once PyTorch has a group.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist

from oarlock.recovery import torch_groups

_movable: "weakref.WeakSet[Any]" = weakref.WeakSet()  # These have lost their group.
_sync_hooks: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()  # by wrapper


def describe_losses() -> list[str]:
    """Name the things of this rank's that the user must make again after an error."""
    losses = []
    if len(dist.distributed_c10d._world.pg_map) > 1:
        losses.append("PyTorch's subgroups and what uses them")
    if not all(map(_is_movable, torch_groups.wrappers)):
        losses.append("DDP wrappers with hooks or a group of their own")
    return losses


def note_movable() -> None:
    """Call this before the groups are destroyed."""
    _movable.update(filter(_is_movable, torch_groups.wrappers))


def move() -> None:
    """Call this once the default group has been made again. It involves no other rank."""
    for wrapper in list(_movable):
        _movable.discard(wrapper)
        try:
            wrapper.__setstate__({})  # This is how an unpickled wrapper joins the default group.
        except Exception:  # The user may have changed the module so that DDP refuses it.
            torch_groups.wrappers.discard(wrapper)
            continue
        del wrapper.forward  # This was the refusal.
        # The ranks may have stopped at different points, and these decide on collectives.
        wrapper.require_forward_param_sync = True
        wrapper._has_rebuilt_buckets = wrapper._static_graph_delay_allreduce_enqueued = False
        if wrapper not in _sync_hooks:
            _sync_hooks[wrapper] = wrapper.register_forward_pre_hook(_sync_parameters)


def _is_movable(wrapper: Any) -> bool:
    # PyTorch also uses a communication hook for mixed precision and for fused optimizers.
    extras = "_comm_hooks", "_delay_all_reduce_params", "_use_python_reducer", "device_mesh"
    has_extras = any(getattr(wrapper, name, None) for name in extras)
    return wrapper.process_group is dist.group.WORLD and not has_extras


@torch._disable_dynamo  # type: ignore[untyped-decorator, unused-ignore]
def _sync_parameters(wrapper: Any, inputs: Any) -> None:
    """Do as a new wrapper does, since some ranks may have taken one more step than others.

    This waits for the next training step, in which all ranks are sure to use the same wrapper.
    """
    if torch.is_grad_enabled() and wrapper in _sync_hooks and wrapper.process_group:
        for parameter in wrapper._module_parameters:
            dist.broadcast(parameter.detach(), 0)
        _sync_hooks.pop(wrapper).remove()
