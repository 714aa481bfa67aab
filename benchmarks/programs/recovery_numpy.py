"""Trains a linear model on NumPy. Usage: recovery_numpy.py kill|cost

With `kill`, rank 1 is killed once, and two stamps mark that moment and the next finished step.
With `cost`, the result is the seconds of a step, and of the part of it that `recover` adds.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

import oarlock

KILLS = sys.argv[1] == "kill"
STEPS = 60 if KILLS else 1000


def train(state: Any) -> None:
    group = oarlock.init()
    x = np.random.default_rng(group.rank).random((256, 784), np.float32)
    first_step = state.step
    in_commits = 0.0
    began = time.monotonic()
    while state.step < STEPS:
        if KILLS and (group.rank, first_step, state.step) == (1, 0, 50):
            Path("stamp-kill").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = x.T @ (x @ state.weights - 1) / x.size
        state.weights -= 0.01 * group.all_reduce(gradient, "avg")
        before = time.monotonic()
        state.step += 1
        in_commits += time.monotonic() - before
        if first_step and state.step == first_step + 1:
            Path(f"stamp-{group.rank}").write_text(str(time.monotonic()))
    if group.rank == 0:
        Path("result").write_text(
            json.dumps([(time.monotonic() - began) / STEPS, in_commits / STEPS])
        )


oarlock.recover(train, weights=np.zeros((784, 256), np.float32), step=0)
