"""random_interrupts.py BACKEND GENERATIONS SEED: interrupts at random moments give no wrong value.

Each rank makes calls of every kind until it is interrupted or gets an error. It then drops its
groups and forms them again, where it may be interrupted too. Every value depends on the generation
and on the step, so a call that paired with any other would show.
"""

import itertools
import os
import random
import signal
import sys

import numpy as np

import oarlock
from oarlock.kernels.generations import drop_groups, form_groups, job_registry

KINDS = (
    "all_reduce",
    "saved method",
    "behind a task",
    "object",
    "message",
    "uneven",
    "split",
    "subgroup",
)
LENGTHS = 1, 7, 300, 5000, 20_000

backend = sys.argv[1]
last_generation = int(sys.argv[2])
if "HOSTS" in os.environ:  # HOSTS=0,0,1 has the ranks behave as if they were on those hosts.
    os.environ["GROUP_RANK"] = os.environ["HOSTS"].split(",")[int(os.environ["RANK"])]
world = oarlock.init(backend, timeout=60)
rank, size = world.rank, world.size
backwards = world.subgroup(reversed(range(size)))
saved_all_reduce = world.all_reduce
moments = random.Random(f"{sys.argv[3]} {rank}")
interrupts = 0
checked_values = 0


def check(got, wanted):
    global checked_values
    assert np.all(np.equal(got, wanted)), (got, wanted)
    checked_values += 1


def check_step(number, kind):
    """Make one of the KINDS of call. Its group and its length vary with the step's number."""
    group = (world, backwards)[number % 2]
    length = LENGTHS[number % len(LENGTHS)]
    ranks = np.arange(size)
    mine = np.full((size, length), number + group.rank)
    total = number * size + ranks.sum()
    if kind == "all_reduce":
        check(group.all_reduce(mine), total)
    elif kind == "saved method":
        check(saved_all_reduce(np.array(number)), number * size)
    elif kind == "behind a task":
        task = group.all_gather(mine[0], wait=False)
        check(group.reduce_scatter(mine), total)
        check(task.wait().T, number + ranks)
    elif kind == "object":
        check(group.broadcast_object([number + group.rank] * length, 1), number + 1)
    elif kind == "message":
        sending = group.send(mine, (group.rank + 1) % size, wait=False)
        before = (group.rank - 1) % size
        check(group.recv(np.empty_like(mine), before), number + before)
        sending.wait()
    elif kind == "uneven":
        blocks = [mine[: 1 + peer] for peer in range(size)]
        out = [np.empty_like(mine[: 1 + group.rank]) for _ in range(size)]
        for peer, block in enumerate(group._all_to_all_v(blocks, out=out)):
            check(block, number + peer)
    elif kind == "split":
        check(group.split(0).all_reduce(mine), total)
    else:
        check(group.subgroup(range(size)).all_to_all(mine).T, number + ranks)


def set_timer():
    # The timer repeats, because Python ignores an exception that is raised in a finaliser.
    signal.setitimer(signal.ITIMER_REAL, moments.expovariate(30 / size) + 1e-6, 0.1)


def run_generation():
    """Return only from the last generation, in which no rank is interrupted."""
    signal.setitimer(signal.ITIMER_REAL, 0)
    if moments.random() < 0.5 / size:
        set_timer()
    drop_groups("stopped")
    form_groups()
    generation = job_registry().directory.generation
    steps = itertools.count()
    if generation >= last_generation:
        signal.setitimer(signal.ITIMER_REAL, 0)
        steps = range(20)
    else:
        set_timer()
    kinds = random.Random(f"{sys.argv[3]} generation {generation}")  # All ranks draw the same.
    for step in steps:
        check_step(100_001 * generation + step, kinds.choice(KINDS))


def interrupt(_, frame):
    global interrupts
    while frame is not None:
        if frame.f_code is run_generation.__code__:
            interrupts += 1
            raise KeyboardInterrupt
        frame = frame.f_back


for kind in KINDS:  # This does the imports, which an interrupt could leave half done.
    check_step(0, kind)
signal.signal(signal.SIGALRM, interrupt)
oarlock.Store().set(f"ready {rank}", "")
for other in range(size):
    oarlock.Store().get(f"ready {other}")
while True:
    interrupts_before = interrupts
    try:
        run_generation()
        break
    except (KeyboardInterrupt, oarlock.PeerLost):
        pass
    except RuntimeError:
        # Python's own locks and conditions raise this if an interrupt lands inside them.
        if interrupts == interrupts_before:
            raise
print(f"no wrong value among {checked_values}, with {interrupts} interrupts")
