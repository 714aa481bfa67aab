"""Time a training step of the same MLPs on one GPU, in oarlock.train and in eager PyTorch.

The result has the microseconds of a step, by model and library. `make gpu-check` runs this script.
"""

import json
import statistics
import time
from itertools import pairwise

import numpy as np
import torch

from oarlock import train

# Each model has its batch size and the widths of its layers.
MODELS = {
    "64-128-10, batch 32": (32, [64, 128, 10]),
    "4096-4096-4096-10, batch 1024": (1024, [4096, 4096, 4096, 10]),
}
STEPS = 50
ROUNDS = 7


def new_layers(nn, widths):
    layers = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def oarlock_step(widths, images, labels):
    model = new_layers(train.nn, widths)
    adam = train.optimizer.AdamW(0.001, parameters=model.parameters())
    images, labels = train.to_tensor(images), train.to_tensor(labels)

    def step():
        train.nn.functional.cross_entropy(model(images), labels).backward()
        adam.step()
        adam.clear_grad()

    return step


def torch_step(widths, images, labels):
    model = new_layers(torch.nn, widths).cuda()
    adam = torch.optim.AdamW(model.parameters(), 0.001, fused=True)
    images, labels = torch.from_numpy(images).cuda(), torch.from_numpy(labels).cuda()

    def step():
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        adam.step()
        adam.zero_grad()

    return step


def microseconds_per_step(step):
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - began) / STEPS


random = np.random.default_rng(0)
results = {}
for model, (batch, widths) in MODELS.items():
    data = random.standard_normal((batch, widths[0]), np.float32), random.integers(10, size=batch)
    steps = {"oarlock": oarlock_step(widths, *data), "PyTorch": torch_step(widths, *data)}
    samples = {name: [] for name in steps}
    for _ in range(1 + ROUNDS):
        for name, step in steps.items():
            samples[name].append(microseconds_per_step(step))
    # The first round compiles and loads the kernels.
    results[model] = {name: statistics.median(times[1:]) for name, times in samples.items()}
with open("result", "w") as file:
    json.dump(results, file)
