"""The CPU time of one small all-reduce on GPUs, in microseconds, as JSON.

Calls come in bursts that fit CUDA's queue, and the wait after each burst is not counted.
"""

import json
import statistics
import time
from functools import partial

import cupy
from cupy.cuda import nccl

import oarlock

CALLS, ROUNDS = 500, 41

group = oarlock.init("nccl")
unique_id = group.broadcast_object(None if group.rank else nccl.get_unique_id())
bare = nccl.NcclCommunicator(group.size, unique_id, group.rank)
stream, x = cupy.cuda.get_current_stream(), cupy.zeros(2, "float32")
everyones = cupy.zeros((group.size, 2), "float32")
arguments = x.data.ptr, x.data.ptr, x.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
WAYS = {
    "bare": partial(bare.allReduce, *arguments),
    "all_reduce": partial(group.all_reduce, x),
    "all_reduce, wait=False": partial(group.all_reduce, x, wait=False),
    "all_gather": partial(group.all_gather, x, out=everyones),
}


def measure(call):
    """Return the calling thread's time, and the whole process's until the GPU is done."""
    group.barrier()
    thread, process = time.thread_time(), time.process_time()
    for _ in range(CALLS):
        call()
    thread = time.thread_time() - thread
    group.all_reduce(x, wait=False).result()
    return 1e6 * thread / CALLS, 1e6 * (time.process_time() - process) / CALLS


rounds = [{name: measure(call) for name, call in WAYS.items()} for _ in range(ROUNDS)]
results = {
    name: [statistics.median(each[name][index] for each in rounds) for index in (0, 1)]
    for name in WAYS
}
if group.rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
bare.destroy()
