"""What the tests of `oarlock.recover` put before their scripts."""

import importlib.util
import textwrap

import pytest
from harness import ROOT

RANKS = ROOT / "tests" / "ranks"
FLAGS = "--max-restarts=9", "--preload=numpy"

# `fail_once(1, name)` kills rank 1 the first time that any process comes there with this name.
PRELUDE = """
import numpy as np, oarlock
def fail_once(which, name="fault"):
    if rank == which and not os.path.exists(name):
        open(name, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
def train(state):
    group = oarlock.init()
    print("from", state.step)
    while state.step < 6:
        if state.step == 3:
            fail_once(1)
        step(state, group)
        state.step += 1
def step(state, group):
    state.w += group.all_reduce(np.ones(1))
"""


def run(sandbox, source, *flags, **options):
    return sandbox.run(PRELUDE + textwrap.dedent(source), *(flags or FLAGS), **options)


def needs(name):
    return pytest.mark.skipif(not importlib.util.find_spec(name), reason="run make test-all")
