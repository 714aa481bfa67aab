"""Crash rank 1 while rank 0 waits.

Usage: crash.py LIBRARY raise|kill

With `raise`, rank 1 raises an exception while rank 0 sleeps, and no library is loaded. With `kill`,
rank 1 dies of SIGKILL while rank 0 is in the library's barrier. The stamp file records the crash.
"""

import os
import sys
import time
from functools import partial


def find_rank() -> int:
    for name in "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK":
        if name in os.environ:
            return int(os.environ[name])
    sys.exit("crash.py must be started by a launcher")


library, how = sys.argv[1:]
rank = find_rank()
if how == "raise":
    wait = partial(time.sleep, 60)
elif library == "oarlock":
    import oarlock

    wait = oarlock.init().barrier
elif library == "mpi":
    from mpi4py import MPI

    wait = MPI.COMM_WORLD.Barrier
else:
    import torch

    torch.distributed.init_process_group("gloo")
    wait = torch.distributed.barrier

if rank == 0:
    wait()
else:
    # The delay varies between runs, so that the crash is not in step with a launcher that polls.
    time.sleep(0.3 + os.getpid() % 100 / 1000)
    with open("stamp-crash", "w") as stamp:
        stamp.write(str(time.monotonic()))
    if how == "kill":
        os.kill(os.getpid(), 9)
    raise RuntimeError("crash")
