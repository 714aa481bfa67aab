"""Train with DDP for a while, with two collectives in each step of about 5 ms.

Usage: ddp_loop.py SECONDS

The result has the mean microseconds of a step, and the CPU time of this rank's other Python thread
and of the launcher's agent, as shares of the loop's time.
"""

import json
import os
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
layers = nn.Linear(64, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 10)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
inputs = torch.randn(96, 64)
labels = torch.randint(10, (96,))


def train(seconds):
    """Return the number of steps."""
    deadline = time.monotonic() + seconds
    steps = 0
    while True:
        steps += 1
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        is_over = torch.tensor(float(time.monotonic() > deadline))
        dist.all_reduce(is_over)
        if is_over:
            return steps


def watching_seconds():
    others = set(sys._current_frames()) - {threading.get_ident()}
    own = sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in others)
    return own, sum(psutil.Process(os.getppid()).cpu_times()[:2])


train(8)  # This fills the recorder, after which reading it costs the most.
before, began = watching_seconds(), time.monotonic()
steps = train(float(sys.argv[1]))
took = time.monotonic() - began
shares = [(now - then) / took for now, then in zip(watching_seconds(), before, strict=True)]
if dist.get_rank() == 0:
    with open("result", "w") as file:
        json.dump([1e6 * took / steps, *shares], file)
dist.destroy_process_group()
