"""gpu_faults.py FAULT: rank 1 does something wrong, while the others are about to read a result."""

import os
import signal
import sys
import threading

import cupy

import oarlock

fault = sys.argv[1]
group = oarlock.init("nccl")
x = cupy.full(1 << 20, 1.0)
if fault != "killed-at-once":  # NCCL connects in the first call, and blocks while it does
    assert group.all_reduce(x).get()[0] == group.size
if fault == "late":
    oarlock.init(timeout=2)
if group.rank == 1:
    if fault.startswith("killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "gone":
        sys.exit()
    elif fault == "late":
        threading.Event().wait()
    elif fault == "shape":
        x = x[:10]
    elif fault == "barrier":
        group.barrier()
    elif fault == "invalid":
        group.all_reduce(x, "mean")
try:
    print("the result of an aborted call was read:", group.all_reduce(x).get()[0])
except oarlock.Error as error:
    print("caught", type(error).__name__)
    raise
