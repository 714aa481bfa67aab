"""A rank program for real GPUs: a PyTorch group has NCCL for GPU tensors, and oarlock for CPU."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from oarlock.compat.torch_entry import register

register()  # `make gpu-check` does not install oarlock, so PyTorch has not found it.
gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
torch.cuda.set_device(gpu)
dist.init_process_group("cuda:nccl,cpu:oarlock", device_id=gpu)
rank = dist.get_rank()
peer = 1 - rank

for group in dist.group.WORLD, init_device_mesh("cuda", (2, 1)).get_group(0):
    for device in gpu, torch.device("cpu"):
        dist.all_reduce(x := torch.ones(4, device=device), group=group)
        assert x.tolist() == [2] * 4

        # Both ranks send first, and more than any buffer holds.
        mine = torch.full((1 << 22,), rank, device=device)
        theirs = torch.empty_like(mine)
        send = dist.P2POp(dist.isend, mine, peer, group)
        recv = dist.P2POp(dist.irecv, theirs, peer, group)
        for work in dist.batch_isend_irecv([send, recv]):
            work.wait()
        assert (theirs == peer).all()
    dist.barrier(group)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(gpu))
model(torch.full((1,), float(rank), device=gpu)).backward()
assert model.module.weight.grad.item() == 0.5
dist.destroy_process_group()
print("both work")
