"""ddp.py BACKEND WIDTH: the microseconds of one training step of a small MLP."""

import statistics
import sys
import timeit

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group(sys.argv[1])
width = int(sys.argv[2])
layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs, labels = torch.randn(32, 64), torch.randint(10, (32,))


def step():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


took = statistics.median(timeit.repeat(step, number=30, repeat=10)[1:]) / 30
if dist.get_rank() == 0:
    with open("result", "w") as file:
        print(1e6 * took, file=file)
dist.barrier()
dist.destroy_process_group()
