"""Brings a rank's groups back into step after a call has failed. recovery/ has the means.

The caller has all ranks run `disband`, and then `form`. A pool that has never used a group pays for
neither, because nothing is imported until then.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import oarlock
from oarlock.recovery import frameworks, waits

_USERS_OF_GROUPS = "oarlock.kernels.generations", "torch.distributed.distributed_c10d"
_HOW = "left a call that had failed"

# PyTorch's default group has been destroyed, and this says how to make it again.
_destroyed: frameworks.DefaultGroup | None = None
_remade: "weakref.WeakSet[Any]" = weakref.WeakSet()  # These are the default groups of `form`.


class Held(NamedTuple):
    """The groups of all ranks that a rank has, and that a replacement must therefore make."""

    default: frameworks.DefaultGroup | None  # This is PyTorch's.
    backends: list[str]  # `oarlock.init` has made a group for each of these.


def may_have_any() -> bool:
    return any(name in sys.modules for name in _USERS_OF_GROUPS)


def make_again() -> list[str]:
    """Name the things that `form` will not bring back."""
    if frameworks.describe() is None:
        return []
    from oarlock.pool import ddp

    return ddp.describe_losses()


def free() -> None:
    """Fail this rank's waits for others. Any thread may call this."""
    waits.dropped.set()  # The call may be about to import PyTorch, and to wait for its group.
    if may_have_any():
        frameworks.drop(_HOW)


def disband() -> Held | None:
    """Return None if this rank needs no `form`."""
    global _destroyed
    if not may_have_any():
        waits.dropped.clear()
        return None
    frameworks.drop(_HOW)
    if frameworks.describe():
        from oarlock.pool import ddp

        ddp.leave_group()
    _destroyed = frameworks.destroy() or _destroyed
    backends = []
    if world := sys.modules.get("oarlock.kernels.world"):
        backends = world.backends_in_use()
    return Held(_destroyed, backends)


def in_common(by_rank: Sequence[Held | None]) -> Held:
    """A group that some rank has not made, or has destroyed, is left for the user to make."""
    held = [each for each in by_rank if each]
    if not held or len(held) < len(by_rank):
        return Held(None, [])
    default = None
    if all(each.default for each in held):
        default = held[0].default
    backends = [name for name in held[0].backends if all(name in each.backends for each in held)]
    return Held(default, backends)


def form(held: Held, has_new_ranks: bool) -> None:
    global _destroyed
    _destroyed = None
    frameworks.form(held.default)
    if held.default:
        from oarlock.pool import ddp

        if has_new_ranks:  # A new rank's wrapper can only be made together with the others'.
            ddp.give_up()
        else:
            ddp.move()
        _tolerate_repeated_init()
        _remade.add(sys.modules["torch.distributed"].group.WORLD)
    for backend in held.backends:
        oarlock.init(backend)


@functools.cache  # The function must be wrapped only once.
def _tolerate_repeated_init() -> None:
    """Let users run their setup again, although we have made PyTorch's default group for them."""
    dist = sys.modules["torch.distributed"]

    def init_unless_remade(
        init: Callable[..., None], backend: str | None = None, *arguments: Any, **named: Any
    ) -> None:
        is_remade = dist.group.WORLD in _remade
        if not is_remade or (backend and backend.lower() != dist.get_backend()):
            init(backend, *arguments, **named)

    waits.wrap(dist, "init_process_group", init_unless_remade)
