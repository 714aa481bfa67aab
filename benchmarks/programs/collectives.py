"""Time CPU collectives on float32 arrays.

Usage: collectives.py LIBRARIES CALLS SIZES

All three are lists with commas. A library is oarlock, oarlock-empty, oarlock-tcp, oarlock-auto, mpi
or torch, and the sizes are in bytes. mpi may follow one of oarlock's, and the two then
take turns. For each library and call, the result lists the microseconds at each size, on the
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

libraries = sys.argv[1].split(",")
calls = sys.argv[2].split(",")
sizes_in_bytes = [int(text) for text in sys.argv[3].split(",")]

allocate = np.empty
STATEMENTS = {}
if libraries[0].startswith("oarlock"):
    import oarlock

    variant = libraries[0].partition("-")[2]
    if variant in ("tcp", "auto"):
        group = oarlock.init(variant)
    else:
        group = oarlock.init("shm")
    if variant == "empty":
        allocate = group.empty
    rank = group.rank
    world_size = group.size
    MAX_OVER_RANKS = "group.all_reduce(x, 'max')"
    STATEMENTS[libraries[0]] = {
        "all_reduce": ["group.all_reduce(x)"],
        "broadcast": ["group.broadcast(x, 0)"],
        "all_gather": ["group.all_gather(x, out=gathered)"],
        "reduce_scatter": ["group.reduce_scatter(x, out=block)"],
        "all_to_all": ["group.all_to_all(x, out=y)"],
    }
if "mpi" in libraries:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    IN_PLACE = MPI.IN_PLACE
    rank = world.rank
    world_size = world.size
    MAX_OVER_RANKS = "world.Allreduce(IN_PLACE, x, MPI.MAX)"
    # mpi4py is about a tenth faster on small arrays if it is told their type.
    FLOAT = MPI.FLOAT
    STATEMENTS["mpi"] = {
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
if "torch" in libraries:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    world_size = dist.get_world_size()
    MAX_OVER_RANKS = "dist.all_reduce(x, dist.ReduceOp.MAX)"
    STATEMENTS["torch"] = {
        "all_reduce": ["dist.all_reduce(x)"],
        "broadcast": ["dist.broadcast(x, 0)"],
        "all_gather": ["dist.all_gather_into_tensor(gathered.view(-1), x)"],
        "reduce_scatter": ["dist.reduce_scatter_tensor(block, x)"],
        "all_to_all": ["dist.all_to_all_single(y, x)"],
    }


def for_library(array):
    """Return the NumPy array as the type that the library takes, without copying it."""
    if "torch" in libraries:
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


def calls_per_sample(timer):
    seconds_per_call(timer, 1)  # This call warms up.
    estimate = seconds_per_call(timer, 1)
    if estimate < SAMPLE_SECONDS:  # A few short calls say little, as the ranks start unevenly.
        estimate = seconds_per_call(timer, math.ceil(SAMPLE_SECONDS / 4 / estimate))
    return math.ceil(SAMPLE_SECONDS / estimate)


def microseconds_per_call(statements, length):
    """Time the statements in turns, with an `x` of `length` floats. Return a dict of the times."""
    shapes = {
        "x": (length,),
        "y": (length,),
        "gathered": (world_size, length),
        "block": (length // world_size,),
    }
    # The arrays can be large, so only those that the statements use are allocated.
    used_names = re.findall(r"\w+", " ".join(statements))
    arrays = {name: zeros(shape) for name, shape in shapes.items() if name in used_names}
    timers = {each: timeit.Timer(each, globals=globals() | arrays) for each in statements}
    counts = {each: calls_per_sample(timer) for each, timer in timers.items()}
    samples = {each: [] for each in statements}
    for _ in range(3):
        for each, timer in timers.items():
            if counts[each] > 1:  # The statement before has left the caches in its own state.
                timer.timeit(1)
            samples[each].append(1e6 * seconds_per_call(timer, counts[each]))
    return {each: statistics.median(samples[each]) for each in statements}


results = {library: {call: [] for call in calls} for library in libraries}
for call in calls:
    statements = [each for library in libraries for each in STATEMENTS[library][call]]
    for size in sizes_in_bytes:
        times = microseconds_per_call(statements, size // 4)
        for library in libraries:
            results[library][call].append(min(times[each] for each in STATEMENTS[library][call]))
if rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
if "torch" in libraries:
    dist.destroy_process_group()
