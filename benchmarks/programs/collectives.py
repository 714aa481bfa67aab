"""collectives.py FAMILY KINDS SIZES: the microseconds of one call on the slowest rank, as JSON.

Calls follow each other with no pause, on float32 arrays that already exist. Where a library has
two ways to make a call, the faster one counts.
"""

import json
import statistics
import sys
import timeit

import numpy as np

family, _, variant = sys.argv[1].partition("-")
allocate, wrap = np.empty, lambda x: x
if family == "oarlock":
    import oarlock

    group = oarlock.init("tcp" if variant == "tcp" else "shm")
    rank, size = group.rank, group.size
    allocate = group.empty if variant == "empty" else np.empty
    WAYS = {
        "all_reduce": ["group.all_reduce(x)"],
        "broadcast": ["group.broadcast(x, 0)"],
        "all_gather": ["group.all_gather(x, out=gathered)"],
        "reduce_scatter": ["group.reduce_scatter(x, out=block)"],
        "all_to_all": ["group.all_to_all(x, out=y)"],
        "slowest": ["group.all_reduce(x, 'max')"],
    }
elif family == "mpi":
    from mpi4py import MPI

    world, IN_PLACE = MPI.COMM_WORLD, MPI.IN_PLACE
    rank, size = world.rank, world.size
    WAYS = {
        "all_reduce": ["world.Allreduce(IN_PLACE, x)", "world.Allreduce(x, y)"],
        "broadcast": ["world.Bcast(x, 0)"],
        "all_gather": ["world.Allgather(x, gathered)"],
        "reduce_scatter": [
            "world.Reduce_scatter_block(x, block)",
            "world.Reduce_scatter(x, block)",
        ],
        "all_to_all": ["world.Alltoall(x, y)"],
        "slowest": ["world.Allreduce(IN_PLACE, x, MPI.MAX)"],
    }
else:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, size, wrap = dist.get_rank(), dist.get_world_size(), torch.from_numpy
    WAYS = {
        "all_reduce": ["dist.all_reduce(x)"],
        "slowest": ["dist.all_reduce(x, dist.ReduceOp.MAX)"],
    }


def zeros(*shape):
    array = allocate(shape, np.float32)
    array[...] = 0
    return wrap(array)


def seconds(timer, calls):
    took = np.array([timer.timeit(calls) / calls])
    exec(WAYS["slowest"][0], globals(), {"x": wrap(took)})
    return took[0]


def measure(way, length):
    shapes = {"x": [length], "y": [length], "gathered": [size, length], "block": [length // size]}
    words = way.replace("=", " ").replace(",", " ").replace("(", " ").replace(")", " ").split()
    arrays = {name: zeros(*shape) for name, shape in shapes.items() if name in words}
    timer = timeit.Timer(way, globals=globals() | arrays)
    seconds(timer, 2)
    calls = max(1, min(int(0.02 / seconds(timer, 3)), 5000))
    return 1e6 * statistics.median(seconds(timer, calls) for _ in range(5))


results = {
    kind: [min(measure(way, int(n) // 4) for way in WAYS[kind]) for n in sys.argv[3].split(",")]
    for kind in sys.argv[2].split(",")
}
if rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
if family == "torch":
    dist.destroy_process_group()
