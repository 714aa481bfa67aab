"""This stock PyTorch script hangs, because rank 1's data runs dry. oarlock says where.

oarlock launch -n 3 examples/hang.py
"""

import queue

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

batches = queue.Queue()
for _ in range(9 if dist.get_rank() == 1 else 10):
    batches.put(torch.randn(4, 8))

for _ in range(10):
    inputs = batches.get()
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
