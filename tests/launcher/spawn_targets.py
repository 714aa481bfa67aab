"""Functions and exceptions that test_spawn.py sends to its ranks.

A rank imports the module of each function that it is sent. This module is much quicker to import
than a test file, which needs pytest.
"""

import os
import select
import threading

import oarlock


def rank():
    return oarlock.ParallelEnv().rank


def await_gate(name):
    """Block until the sandbox's gate is open."""
    select.select([os.open(f"gate-{name}", os.O_RDWR)], [], [])


def open_gate(name):
    os.write(os.open(f"gate-{name}", os.O_RDWR), b".")


def total(value):
    """Return the sum of `value + rank` over all ranks."""
    import numpy as np

    return oarlock.init().all_reduce(np.array(value + rank())).item()


class NeedsTwo(Exception):
    """Plain pickling fails for this exception: it needs two arguments, and holds a lock."""

    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")
        self.step = step
        self.lock = threading.Lock()


class Reworded(Exception):
    """Plain pickling would turn this exception's message into "bad bad ..."."""

    def __init__(self, name):
        super().__init__(f"bad {name}")
