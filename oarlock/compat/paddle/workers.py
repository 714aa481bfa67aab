"""Paddle's `fleet.init_worker` and `stop_worker`, which warn where Paddle raises an error."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

from oarlock import fleet
from oarlock.fleet.api import current
from oarlock.graph.program import default_main_program


def init_worker(scopes: Sequence[Any] | None = None) -> None:
    _warn_unless_minimized("init_worker")
    fleet.init_worker(scopes)


def stop_worker() -> None:
    _warn_unless_minimized("stop_worker")
    fleet.stop_worker()


def _warn_unless_minimized(call: str) -> None:
    """The call is harmless, and scripts for oarlock make it. Paddle refuses it after a launch."""
    runtime = current()
    is_launched = "PADDLE_TRAINER_ENDPOINTS" in os.environ
    has_minimized = runtime.model or default_main_program()._fleet_opt
    if runtime.is_collective and is_launched and not has_minimized:
        warnings.warn(
            f"fleet.{call}() does nothing without parameter servers, and Paddle refuses it before "
            "the minimize of a program; you can drop the call",
            stacklevel=3,
        )
