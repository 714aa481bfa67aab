"""Time a training step of a small MLP under PyTorch's DDP.

Usage: ddp.py BACKEND WIDTH

The result is the microseconds of one step.
"""

import statistics
import sys
import timeit

import torch
import torch.distributed as dist
from torch import nn

STEPS_PER_SAMPLE = 30

dist.init_process_group(sys.argv[1])
width = int(sys.argv[2])
layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(32, 64)
labels = torch.randint(10, (32,))


def step():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


_warm_up, *samples = timeit.repeat(step, number=STEPS_PER_SAMPLE, repeat=10)
seconds_per_step = statistics.median(samples) / STEPS_PER_SAMPLE
if dist.get_rank() == 0:
    with open("result", "w") as file:
        print(1e6 * seconds_per_step, file=file)
dist.barrier()
dist.destroy_process_group()
