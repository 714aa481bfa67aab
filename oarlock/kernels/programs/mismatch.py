"""The job with which `oarlock doctor` finds out whether PyTorch's calls can be watched.

Its two ranks differ in the dtype of a call, and Gloo does not notice that.
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dtype = [torch.float32, torch.int32][dist.get_rank()]
dist.all_reduce(torch.ones(4, dtype=dtype))
dist.destroy_process_group()
