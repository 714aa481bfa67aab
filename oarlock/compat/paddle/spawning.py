"""This module provides `paddle.distributed.spawn`.

Programs also import three private helpers from Paddle's module of that name, so they are provided
under the same names.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import oarlock
from oarlock import linux
from oarlock.compat.paddle.fluid import device_count
from oarlock.env.preview import preview
from oarlock.env.spec import make_spec
from oarlock.graph import devices, program
from oarlock.launcher.spawn.api import print_settings
from oarlock.launcher.spawn.options import as_flags

__all__ = ["_get_default_nprocs", "_get_subprocess_env_list", "_options_valid_check", "spawn"]

# These options choose devices, and the number of devices then gives the number of ranks.
_DEVICE_OPTIONS = {"gpus", "xpus", "devices", "selected_devices"}


def spawn(
    func: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    **options: Any,
) -> Any:
    """Call `oarlock.spawn`, with two of Paddle's conventions.

    By default there is one rank for each device of the current kind, or for each core on CPU. If
    the caller is in static mode, so are the ranks.
    """
    if nprocs == -1 and not options.keys() & _DEVICE_OPTIONS:
        nprocs = _get_default_nprocs()
    if not program.in_dynamic_mode():
        args = (func, *args)
        func = _in_static_mode
    return oarlock.spawn(func, args, nprocs, join, daemon, **options)


def _in_static_mode(func: Callable[..., Any], *args: Any) -> Any:
    program.enable_static()
    return func(*args)


def _get_default_nprocs() -> int:
    """Return the number of devices of the current kind. On CPU, that is the number of cores."""
    kind = devices.current().kind
    if kind == "cpu":
        return linux.allowed_cores()
    return device_count(kind)


def _flags(nprocs: int, options: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Translate the options of `spawn` into the launcher's flags and their values."""
    job_options = dict(options)
    job_options.pop("print_config", None)
    return list(as_flags(nprocs, job_options))


def _options_valid_check(options: Mapping[str, Any]) -> None:
    """Raise an error if `spawn` does not take one of these options."""
    _flags(-1, options)


def _get_subprocess_env_list(nprocs: int, options: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return the variables that each rank would get, without starting any."""
    spec = make_spec(_flags(nprocs, options), None, os.environ)
    if options.get("print_config"):
        print_settings(spec)
    _, ranks = preview(spec)
    return [rank.env for rank in ranks]
