"""Time a float32 all-reduce on GPUs: through oarlock, as a bare NCCL call, and through PyTorch.

Usage: nccl.py LARGEST_SIZE [torch]

PyTorch is included only with the argument `torch`. For each size, the result has the microseconds
of one call of each kind. `make gpu-check` runs this script.
"""

import json
import statistics
import sys
import time
from functools import partial

import cupy
import numpy as np
from cupy.cuda import nccl

import oarlock
from oarlock.env.values import size as parse_size
from oarlock.text import size_in_bytes

SIZES = 8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20

largest_size = parse_size(sys.argv[1])
with_torch = "torch" in sys.argv[2:]

group = oarlock.init("nccl")
unique_id = None
if group.rank == 0:
    unique_id = nccl.get_unique_id()
bare = nccl.NcclCommunicator(group.size, group.broadcast_object(unique_id), group.rank)
stream = cupy.cuda.get_current_stream()
if with_torch:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(cupy.cuda.runtime.getDevice())
    dist.init_process_group("nccl")


def all_reduce_calls(x):
    """Return, by name, a function for each way to all-reduce `x`. All use the default stream."""
    pointer = x.data.ptr
    bare_arguments = pointer, pointer, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
    calls = {
        "oarlock": partial(group.all_reduce, x),
        "bare": partial(bare.allReduce, *bare_arguments),
    }
    if with_torch:
        calls["PyTorch"] = partial(dist.all_reduce, torch.from_dlpack(x))
    return calls


def seconds_per_call(call, count):
    """Make `count` calls, and return the slowest rank's mean time, including the GPU's work."""
    stream.synchronize()
    group.barrier()
    began = time.perf_counter()
    for _ in range(count):
        call()
    stream.synchronize()
    seconds = np.array(time.perf_counter() - began)
    return float(group.all_reduce(seconds, "max")) / count


def microseconds_per_call(size):
    """Return the median time of each way to all-reduce `size` bytes. The ways take turns."""
    calls = all_reduce_calls(cupy.full(size // 4, 0, np.float32))

    # Two short rounds warm up, and show how many calls take about 0.1 s.
    estimates = []
    for _ in range(2):
        estimates += [seconds_per_call(call, 2) for call in calls.values()]
    count = max(1, min(200, int(0.1 / min(estimates))))

    samples = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            samples[name].append(seconds_per_call(call, count))
    return {name: 1e6 * statistics.median(seconds) for name, seconds in samples.items()}


results = {}
for size in SIZES:
    if size <= largest_size:
        results[size_in_bytes(size)] = microseconds_per_call(size)
if group.rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
bare.destroy()
if with_torch:
    dist.destroy_process_group()
