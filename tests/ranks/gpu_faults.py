"""gpu_faults.py FAULT: rank 1 does something wrong, while the others are about to read a result."""

import os
import signal
import sys
import threading

import cupy

import oarlock

fault = sys.argv[1]
group = oarlock.init("nccl")
x = cupy.full(group.size << 18, 1.0)
assert group.all_reduce(x).get()[0] == group.size
# NCCL connects in the first all-to-all, and blocks while it does.
call = group.all_to_all if fault == "killed-connecting" else group.all_reduce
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
    print("the result of an aborted call was read:", call(x).get()[0])
except oarlock.Error as error:
    print("caught", type(error).__name__)
    raise
