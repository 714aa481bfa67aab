"""Brings a rank's groups back into step after a call has failed. recovery/ has the means.

The caller has all ranks run `disband`, and then `form`. A pool that has never used a group pays for
neither, because nothing is imported until then.
"""

import sys
from typing import Any

from oarlock.recovery import frameworks

_USERS_OF_GROUPS = "oarlock.kernels.generations", "torch.distributed.distributed_c10d"

# PyTorch's default group has been destroyed, and this says how to make it again.
_destroyed: frameworks.DefaultGroup | None = None


def may_have_any() -> bool:
    return any(name in sys.modules for name in _USERS_OF_GROUPS)


def has_torch_group() -> bool:
    return frameworks.describe() is not None


def free(how: str) -> None:
    """Fail this rank's waits for others. Any thread may call this."""
    if may_have_any():
        frameworks.drop(how)


def disband(how: str) -> tuple[bool, Any]:
    """Return whether there is anything to form, and PyTorch's default group if there was one."""
    global _destroyed
    if not may_have_any():
        return False, None
    frameworks.drop(how)
    _destroyed = frameworks.destroy() or _destroyed
    return True, _destroyed


def form(default: frameworks.DefaultGroup | None) -> None:
    global _destroyed
    _destroyed = None
    frameworks.form(default)
