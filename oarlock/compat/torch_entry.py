"""Registers the `oarlock` backend with PyTorch, and acts on `--replace-gloo`.

Every `import torch` runs `register`, so it must be quick and must never fail.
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
        _allow_gloos_functions(dist)
        if os.environ.get("OARLOCK_REPLACE_GLOO") == "1":
            _replace_gloo(dist.distributed_c10d)
        if frameworks := sys.modules.get("oarlock.recovery.frameworks"):
            frameworks.notice_torch()


def _create(options: object, _: object) -> object:
    from oarlock.compat.torch_world import create

    return create(options)


def _allow_gloos_functions(dist: Any) -> None:
    """Wrap the two functions that would refuse oarlock's groups only for not being Gloo's."""
    c10d = dist.distributed_c10d
    monitored_barrier = c10d.monitored_barrier
    set_timeout = c10d._set_pg_timeout

    def own_group(group: Any) -> Any:
        group = group or dist.group.WORLD
        if type(group).__module__.startswith("oarlock."):
            return group
        return None

    @functools.wraps(monitored_barrier)
    def barrier_on_any(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        if own := own_group(group):
            return own.monitored_barrier(timeout)
        return monitored_barrier(group, timeout, wait_all_ranks)

    @functools.wraps(set_timeout)
    def set_timeout_on_any(timeout: Any, group: Any = None) -> Any:
        if own := own_group(group):
            return own.set_timeout(timeout)
        return set_timeout(timeout, group)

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
