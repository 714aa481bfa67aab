"""The job that `oarlock bench` launches."""

import os

from oarlock.env import values
from oarlock.env.kinds import BACKENDS
from oarlock.env.spec import make_spec

_OPERATIONS = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
_BACKENDS = tuple(name for name in BACKENDS if name != "mpi")  # whose ranks only mpirun can start


def words(op: str, backend: str, smallest: str, largest: str, shared: bool) -> list[str]:
    op = op.replace("-", "_")
    for flag, given, known in ("op", op, _OPERATIONS), ("backend", backend, _BACKENDS):
        if given not in known:
            raise ValueError(f"--{flag} {given!r}: expected one of {', '.join(known)}")
    low, high = _size("smallest", smallest), _size("largest", largest)
    if low > high:
        raise ValueError(f"--smallest {smallest} is more than --largest {largest}")
    return ["oarlock.kernels.programs.bench", op, backend, str(low), str(high), str(shared)]


def flags(given: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """One rank would have nothing to measure, so the default is two."""
    spec = make_spec(given, None, os.environ)
    alone = spec.host.nprocs == 1 and "nprocs" not in spec.sources and not spec.cluster
    return [*given, ("module", "true"), *[("nprocs", "2")] * alone]


def _size(flag: str, text: str) -> int:
    try:
        return values.size(text)
    except ValueError as error:
        raise ValueError(f"--{flag} {text!r}: {error}") from None
