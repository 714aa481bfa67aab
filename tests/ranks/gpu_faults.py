"""gpu_faults.py FAULT [USE]: rank 1 does something wrong, while the others use a call's result.

USE names one of the functions below. A rank that goes on with the result of an aborted call
prints "acted on it".
"""

import os
import signal
import sys
import threading

import cupy
from gpu_tools import compiled_kernel, hold_stream, load_a_kernel

import oarlock

fault = sys.argv[1]
use = "read"
if len(sys.argv) > 2:
    use = sys.argv[2]
group = oarlock.init("nccl")
x = cupy.full(group.size << 18, 1.0)
first = x[0]
compiled_kernel()
assert group.all_reduce(x, wait=False).result().get()[0] == group.size


def act():
    os.write(1, b"acted on it\n")


def read():
    group.all_reduce(x).get()
    act()


def branch():
    """This wait is inside no call, so the error may come as late as the end of the next one."""
    group.all_reduce(x)
    if first:
        os.getpid()
        act()


def await_task():
    group.all_reduce(x, wait=False).result()
    act()


def connect():
    """NCCL connects the ranks in the first all-to-all, and blocks while it does."""
    group.all_to_all(x).get()
    act()


def load():
    group.all_reduce(x)
    load_a_kernel()
    x.get()
    act()


def load_with_task():
    task = group.all_reduce(x, wait=False)
    load_a_kernel()
    task.result()
    act()


def load_with_prefetch():
    from oarlock import train

    def prefetch():
        while True:
            train.to_tensor([1.0, 2.0])

    train.to_tensor([1.0])
    threading.Thread(target=prefetch, daemon=True).start()
    load()


def run_ahead():
    """This would fill CUDA's queue, and then block inside NCCL."""
    for _ in range(5000):
        group.all_reduce(first)
    act()


if fault in ("late", "stuck"):
    oarlock.init(timeout=2)
group.barrier()
if group.rank == 1:
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "gone":
        sys.exit()
    elif fault == "late":
        threading.Event().wait()
    elif fault == "stuck":  # It makes the call, so the check passes, but its GPU never gets there.
        oarlock.init(timeout=1000)
        hold_stream()
        group.all_reduce(x, wait=False)
        threading.Event().wait()
    elif fault == "shape":
        x = x[: 10 * group.size]
    elif fault == "barrier":
        group.barrier()
    elif fault == "invalid":
        group.all_reduce(x, "mean")
try:
    globals()[use]()
except oarlock.Error as error:
    print("caught", type(error).__name__)
    raise
