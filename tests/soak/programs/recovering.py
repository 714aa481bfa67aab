"""Trains in `oarlock.recover`.

Each step has a digest of the weights and of the loss, which depends on the rank's own batch and its
own dropout. A file named `copy.RANK` kills that rank in the middle of the next copy of the state.
"""

import contextlib
import hashlib
import os
import signal

import calls
import numpy as np
import steps

import oarlock
from oarlock import train
from oarlock.train import nn


class Tripwire:
    """A part of the state that lies between the others, and may kill the rank that copies it."""

    is_training = False

    def state_dict(self):
        self._trip()
        return {"ballast": np.ones(1 << 16)}

    def load_state_dict(self, state):
        self._trip()

    def _trip(self):
        if not self.is_training:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"copy.{steps.rank()}")
                os.kill(os.getpid(), signal.SIGKILL)


calls.GROWTH = steps.SETTINGS["growth"]
samples = np.random.default_rng(0).normal(size=(100, 8)).astype("float32")
inputs, labels = train.to_tensor(samples), train.to_tensor(samples[:, :4].argmax(1))
train.seed(steps.rank())
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4))
adam = train.optimizer.Adam(0.001, parameters=model.parameters())
sampler = train.io.DistributedBatchSampler(samples, 4, shuffle=True)
tripwire = Tripwire()


def run_steps(state):
    group = oarlock.init(steps.SETTINGS["backend"], steps.LONG)
    parallel = train.DataParallel(model)
    steps.begin()
    while True:
        for batch in sampler:
            if steps.next_order_in(group).name == "enough":
                return
            if state.step > steps.SETTINGS.get("last_step", state.step):
                return
            function = calls.ALL[state.step % len(calls.ALL)]
            steps.check(function(group, state.step), f"{function.__name__} in step {state.step}")
            loss = nn.functional.cross_entropy(parallel(inputs[batch]), labels[batch])
            loss.backward()
            adam.step()
            adam.clear_grad()
            digest = hashlib.sha1(loss.numpy().tobytes())
            for weight in model.parameters():
                digest.update(weight.numpy().tobytes())
            state.total += state.step
            steps.check(2 * state.total == state.step * (state.step + 1), f"step {state.step}")
            steps.finish(state.step, digest.hexdigest())
            state.step += 1


def run(state):
    tripwire.is_training = True
    try:
        run_steps(state)
    finally:
        tripwire.is_training = False


oarlock.recover(run, model=model, tripwire=tripwire, adam=adam, sampler=sampler, total=0, step=0)
