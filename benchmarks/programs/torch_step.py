"""Time a training step of an MLP on 2 ranks, under PyTorch's DDP or as a pipeline.

Usage: torch_step.py ddp|pipeline WIDTH...

For each width and backend, the result has several samples of the microseconds of one step.
"""

import json
import sys
import timeit

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

BATCH = 32
MICROBATCHES = 4
SAMPLES = 21
SECONDS_PER_SAMPLE = 0.1


def mlp(width):
    layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 10))


def ddp(width, group):
    model = nn.parallel.DistributedDataParallel(mlp(width), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs = torch.randn(BATCH, 64)
    labels = torch.randint(10, (BATCH,))

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def pipeline(width, group):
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


def take_turns(steps):
    """The backends alternate, so that a noisy period on the machine affects both."""
    for step in steps.values():
        timeit.timeit(step, number=5)  # The first steps set things up.
    seconds = timeit.timeit(steps["Gloo"], number=5) / 5
    count = torch.tensor(1 + int(SECONDS_PER_SAMPLE / seconds))
    dist.broadcast(count, 0)
    samples = {name: [] for name in steps}
    for _ in range(SAMPLES):
        for name, step in steps.items():
            step()  # This brings the ranks into step, and the model into the caches.
            samples[name].append(1e6 * timeit.timeit(step, number=int(count)) / int(count))
    return samples


if __name__ == "__main__":
    kind, *widths = sys.argv[1:]
    # If the default group were oarlock's, Gloo's calls would pass through oarlock's operators.
    dist.init_process_group("gloo")
    groups = {"oarlock": dist.new_group(backend="oarlock"), "Gloo": dist.group.WORLD}
    make_step = {"ddp": ddp, "pipeline": pipeline}[kind]
    times = {}
    for width in widths:
        steps = {name: make_step(int(width), group) for name, group in groups.items()}
        times[width] = take_turns(steps)
    if dist.get_rank() == 0:
        with open("result", "w") as file:
            json.dump(times, file)
    dist.barrier()
    dist.destroy_process_group()
