"""From spawn()'s keyword arguments to the flags that `oarlock launch` takes."""

import datetime
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from oarlock.env.migration import MPIRUN
from oarlock.env.settings import FLAGS
from oarlock.text import suggestion

# Paddle's deprecated options, and what replaces each.
_RENAMED = {
    "selected_devices": "devices",
    "started_port": "start_port",
    "cluster_node_ips": "ips",
    "node_ip": "host",
}
_ABOUT_A_SCRIPT = ("module", "no-python", "run-path")
_KNOWN = [
    name.replace("-", "_")
    for name, option in FLAGS.items()
    if name not in _ABOUT_A_SCRIPT and option not in MPIRUN
]


def as_flags(nprocs: int, options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if nprocs != -1:
        yield "nprocs", str(nprocs)
    for name, value in options.items():
        if name in _RENAMED or name == "use_paddlecloud":
            advice = f"use {_RENAMED[name]}" if name in _RENAMED else "drop it"
            warnings.warn(f"{name} is deprecated; {advice}", DeprecationWarning, stacklevel=3)
        name = _RENAMED.get(name, name)
        if name == "use_paddlecloud":
            if value:
                raise ValueError("use_paddlecloud: drop it, and name the hosts with hosts=[...]")
        elif name not in _KNOWN:
            raise ValueError(f"spawn() has no option {name!r}{suggestion(name, _KNOWN)}")
        elif value is None or (name == "start_method" and value in ("fork", "forkserver")):
            pass  # captures travel to fresh interpreters, which is what a fork was wanted for
        elif name == "env":
            if not isinstance(value, Mapping):
                raise ValueError(f"env must map names to values, not be a {type(value).__name__}")
            if unset := [key for key, item in value.items() if item is None]:
                raise ValueError(f"env[{unset[0]!r}] is None; give it a value, or leave it out")
            yield from (("env", f"{key}={item}") for key, item in value.items())
        elif (text := _text(value)) or name == "show_ranks":
            yield name.replace("_", "-"), text or "none"


def with_keywords(refusal: str) -> str:
    """The launcher's refusals name flags, which spawn()'s caller never wrote."""
    flags = re.findall(r"(?<!\S)(-n|--[a-z-]+)\b", refusal)
    keywords = {flag: "nprocs" if flag == "-n" else flag[2:].replace("-", "_") for flag in flags}
    pairs = ", ".join(f"{flag} is {name}=" for flag, name in keywords.items() if name in _KNOWN)
    return f"{refusal} (in spawn(), {pairs})" if pairs else refusal


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | set | frozenset | range):
        return ",".join(map(_text, value))
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
