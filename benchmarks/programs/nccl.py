"""nccl.py LARGEST [torch]: the microseconds of one float32 all-reduce on GPUs, as JSON."""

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

group = oarlock.init("nccl")
bare = nccl.NcclCommunicator(
    group.size, group.broadcast_object(None if group.rank else nccl.get_unique_id()), group.rank
)
stream = cupy.cuda.get_current_stream()
if with_torch := "torch" in sys.argv[2:]:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(cupy.cuda.runtime.getDevice())
    dist.init_process_group("nccl")


def contestants(x):
    pointer, kind = x.data.ptr, nccl.NCCL_FLOAT32
    yield "oarlock", partial(group.all_reduce, x)
    yield "bare", partial(bare.allReduce, pointer, pointer, x.size, kind, nccl.NCCL_SUM, stream.ptr)
    if with_torch:  # on the default stream, like the others
        yield "PyTorch", partial(dist.all_reduce, torch.from_dlpack(x))


def seconds(call, calls):
    stream.synchronize()
    group.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    stream.synchronize()
    return float(group.all_reduce(np.array(time.perf_counter() - began), "max")) / calls


results = {}
for size in (
    n for n in (8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20) if n <= parse_size(sys.argv[1])
):
    ways = dict(contestants(cupy.full(size // 4, 0, np.float32)))
    quickest = min(seconds(call, 2) for call in [*ways.values()] * 2)
    calls = max(1, min(200, int(0.1 / quickest)))
    rounds = [{name: seconds(call, calls) for name, call in ways.items()} for _ in range(5)]
    results[size_in_bytes(size)] = {
        name: 1e6 * statistics.median(each[name] for each in rounds) for name in ways
    }
if group.rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
bare.destroy()
if with_torch:
    dist.destroy_process_group()
