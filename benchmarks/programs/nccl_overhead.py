"""Measure the CPU time of small collectives on GPUs, and that of a bare NCCL all-reduce.

Usage: nccl_overhead.py CALLS_PER_BURST ROUNDS [torch]

PyTorch is included only with the argument `torch`. A burst must fit into CUDA's queue. For each
kind of call, the result has two figures, in microseconds per call:

- `caller` is the calling thread's time. It does not include the wait after each burst.
- `all_threads` is the whole process's time, until the GPU has finished the burst.
"""

import json
import statistics
import sys
import time
from functools import partial

import cupy
from cupy.cuda import nccl

import oarlock

CALLS_PER_BURST, ROUNDS = map(int, sys.argv[1:3])
with_torch = "torch" in sys.argv[3:]

group = oarlock.init("nccl")
unique_id = None
if group.rank == 0:
    unique_id = nccl.get_unique_id()
bare = nccl.NcclCommunicator(group.size, group.broadcast_object(unique_id), group.rank)
stream = cupy.cuda.get_current_stream()
x = cupy.zeros(2, "float32")
gathered = cupy.zeros((group.size, 2), "float32")
bare_arguments = x.data.ptr, x.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
CALLS = {
    "bare": partial(bare.allReduce, *bare_arguments),
    "all_reduce": partial(group.all_reduce, x),
    "all_reduce, wait=False": partial(group.all_reduce, x, wait=False),
    "all_gather": partial(group.all_gather, x, out=gathered),
}
if with_torch:
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(cupy.cuda.runtime.getDevice())
    dist.init_process_group("nccl")
    tensor, tensors = torch.from_dlpack(x), torch.from_dlpack(gathered).view(-1)
    CALLS |= {
        "all_reduce of a tensor": partial(group.all_reduce, tensor),
        "PyTorch's all_reduce": partial(dist.all_reduce, tensor),
        "PyTorch's, async_op=True": partial(dist.all_reduce, tensor, async_op=True),
        "PyTorch's all_gather": partial(dist.all_gather_into_tensor, tensors, tensor),
    }


def measure_burst(call):
    """Make one burst of calls, and return its two figures."""
    group.barrier()
    thread_began = time.thread_time()
    process_began = time.process_time()
    for _ in range(CALLS_PER_BURST):
        call()
    thread_seconds = time.thread_time() - thread_began
    group.all_reduce(x, wait=False).result()  # This waits without keeping a core busy.
    cupy.cuda.Device().synchronize()  # PyTorch has a side stream of its own.
    process_seconds = time.process_time() - process_began
    return {
        "caller": 1e6 * thread_seconds / CALLS_PER_BURST,
        "all_threads": 1e6 * process_seconds / CALLS_PER_BURST,
    }


bursts = {name: [] for name in CALLS}
for _ in range(ROUNDS):
    for name, call in CALLS.items():
        bursts[name].append(measure_burst(call))

results = {}
for name in CALLS:
    results[name] = {
        "caller": statistics.median(burst["caller"] for burst in bursts[name]),
        "all_threads": statistics.median(burst["all_threads"] for burst in bursts[name]),
    }
if group.rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
bare.destroy()
if with_torch:
    dist.destroy_process_group()
