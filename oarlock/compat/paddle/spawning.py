"""paddle.distributed.spawn, and the helpers that its module has."""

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


def spawn(
    func: Callable[..., Any],
    args: Iterable[Any] = (),
    nprocs: int = -1,
    join: bool = True,
    daemon: bool = False,
    **options: Any,
) -> Any:
    """As `oarlock.spawn`, but with Paddle's default count, and in the caller's static mode."""
    if nprocs == -1 and not options.keys() & {"gpus", "xpus", "devices", "selected_devices"}:
        nprocs = _get_default_nprocs()
    if not program.in_dynamic_mode():
        func, args = _in_static_mode, (func, *args)
    return oarlock.spawn(func, args, nprocs, join, daemon, **options)


def _in_static_mode(func: Callable[..., Any], *args: Any) -> Any:
    program.enable_static()
    return func(*args)


def _get_default_nprocs() -> int:
    kind = devices.current().kind
    return linux.allowed_cores() if kind == "cpu" else device_count(kind)


def _flags(nprocs: int, options: Mapping[str, Any]) -> list[tuple[str, str]]:
    return list(as_flags(nprocs, {k: v for k, v in options.items() if k != "print_config"}))


def _options_valid_check(options: Mapping[str, Any]) -> None:
    _flags(-1, options)


def _get_subprocess_env_list(nprocs: int, options: Mapping[str, Any]) -> list[dict[str, str]]:
    spec = make_spec(_flags(nprocs, options), None, os.environ)
    if options.get("print_config"):
        print_settings(spec)
    return [rank.env for rank in preview(spec)[1]]
