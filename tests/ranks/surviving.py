"""The smallest job that outlives its attempts. It counts steps, and does as its `fault` says."""

import os
import time

import numpy as np

import oarlock
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.generations import drop_groups
from oarlock.recovery.survivor import Survivor, is_effect


def count(steps, fault, shares_state=True, refusal=""):
    """Return the size of each step's group. `fault(step)` is called before each step."""
    global survivor
    survivor = Survivor.offer(lambda reason: drop_groups("was told to"), shares_state)
    sizes = None
    try:
        while True:
            try:
                group = oarlock.init(timeout=600)
                sizes = max(filter(None, group.all_gather_object(sizes)), key=len, default=[])
                survivor.resumed(len(sizes))
                while len(sizes) < steps:
                    fault(len(sizes))
                    sizes.append(int(group.all_reduce(np.ones(1))[0]))
                group.barrier()
                return sizes
            except Exception as error:
                if not is_effect(error):
                    raise
                drop_groups("has lost a peer")
                step = None if sizes is None else len(sizes)
                if not survivor.wait(error, step, refusal):
                    raise
    finally:
        survivor.close()


def pause():
    """Wait until the attempt ends, in a way that also works for a rank that is alone."""
    while not survivor.is_told:
        time.sleep(0.01)
    raise GroupDropped("the attempt is ending")


def place():
    return int(os.environ["OARLOCK_ATTEMPT"]), int(os.environ["RANK"])
