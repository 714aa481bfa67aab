"""The job of the recovery soak. It trains until a file named "enough" appears.

Each rank appends a line to `steps.RANK` for each step, with a digest of its weights and of the
loss, which depends on its own batch and its own dropout. A line without a digest marks a call of
`train`. A file named `raise.RANK` makes that rank raise, and `copy.RANK` kills it in the middle of
the next copy of the state.

Its arguments are the backend, the collectives' timeout, and optionally a number of steps.
"""

import contextlib
import hashlib
import os
import signal
import sys
import time

import numpy as np

import oarlock
from oarlock import train
from oarlock.train import nn

PAUSE = 0.005  # This leaves the cores to the other jobs of the soak.


def is_ordered(fault):
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{fault}.{os.environ['RANK']}")
        return True
    return False


class Tripwire:
    """A part of the state that lies between the others, and may kill the rank that copies it."""

    is_training = False

    def state_dict(self):
        self._trip()
        return {"ballast": np.ones(1 << 16)}

    def load_state_dict(self, state):
        self._trip()

    def _trip(self):
        if not self.is_training and is_ordered("copy"):
            os.kill(os.getpid(), signal.SIGKILL)


def main(backend, timeout, steps=None):
    rank = oarlock.ParallelEnv().rank
    samples = np.random.default_rng(0).normal(size=(100, 8)).astype("float32")
    inputs, labels = train.to_tensor(samples), train.to_tensor(samples[:, :4].argmax(1))
    train.seed(rank)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 4))
    adam = train.optimizer.Adam(0.001, parameters=model.parameters())
    sampler = train.io.DistributedBatchSampler(samples, 4, shuffle=True)
    tripwire = Tripwire()
    log = os.open(f"steps.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def run_steps(state):
        group = oarlock.init(backend, timeout=float(timeout))
        parallel = train.DataParallel(model)
        os.write(log, f"{state.step} {os.getpid()}\n".encode())
        while True:
            for batch in sampler:
                has_enough = os.path.exists("enough") or str(state.step) == str(steps)
                if group.all_reduce(np.array(int(has_enough)), "max"):
                    return
                if is_ordered("raise"):
                    raise KeyError("a bad batch")
                loss = nn.functional.cross_entropy(parallel(inputs[batch]), labels[batch])
                loss.backward()
                adam.step()
                adam.clear_grad()
                digest = hashlib.sha1(loss.numpy().tobytes())
                for weight in model.parameters():
                    digest.update(weight.numpy().tobytes())
                os.write(log, f"{state.step} {os.getpid()} {digest.hexdigest()}\n".encode())
                state.step += 1
                if steps is None:
                    time.sleep(PAUSE)

    def run(state):
        tripwire.is_training = True
        try:
            run_steps(state)
        finally:
            tripwire.is_training = False

    oarlock.recover(run, model=model, tripwire=tripwire, adam=adam, sampler=sampler, step=0)


if __name__ == "__main__":
    main(*sys.argv[1:])
