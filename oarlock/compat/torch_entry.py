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
        if os.environ.get("OARLOCK_REPLACE_GLOO") == "1":
            _replace_gloo(dist.distributed_c10d)
        if frameworks := sys.modules.get("oarlock.recovery.frameworks"):
            frameworks.notice_torch()


def _create(options: object, _: object) -> object:
    from oarlock.compat.torch_world import create

    return create(options)


def _replace_gloo(c10d: Any) -> None:
    """Wrap the one function through which PyTorch makes every group, however it was asked for."""
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_group_without_gloo(*arguments: Any, **named: Any) -> Any:
        from oarlock.compat import torch_gloo

        return torch_gloo.make_group(make_group, *arguments, **named)

    c10d._new_process_group_helper = make_group_without_gloo
