"""Averages plain arrays in place inside `oarlock.recover`, while ranks kill themselves.

Usage: recovering_arrays.py numpy|cupy. The job needs --max-restarts 3. Every rank checks its result
against a run that it works out alone.
"""

import importlib
import os
import signal
import sys

import numpy as np

import oarlock

xp = importlib.import_module(sys.argv[1])
STEPS = 12
group = oarlock.init()
# The large array is one that is copied only once a call has been seen to follow its change.
weights = {"small": xp.zeros(4), "large": xp.zeros(100_000)}
totals = []
random = np.random.default_rng(0)


def may_fail(rank, step, now):
    if (group.rank, now) == (rank, step) and not os.path.exists(f"fault-{step}"):
        open(f"fault-{step}", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)


def train(state):
    print(f"pid {os.getpid()} goes on from step {state.step}")
    while state.step < STEPS:
        state.scale += 1
        totals.append(int(random.integers(100)))
        may_fail(0, 4, state.step)
        for each in weights.values():
            each += group.rank * state.scale + totals[-1]
            group.all_reduce(each, "max")
        may_fail(1, 8, state.step)
        state.step += 1
    may_fail(0, STEPS, state.step)
    return state.scale


assert (
    oarlock.recover(train, weights=weights, totals=totals, random=random, scale=0, step=0) == STEPS
)
again = np.random.default_rng(0)
assert totals == [again.integers(100) for _ in range(STEPS)]
expected = (group.size - 1) * sum(range(STEPS + 1)) + sum(totals)
assert all((each == expected).all() for each in weights.values())
print("recovered with the right values")
