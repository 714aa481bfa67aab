"""Translates between spawn()'s keyword arguments and the flags of `oarlock launch`."""

import datetime
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from oarlock.env.migration import MPIRUN
from oarlock.env.settings import FLAGS
from oarlock.errors import SettingError, UsageError
from oarlock.text import did_you_mean

# These are Paddle's deprecated keywords, each with the keyword that replaces it.
_RENAMED = {
    "selected_devices": "devices",
    "started_port": "start_port",
    "cluster_node_ips": "ips",
    "node_ip": "host",
}
ABOUT_A_SCRIPT = "module", "no-python", "run-path"  # These flags mean nothing for a function.
_KEYWORD_FOR_FLAG = {"-n": "nprocs"} | {
    option.flag: name.replace("-", "_")
    for name, option in FLAGS.items()
    if name not in ABOUT_A_SCRIPT and option not in MPIRUN
}
_KEYWORDS = frozenset(_KEYWORD_FOR_FLAG.values())


def as_flags(
    nprocs: int, options: Mapping[str, Any], callee: str = "spawn()"
) -> Iterator[tuple[str, str]]:
    """Yield a flag's name and its text for each of the arguments that `callee` was given."""
    if nprocs != -1:
        yield "nprocs", str(nprocs)
    for keyword, value in options.items():
        if keyword == "use_paddlecloud":
            _warn_deprecated(keyword, "drop it")
            if value:
                raise SettingError("use_paddlecloud: drop it, and name the hosts with hosts=[...]")
            continue
        if keyword in _RENAMED:
            _warn_deprecated(keyword, f"use {_RENAMED[keyword]}")
            keyword = _RENAMED[keyword]
        if keyword not in _KEYWORDS:
            problem = f"{callee} has no option {keyword!r}"
            raise SettingError(problem, did_you_mean(keyword, _KEYWORDS))
        yield from _flags_for(keyword, value)


def with_keywords(error: UsageError, callee: str = "spawn()") -> UsageError:
    """Return an error of the same class that also says which keyword stands for each flag.

    The launcher's errors name flags, which the caller of spawn() never wrote. The added hint
    reads like '(in spawn(), -n is nprocs=)'.
    """
    pairs = [
        f"{flag} is {_KEYWORD_FOR_FLAG[flag]}="
        for flag in dict.fromkeys(error.flags)
        if flag in _KEYWORD_FOR_FLAG
    ]
    if not pairs:
        return error
    hint = f" (in {callee}, {', '.join(pairs)})"
    if error.fix:
        return type(error)(error.problem, error.fix + hint, error.option, error.flags)
    return type(error)(error.problem + hint, "", error.option, error.flags)


def _warn_deprecated(keyword: str, advice: str) -> None:
    # The warning points past this function, `as_flags` and spawn(), at the user's own line.
    warnings.warn(f"{keyword} is deprecated; {advice}", DeprecationWarning, stacklevel=4)


def _flags_for(keyword: str, value: Any) -> list[tuple[str, str]]:
    if value is None:
        return []
    if keyword == "start_method" and value in ("fork", "forkserver"):
        # People ask for a fork so that closures work, and here they work in new interpreters too.
        return []
    if keyword == "env":
        return _env_flags(value)
    text = _as_text(value)
    if text:
        return [(keyword.replace("_", "-"), text)]
    if keyword == "show_ranks":
        return [("show-ranks", "none")]
    return []


def _env_flags(variables: Any) -> list[tuple[str, str]]:
    if not isinstance(variables, Mapping):
        problem = f"env must map names to values, not be a {type(variables).__name__}"
        raise SettingError(problem, option="env")
    for name, value in variables.items():
        if value is None:
            raise SettingError(f"env[{name!r}] is None", "give it a value, or leave it out", "env")
    return [("env", f"{name}={value}") for name, value in variables.items()]


def _as_text(value: Any) -> str:
    """Write a Python value as it would be typed after a flag."""
    if isinstance(value, list | tuple | set | frozenset | range):
        return ",".join(map(_as_text, value))
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return str(value)
