import os
import sys
import time

family = sys.argv[1]
if family == "oarlock":
    import numpy as np

    import oarlock

    total = oarlock.init().all_reduce(np.ones(1))
elif family == "mpi":
    import numpy as np
    from mpi4py import MPI

    total = np.ones(1)
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, total)
elif family == "torch":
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
assert total[0] == int(sys.argv[2])
if family == "torch":
    torch.distributed.destroy_process_group()
