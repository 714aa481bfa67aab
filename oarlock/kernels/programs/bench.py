"""`oarlock bench` runs this program on each rank.

It times one kind of collective on float32 arrays of growing sizes, and checks every result. Rank 0
prints a table.
"""

import math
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

_ELEMENT_BYTES = 4

# One small call is too short to time, so calls are timed in batches. Each call of a batch has its
# own array. A batch stays within both of these limits, unless a single call is larger.
_BATCH_BYTES = 256 << 10
_BATCH_CALLS = 256

# Each size is measured for at least this long, and in at least this many batches after a warm-up.
_MIN_SECONDS = 0.2
_MIN_BATCHES = 5


def _bus_bytes(kind: str, input_bytes: int, ranks: int) -> float:
    """Return how many bytes the busiest link must carry in one call.

    A bandwidth that is based on this number can be compared between collectives and group sizes.
    """
    if kind == "broadcast":
        return input_bytes
    if kind == "all_gather":
        return input_bytes * (ranks - 1)
    share_of_other_ranks = (ranks - 1) / ranks
    if kind == "all_reduce":
        return input_bytes * 2 * share_of_other_ranks
    return input_bytes * share_of_other_ranks


def _input(rank: int, length: int) -> Array:
    """Return a rank's input. It holds small whole numbers, so a sum is exact in any order."""
    return np.resize(np.arange(rank, rank + 1021, dtype=np.float32), length)


def _expected(kind: str, rank: int, ranks: int, length: int) -> Array:
    """Return the result that a rank must get when every rank passes its `_input`."""
    own_block = slice(rank * length // ranks, (rank + 1) * length // ranks)
    if kind == "broadcast":
        return _input(0, length)
    if kind == "all_gather":
        return np.stack([_input(each, length) for each in range(ranks)])
    if kind == "all_to_all":
        # Copying each block lets the rest of that input be freed.
        return np.concatenate([_input(each, length)[own_block].copy() for each in range(ranks)])
    total: Array = _input(0, length) * ranks + sum(range(ranks))
    if kind == "all_reduce":
        return total
    return total[own_block]


def library(group: Group) -> Any:
    """Return the array library that the group's backend works with, which is CuPy or NumPy."""
    if group.backend == "nccl":
        return cuda.load_cupy()
    return np


def _wait_for_gpu(xp: Any) -> None:
    """Wait until the queued work is done, if the array library `xp` is CuPy."""
    if xp is not np:
        xp.cuda.get_current_stream().synchronize()


def measure(group: Group, kind: str, length: int, allocate: Callable[..., Array]) -> float:
    """Return the seconds that one call takes on the slowest rank, as a median over batches.

    Each rank passes `length` numbers, in an array that comes from `allocate(shape, dtype)`.
    """
    xp = library(group)
    data = xp.asarray(_input(group.rank, length))
    expected = xp.asarray(_expected(kind, group.rank, group.size, length))

    calls = max(1, min(_BATCH_CALLS, _BATCH_BYTES // data.nbytes))
    inputs = allocate((calls, length), np.float32)
    method = getattr(group, kind)
    if kind in ("all_reduce", "broadcast"):
        results = inputs
        batch = [partial(method, x) for x in inputs]
    else:
        results = xp.empty((calls, *expected.shape), np.float32)
        batch = [partial(method, x, out=out) for x, out in zip(inputs, results, strict=True)]

    seconds_per_call: list[float] = []
    total_seconds = 0.0
    started = time.perf_counter()
    while len(seconds_per_call) <= _MIN_BATCHES or total_seconds < _MIN_SECONDS:
        # The last batch's results are erased, so that a call that writes nothing is noticed.
        results[...] = np.nan
        inputs[...] = data
        _wait_for_gpu(xp)
        group.barrier()

        batch_started = time.perf_counter()
        for call in batch:
            call()
        _wait_for_gpu(xp)
        ended = time.perf_counter()

        # All ranks use the slowest rank's times, so they also leave the loop together.
        own_times = np.array([ended - batch_started, ended - started])
        batch_seconds, total_seconds = group.all_reduce(own_times, "max")
        if not (results == expected).all():
            raise Error(f"{kind} of {size_in_bytes(data.nbytes)} gave a wrong result")
        seconds_per_call.append(batch_seconds / calls)
    # The first batch is the warm-up.
    return statistics.median(seconds_per_call[1:])


def _lengths(kind: str, ranks: int, smallest: int, largest: int) -> list[int]:
    """Return the array lengths to measure. Their sizes in bytes grow fourfold up to `largest`."""
    sizes = [largest]
    for power in range(32):
        size = smallest * 4**power
        if size < largest:
            sizes.append(size)

    # These collectives split their input into one block for each rank.
    blocks = 1
    if kind in ("reduce_scatter", "all_to_all"):
        blocks = ranks
    return sorted({math.ceil(size / (_ELEMENT_BYTES * blocks)) * blocks for size in sizes})


def main(kind: str, backend: str, smallest: int, largest: int, shared: bool) -> None:
    """Measure sizes from `smallest` to `largest` bytes. With `shared`, use `group.empty`."""
    group = init(backend)
    if shared and group.backend == "nccl":
        sys.exit("--shared is about the host's memory; pass --backend shm too")

    def show(line: str) -> None:
        if group.rank == 0:
            print(line)

    title = f"{kind}, float32, {counted(group.size, 'rank')} on {group.backend}"
    allocate = library(group).empty
    if shared:
        title += ", arrays from group.empty"
        allocate = group.empty
    show(title)
    show(f"{'size':>10} {'latency, us':>14} {'bus GB/s':>10}")
    for length in _lengths(kind, group.size, smallest, largest):
        size = _ELEMENT_BYTES * length
        seconds = measure(group, kind, length, allocate)
        bandwidth = _bus_bytes(kind, size, group.size) / seconds / 1e9
        show(f"{size_in_bytes(size):>10} {seconds * 1e6:>14,.2f} {bandwidth:>10.3f}")
    group.barrier()
    show("every result was correct")


if __name__ == "__main__":
    main(
        kind=sys.argv[1],
        backend=sys.argv[2],
        smallest=int(sys.argv[3]),
        largest=int(sys.argv[4]),
        shared=sys.argv[5] == "True",
    )
