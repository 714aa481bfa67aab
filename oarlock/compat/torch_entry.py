"""Registers the `oarlock` backend with PyTorch, and acts on `--replace-gloo`.

Every `import torch` runs `register`. So it must be quick, must never fail, and must change nothing
for a script that does not use the backend.
"""

import contextlib
import functools
import os
import sys
from typing import Any


def register() -> None:
    # If this fails, init_process_group will say that the backend is unknown. With --replace-gloo,
    # launcher/bootstrap/_oarlock_gloo.py will say that Gloo has not been replaced.
    with contextlib.suppress(Exception):
        dist = sys.modules["torch"].distributed
        dist.Backend.register_backend("oarlock", _create, extended_api=True, devices=["cpu"])
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
        if os.environ.get("OARLOCK_REPLACE_GLOO") == "1":
            _replace_gloo(dist.distributed_c10d)
        if frameworks := sys.modules.get("oarlock.recovery.frameworks"):
            frameworks.notice_torch()
        _allow_gloos_functions(dist)


class _Plugins(dict[str, Any]):
    """PyTorch's table of added backends, in which oarlock's is found by name but is not listed.

    If the table lists anything, PyTorch gives no default backend to a group like "cpu:gloo".
    """

    def keys(self) -> Any:
        return [name for name in self if not name.startswith("OARLOCK")]


def _create(options: object, _: object) -> object:
    from oarlock.compat.torch_world import create

    return create(options)


def _allow_gloos_functions(dist: Any) -> None:
    """Wrap the two functions that would refuse oarlock's groups only for not being Gloo's.

    For any other group they pass on all arguments, even those that a later PyTorch may add.
    """
    c10d = dist.distributed_c10d
    monitored_barrier = c10d.monitored_barrier
    set_timeout = c10d._set_pg_timeout

    def own_group(group: Any) -> Any:
        group = group or dist.group.WORLD
        if type(group).__module__.startswith("oarlock."):
            return group
        return None

    @functools.wraps(monitored_barrier)
    def barrier_on_any(group: Any = None, timeout: Any = None, *more: Any, **named: Any) -> Any:
        if own := own_group(group):
            return own.monitored_barrier(timeout)
        return monitored_barrier(group, timeout, *more, **named)

    @functools.wraps(set_timeout)
    def set_timeout_on_any(timeout: Any, group: Any = None, *more: Any, **named: Any) -> Any:
        if own := own_group(group):
            own._set_default_timeout(timeout)
            if not own._others._device_types:  # Otherwise PyTorch has NCCL's timeout to set.
                return None
        return set_timeout(timeout, group, *more, **named)

    dist.monitored_barrier = c10d.monitored_barrier = barrier_on_any
    c10d._set_pg_timeout = set_timeout_on_any


def _replace_gloo(c10d: Any) -> None:
    """Wrap the one function through which PyTorch makes every group, however it was asked for."""
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_group_without_gloo(*arguments: Any, **named: Any) -> Any:
        from oarlock.compat import torch_gloo

        return torch_gloo.make_group(make_group, *arguments, **named)

    c10d._new_process_group_helper = make_group_without_gloo
