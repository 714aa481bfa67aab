"""Train a small model while one of the ranks kills itself. The others keep their state.

    oarlock launch -n 3 --max-restarts 1 examples/recover.py

With --unbroken no rank is killed, and the job ends with the very same weights.
"""

import hashlib
import os
import signal
import sys
from typing import Any

import numpy as np

import oarlock
from oarlock import train
from oarlock.train import nn

STEPS = 200

place = oarlock.ParallelEnv()
inputs = np.random.default_rng(0).uniform(-3, 3, (960, 1)).astype("float32")
targets = np.sin(inputs)

# All that holds state is made before `recover`, so that a new rank has it too.
train.seed(place.rank)
model = nn.Sequential(nn.Linear(1, 64), nn.ReLU(), nn.Dropout(0.02), nn.Linear(64, 1))
adam = train.optimizer.Adam(0.02, parameters=model.parameters())
sampler = train.io.DistributedBatchSampler(inputs, 32, shuffle=True)


def fit(state: Any) -> None:
    """This is called again after each loss, with the state of the last finished step."""
    group = oarlock.init()
    parallel = train.DataParallel(model)
    print(f"process {os.getpid()} starts at step {state.step}")
    is_doomed = group.rank == group.size - 1 and place.attempt == 0 and "--unbroken" not in sys.argv
    while state.step < STEPS:
        for batch in sampler:
            errors = parallel(train.to_tensor(inputs[batch])) - train.to_tensor(targets[batch])
            if is_doomed and state.step == 77:
                os.kill(os.getpid(), signal.SIGKILL)
            train.square(errors).mean().backward()
            adam.step()
            adam.clear_grad()
            state.step += 1


oarlock.recover(fit, model=model, adam=adam, sampler=sampler, step=0)
if place.rank == 0:
    model.eval()
    error = np.abs(model(train.to_tensor(inputs)).numpy() - targets).mean()
    weights = b"".join(each.numpy().tobytes() for each in model.parameters())
    print(f"mean error {error:.3f}, weights {hashlib.sha256(weights).hexdigest()[:12]}")
