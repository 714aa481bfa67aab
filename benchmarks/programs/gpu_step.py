"""Count what one data-parallel training step asks of a simulated GPU.

The result has the numbers of kernel launches, uploads and waits.
"""

import json

import numpy as np
import simulated_gpu

import oarlock
from oarlock import train
from oarlock.train import nn

group = oarlock.init("nccl")
random = np.random.default_rng(0)
images = train.to_tensor(random.random((256, 64)), "float32")
labels = train.to_tensor(random.integers(10, size=256))
layers = nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10)
model = train.DataParallel(nn.Sequential(*layers))
adam = train.optimizer.AdamW(0.003, parameters=model.parameters())


def step():
    """Take the step of examples/digits_layers.py, but do not read the loss."""
    batch = random.integers(256, size=32).tolist()
    nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
    adam.step()
    adam.clear_grad()


for _ in range(3):  # The first steps load the kernels.
    step()
counts = simulated_gpu.count(step)
if group.rank == 0:
    with open("result", "w") as file:
        json.dump(counts, file)
