"""The job with which `oarlock doctor` finds out whether a framework's calls can be watched.

Its argument is "torch" or "paddle". Its two ranks differ in the dtype of a call, and Gloo does not
notice that.
"""

import os
import sys

dtype = ["float32", "int32"][int(os.environ["RANK"])]
if sys.argv[1] == "torch":
    import torch

    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(torch.ones(4, dtype=getattr(torch, dtype)))
    torch.distributed.destroy_process_group()
else:
    import paddle

    paddle.distributed.init_parallel_env()
    paddle.distributed.all_reduce(paddle.ones([4], dtype))
