import os
import sys
import time
from functools import partial

family, how = sys.argv[1:]
rank = next(
    int(os.environ[name])
    for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    if name in os.environ
)
if how == "raise":
    wait = partial(time.sleep, 60)
elif family == "oarlock":
    import oarlock

    wait = oarlock.init().barrier
elif family == "mpi":
    from mpi4py import MPI

    wait = MPI.COMM_WORLD.Barrier
else:
    import torch

    torch.distributed.init_process_group("gloo")
    wait = torch.distributed.barrier

if rank == 0:
    wait()
else:
    time.sleep(0.3 + os.getpid() % 100 / 1000)  # varies, so it cannot fall in step with a poll
    with open("stamp-crash", "w") as stamp:
        stamp.write(str(time.monotonic()))
    if how == "kill":
        os.kill(os.getpid(), 9)
    raise RuntimeError("crash")
