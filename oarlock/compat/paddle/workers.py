"""Paddle's `fleet.init_worker` and `stop_worker`, which are stricter than oarlock's own."""

import os
from collections.abc import Sequence
from typing import Any

from oarlock import fleet
from oarlock.fleet.api import current
from oarlock.graph.program import default_main_program


def init_worker(scopes: Sequence[Any] | None = None) -> None:
    _check_minimized("init_worker")
    fleet.init_worker(scopes)


def stop_worker() -> None:
    _check_minimized("stop_worker")
    fleet.stop_worker()


def _check_minimized(call: str) -> None:
    """Raise as Paddle does. It lets a script pass that was started without a launcher."""
    runtime = current()
    is_launched = "PADDLE_TRAINER_ENDPOINTS" in os.environ
    has_minimized = runtime.model or default_main_program()._fleet_opt
    if runtime.is_collective and is_launched and not has_minimized:
        raise ValueError(
            f"in collective mode, fleet.{call}() comes after the minimize of a program; "
            "without parameter servers you can also drop the call"
        )
