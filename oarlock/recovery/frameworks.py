"""Frees, destroys and forms anew all the groups of a rank: oarlock's own, and a framework's.

    track()                    # before the user's code
    drop("was interrupted")    # on any thread; the main thread's wait raises
    default = destroy()        # on the main thread, once it has left the user's code
    form(default)              # on all ranks together

Nothing here imports PyTorch unless the user's code has, or `form` is given a default group.
"""

import hashlib
import os
import sys
from datetime import timedelta
from typing import Any, NamedTuple

from oarlock.recovery import waits


class DefaultGroup(NamedTuple):
    """What a rank needs to make PyTorch's default group. It is the same for all ranks."""

    backend: str
    timeout: timedelta | None
    binds_device: bool  # `init_process_group` was given a `device_id`.


_is_tracking = False
_torch: Any = None  # This is the module `torch_groups`, once PyTorch has been imported.
_paddle: Any = None  # This is the module `paddle_groups`, after `track_paddle`.
_key_prefix = ""  # PyTorch's groups put this before their keys in a store.


def track() -> None:
    """Learn from now on what `drop` needs to know. It is cheap to call this again."""
    global _is_tracking
    _is_tracking = True
    notice_torch()


def notice_torch() -> None:
    """Begin to track PyTorch, if that is wanted. PyTorch calls this when it has been imported."""
    global _torch
    if _is_tracking and _torch is None and "torch.distributed.distributed_c10d" in sys.modules:
        from oarlock.recovery import torch_groups

        torch_groups.install(lambda: _key_prefix)
        _torch = torch_groups


def drop(how: str) -> None:
    """Fail every wait in a group, and every new call until `form`. See `drop_groups` for `how`.

    This waits for no other rank. Any thread may call it, and more than once.
    """
    from oarlock.kernels import generations

    waits.dropped.set()
    generations.drop_groups(how)
    for framework in filter(None, [_torch, _paddle]):
        framework.drop()


def describe() -> DefaultGroup | None:
    """Describe PyTorch's default group, if there is one and its ranks are those of the job."""
    notice_torch()
    found = _torch and _torch.describe()
    if not found:
        return None
    return DefaultGroup(*found)


def destroy() -> DefaultGroup | None:
    """After `drop`, destroy PyTorch's groups. Return what `describe` gave before that.

    From now on, their subgroups and DDP wrappers raise an error that says what to make again.
    """
    default = describe()
    for framework in filter(None, [_torch, _paddle]):
        framework.destroy()
    return default


def form(default: DefaultGroup | None = None) -> None:
    """Form oarlock's groups anew, and PyTorch's default group if one is given. All ranks call it.

    After this, `init_process_group` works again, and sees none of the keys of earlier groups.
    """
    from oarlock.kernels import generations

    allow()  # A drop that comes while the ranks meet must still count, so this is done first.
    generations.form_groups()
    renew_keys()
    if default is not None:
        make_default(default)


# `recover` takes the steps of `form` in an order of its own.


def allow() -> None:
    """Let the frameworks make groups again, as they would in a new process."""
    global _key_prefix
    _key_prefix = ""
    waits.dropped.clear()
    if _torch is not None:
        _torch.allow()


def renew_keys() -> None:
    """Once oarlock's ranks have met, hide all earlier keys from PyTorch's next groups."""
    global _key_prefix
    from oarlock.kernels import generations

    name = generations.job_registry().directory.unique_name
    _key_prefix = hashlib.sha256(os.fsencode(name) or os.urandom(8)).hexdigest()[:12]


def make_default(default: DefaultGroup) -> None:
    import torch.distributed  # noqa: F401

    track()
    _torch.make_default(*default)


def track_paddle() -> None:
    """Track Paddle too, if the script has imported it and has yet to make a group."""
    global _paddle
    if _paddle is None and "paddle.base.libpaddle" in sys.modules and not _has_paddle_groups():
        from oarlock.recovery import paddle_groups

        paddle_groups.install(lambda: _key_prefix)
        _paddle = paddle_groups


def release_destroyed() -> None:
    """Free the sockets and threads of the groups that the script has destroyed."""
    if _torch is not None:
        _torch.hold_groups()


def has_been_used() -> bool:
    """Say whether the script has done more with a framework's groups than `make_default` does."""
    return _has_paddle_groups() or (_torch is not None and _torch.has_been_used())


def report_calls() -> None:
    """Have the calls that Python makes on a framework's groups reach `observation.observer` too."""
    if _torch is not None:
        _torch.check_calls()
    if _paddle is not None:
        _paddle.report_calls()


def obstacle() -> str:
    """Say why this process cannot form its groups again, if it cannot."""
    if _paddle is not None:
        return str(_paddle.obstacle)
    if _has_paddle_groups():
        return "Paddle was imported after oarlock.recover had begun"
    return ""


def _has_paddle_groups() -> bool:
    paddle = sys.modules.get("paddle.distributed.communication.group")
    return paddle is not None and bool(paddle.is_initialized())
