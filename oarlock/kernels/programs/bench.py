"""The rank program behind `oarlock bench`."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oarlock.errors import Error
from oarlock.kernels.arrays.host import Array
from oarlock.kernels.backends.nccl import cuda
from oarlock.kernels.group import Group
from oarlock.kernels.world import init
from oarlock.text import counted, size_in_bytes

_BATCH_BYTES = 256 << 10  # small calls are timed in batches, each on an array of its own
_BATCH_CALLS = 256
_SECONDS = 0.2  # for each size
_ROUNDS = 5  # at least


def _bus_bytes(kind: str, given: int, ranks: int) -> float:
    """What the busiest link must carry, so that figures compare across operations and ranks."""
    others = (ranks - 1) / ranks
    factors = {"all_reduce": 2 * others, "broadcast": 1, "all_gather": ranks - 1}
    return given * factors.get(kind, others)


def _input(rank: int, length: int) -> Array:
    """Whole numbers, so that any order of adding them is exact."""
    return np.resize(np.arange(rank, rank + 1021, dtype=np.float32), length)


def _expected(kind: str, rank: int, ranks: int, length: int) -> Array:
    mine = slice(rank * length // ranks, (rank + 1) * length // ranks)
    if kind == "broadcast":
        return _input(0, length)
    if kind == "all_gather":
        return np.stack([_input(each, length) for each in range(ranks)])
    if kind == "all_to_all":
        return np.concatenate([_input(each, length)[mine].copy() for each in range(ranks)])
    total: Array = _input(0, length) * ranks + sum(range(ranks))
    return total if kind == "all_reduce" else total[mine]


def library(group: Group) -> Any:
    return cuda.load_cupy() if group.backend == "nccl" else np


def measure(group: Group, kind: str, length: int, allocate: Callable[..., Array]) -> float:
    """Seconds for one call on the slowest rank: the median over several batches."""
    given, expected = _input(group.rank, length), _expected(kind, group.rank, group.size, length)
    xp = library(group)
    given, expected = xp.asarray(given), xp.asarray(expected)
    drain = xp.cuda.get_current_stream().synchronize if xp is not np else lambda: None
    calls = max(1, min(_BATCH_CALLS, _BATCH_BYTES // given.nbytes))
    inputs = allocate((calls, length), np.float32)
    in_place = kind in ("all_reduce", "broadcast")
    results = inputs if in_place else xp.empty((calls, *expected.shape), np.float32)
    method = getattr(group, kind)
    batch: list[Callable[[], Any]] = [
        partial(method, x) if in_place else partial(method, x, out=out)
        for x, out in zip(inputs, results, strict=True)
    ]
    times: list[float] = []
    started, spent = time.perf_counter(), 0.0
    while len(times) <= _ROUNDS or spent < _SECONDS:
        results[...] = np.nan
        inputs[...] = given
        drain()
        group.barrier()
        began = time.perf_counter()
        for call in batch:
            call()
        drain()
        ended = time.perf_counter()
        took, spent = group.all_reduce(np.array([ended - began, ended - started]), "max")
        if not (results == expected).all():
            raise Error(f"{kind} of {size_in_bytes(given.nbytes)} gave a wrong result")
        times.append(took / calls)
    return statistics.median(times[1:])


def main(kind: str, backend: str, smallest: int, largest: int, shared: bool) -> None:
    group = init(backend)
    if shared and group.backend == "nccl":
        sys.exit("--shared is about the host's memory; pass --backend shm too")
    say: Callable[[str], None] = print if group.rank == 0 else lambda _: None
    memory = ", arrays from group.empty" * shared
    say(f"{kind}, float32, {counted(group.size, 'rank')} on {group.backend}{memory}")
    say(f"{'size':>10} {'latency, us':>14} {'bus GB/s':>10}")
    unit = group.size if kind in ("reduce_scatter", "all_to_all") else 1
    sizes = [size for power in range(0, 64, 2) if (size := smallest << power) < largest]
    for length in sorted({-(-size // (4 * unit)) * unit for size in [*sizes, largest]}):
        seconds = measure(group, kind, length, group.empty if shared else library(group).empty)
        bandwidth = _bus_bytes(kind, 4 * length, group.size) / seconds / 1e9
        say(f"{size_in_bytes(4 * length):>10} {seconds * 1e6:>14,.2f} {bandwidth:>10.3f}")
    group.barrier()
    say("every result was correct")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), sys.argv[5] == "True")
