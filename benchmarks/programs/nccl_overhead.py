"""Measure the CPU time of small collectives on GPUs, and that of a bare NCCL all-reduce.

The calls come in bursts that fit into CUDA's queue. For each kind of call, the result has two
figures, in microseconds per call:

- `caller` is the calling thread's time. It does not include the wait after each burst.
- `all_threads` is the whole process's time, until the GPU has finished the burst.
"""

import json
import statistics
import time
from functools import partial

import cupy
from cupy.cuda import nccl

import oarlock

CALLS_PER_BURST = 500
ROUNDS = 41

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


def measure_burst(call):
    """Make one burst of calls, and return its two figures."""
    group.barrier()
    thread_began = time.thread_time()
    process_began = time.process_time()
    for _ in range(CALLS_PER_BURST):
        call()
    thread_seconds = time.thread_time() - thread_began
    group.all_reduce(x, wait=False).result()  # This waits until the GPU has finished the burst.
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
