"""Load a library, connect the ranks, and make one all-reduce.

Usage: first_all_reduce.py oarlock|mpi|torch|paddle RANKS

Each rank's stamp file records when its all-reduce was done.
"""

import os
import sys
import time

library = sys.argv[1]
if library == "oarlock":
    import numpy as np

    import oarlock

    total = oarlock.init().all_reduce(np.ones(1))
elif library == "mpi":
    import numpy as np
    from mpi4py import MPI

    total = np.ones(1)
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, total)
elif library == "torch":
    import torch

    torch.distributed.init_process_group("gloo")
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
else:
    import paddle

    paddle.distributed.init_parallel_env()
    total = paddle.ones([1])
    paddle.distributed.all_reduce(total)

with open(f"stamp-{os.getpid()}", "w") as stamp:
    stamp.write(str(time.monotonic()))
# Ranks that were not connected to each other would be fast, but would get the wrong sum.
assert total[0] == int(sys.argv[2])
if library == "torch":
    torch.distributed.destroy_process_group()
