"""Time CPU collectives on float32 arrays.

Usage: collectives.py LIBRARY CALLS SIZES

LIBRARY is oarlock, oarlock-empty, oarlock-tcp, oarlock-auto, mpi or torch. CALLS and SIZES (in
bytes) are lists with commas. For each call, the result lists the microseconds at each size, on the
slowest rank.

The calls follow each other with no pause, on arrays that already exist. Each call is a statement
that `timeit` compiles into its loop, so no wrapper function is timed. If a library has two ways to
make a call, the faster one counts.
"""

import json
import math
import re
import statistics
import sys
import timeit

import numpy as np

SAMPLE_SECONDS = 0.005  # A sample takes about this long, unless one call takes longer.

library, _, variant = sys.argv[1].partition("-")
calls = sys.argv[2].split(",")
sizes_in_bytes = [int(text) for text in sys.argv[3].split(",")]

allocate = np.empty
if library == "oarlock":
    import oarlock

    if variant in ("tcp", "auto"):
        group = oarlock.init(variant)
    else:
        group = oarlock.init("shm")
    if variant == "empty":
        allocate = group.empty
    rank = group.rank
    world_size = group.size
    MAX_OVER_RANKS = "group.all_reduce(x, 'max')"
    STATEMENTS = {
        "all_reduce": ["group.all_reduce(x)"],
        "broadcast": ["group.broadcast(x, 0)"],
        "all_gather": ["group.all_gather(x, out=gathered)"],
        "reduce_scatter": ["group.reduce_scatter(x, out=block)"],
        "all_to_all": ["group.all_to_all(x, out=y)"],
    }
elif library == "mpi":
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    IN_PLACE = MPI.IN_PLACE
    rank = world.rank
    world_size = world.size
    MAX_OVER_RANKS = "world.Allreduce(IN_PLACE, x, MPI.MAX)"
    # mpi4py is about a tenth faster on small arrays if it is told their type.
    FLOAT = MPI.FLOAT
    STATEMENTS = {
        "all_reduce": [
            "world.Allreduce(IN_PLACE, (x, FLOAT))",
            "world.Allreduce((x, FLOAT), (y, FLOAT))",
        ],
        "broadcast": ["world.Bcast((x, FLOAT), 0)"],
        "all_gather": ["world.Allgather((x, FLOAT), (gathered, FLOAT))"],
        "reduce_scatter": [
            "world.Reduce_scatter_block((x, FLOAT), (block, FLOAT))",
            "world.Reduce_scatter((x, FLOAT), (block, FLOAT))",
        ],
        "all_to_all": ["world.Alltoall((x, FLOAT), (y, FLOAT))"],
    }
else:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    MAX_OVER_RANKS = "dist.all_reduce(x, dist.ReduceOp.MAX)"
    STATEMENTS = {
        "all_reduce": ["dist.all_reduce(x)"],
        "broadcast": ["dist.broadcast(x, 0)"],
        "all_gather": ["dist.all_gather_into_tensor(gathered.view(-1), x)"],
        "reduce_scatter": ["dist.reduce_scatter_tensor(block, x)"],
        "all_to_all": ["dist.all_to_all_single(y, x)"],
    }


def for_library(array):
    """Return the NumPy array as the type that the library takes, without copying it."""
    if library == "torch":
        return torch.from_numpy(array)
    return array


def zeros(shape):
    array = allocate(shape, np.float32)
    array[...] = 0
    return for_library(array)


def seconds_per_call(timer, count):
    """Make `count` calls, and return the slowest rank's mean time. All ranks get the same value."""
    seconds = np.array([timer.timeit(count) / count])
    exec(MAX_OVER_RANKS, globals(), {"x": for_library(seconds)})
    return seconds[0]


def microseconds_per_call(statement, length):
    """Time the statement, with an `x` of `length` floats."""
    shapes = {
        "x": (length,),
        "y": (length,),
        "gathered": (world_size, length),
        "block": (length // world_size,),
    }
    # The arrays can be large, so only those that the statement uses are allocated.
    used_names = re.findall(r"\w+", statement)
    arrays = {name: zeros(shape) for name, shape in shapes.items() if name in used_names}
    timer = timeit.Timer(statement, globals=globals() | arrays)

    seconds_per_call(timer, 1)  # This call warms up.
    estimate = seconds_per_call(timer, 1)
    if estimate < SAMPLE_SECONDS:  # A few short calls say little, as the ranks start unevenly.
        estimate = seconds_per_call(timer, math.ceil(SAMPLE_SECONDS / 4 / estimate))
    count = math.ceil(SAMPLE_SECONDS / estimate)
    return 1e6 * statistics.median(seconds_per_call(timer, count) for _ in range(3))


results = {}
for call in calls:
    results[call] = []
    for size in sizes_in_bytes:
        times = [microseconds_per_call(statement, size // 4) for statement in STATEMENTS[call]]
        results[call].append(min(times))
if rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
if library == "torch":
    dist.destroy_process_group()
