"""Time a training step of an MLP on 2 ranks, under PyTorch's DDP or as a pipeline.

Usage: torch_step.py BACKEND ddp|pipeline WIDTH...

The result has the microseconds of one step for each width.
"""

import json
import statistics
import sys
import timeit

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

BATCH = 32
MICROBATCHES = 4
SECONDS_PER_SAMPLE = 0.1


def mlp(width):
    layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 10))


def ddp(width, group=None):
    model = nn.parallel.DistributedDataParallel(mlp(width), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(BATCH, 64)
    labels = torch.randint(10, (BATCH,))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def pipeline(width, group=None):
    """The same MLP has its middle layer twice here, so that the two stages are equally large."""
    rank = dist.get_rank()
    model = [mlp(width)[:4], mlp(width)[2:]][rank]
    example = torch.randn(BATCH, [64, width][rank], requires_grad=rank == 1)
    stage = PipelineStage(model, rank, 2, torch.device("cpu"), example, model(example), group=group)
    schedule = Schedule1F1B(stage, MICROBATCHES, nn.functional.cross_entropy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(MICROBATCHES * BATCH, 64)
    labels = torch.randint(10, (MICROBATCHES * BATCH,))

    def step():
        optimizer.zero_grad()
        if rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=labels)
        optimizer.step()

    return step


def microseconds(step):
    timeit.timeit(step, number=5)  # The first steps set things up.
    steps = torch.tensor(1 + int(SECONDS_PER_SAMPLE / timeit.timeit(step, number=1)))
    dist.broadcast(steps, 0)
    samples = timeit.repeat(step, number=int(steps), repeat=11)
    return 1e6 * statistics.median(samples) / int(steps)


if __name__ == "__main__":
    backend, kind, *widths = sys.argv[1:]
    dist.init_process_group(backend)
    make_step = {"ddp": ddp, "pipeline": pipeline}[kind]
    times = {width: microseconds(make_step(int(width))) for width in widths}
    if dist.get_rank() == 0:
        with open("result", "w") as file:
            json.dump(times, file)
    dist.barrier()
    dist.destroy_process_group()
