"""Builds the flags and the command of the job that `oarlock bench` launches."""

import os
from collections.abc import Sequence

from oarlock import paths
from oarlock.env import values
from oarlock.env.kinds import BACKENDS
from oarlock.env.spec import make_spec
from oarlock.errors import SettingError

_OPERATIONS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
# The mpi backend is left out, because it would measure the MPI library and not oarlock.
_BACKENDS = tuple(name for name in BACKENDS if name != "mpi")


def words(op: str, backend: str, smallest: str, largest: str, shared: bool) -> list[str]:
    """Check the benchmark's own options, and return its script followed by its arguments."""
    op = op.replace("-", "_")
    _check_choice("op", op, _OPERATIONS)
    _check_choice("backend", backend, _BACKENDS)
    low = _parse_size("smallest", smallest)
    high = _parse_size("largest", largest)
    if low > high:
        problem = f"--smallest {smallest} is more than --largest {largest}"
        raise SettingError(problem, option="smallest")
    return [paths.rank_program("bench"), op, backend, str(low), str(high), str(shared)]


def flags(given: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Complete the user's flags. One rank would have nothing to measure, so the default is two."""
    spec = make_spec(given, None, os.environ)
    completed = [(name, text) for name, text in given if name != "module"]
    if spec.host.nprocs == 1 and "nprocs" not in spec.sources and not spec.cluster:
        completed.append(("nprocs", "2"))
    return completed


def _check_choice(option: str, text: str, choices: Sequence[str]) -> None:
    if text not in choices:
        problem = f"--{option} {text!r}: expected one of {', '.join(choices)}"
        raise SettingError(problem, option=option)


def _parse_size(option: str, text: str) -> int:
    try:
        return values.size(text)
    except SettingError as error:
        raise SettingError(f"--{option} {text!r}: {error.problem}", error.fix, option) from None
