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
from mixed import eight_calls

import oarlock
from oarlock.kernels.generations import drop_groups, form_groups, job_registry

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
checked_steps = 0


def check_step(number):
    """Check a mix of calls. Multiples of 50 do not wait, and multiples of 100 add messages."""
    assert eight_calls(world, number)
    assert eight_calls(backwards, 50 * number)
    assert saved_all_reduce(np.array(number)) == number * size
    blocks = [np.full(1 + 9000 * peer, number + rank) for peer in range(size)]
    out = [np.empty(1 + 9000 * rank, int) for _ in range(size)]
    for peer, block in enumerate(world._all_to_all_v(blocks, out=out)):
        assert (block == number + peer).all()


def set_timer():
    # The timer repeats, because Python ignores an exception that is raised in a finaliser.
    signal.setitimer(signal.ITIMER_REAL, moments.expovariate(50 / size) + 1e-6, 0.1)


def run_generation():
    """Return only from the last generation, in which no rank is interrupted."""
    global checked_steps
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
    for step in steps:
        check_step(100_000 * generation + step)
        checked_steps += 1


def interrupt(_, frame):
    global interrupts
    while frame is not None:
        if frame.f_code is run_generation.__code__:
            interrupts += 1
            raise KeyboardInterrupt
        frame = frame.f_back


check_step(0)  # This does the imports, which an interrupt could leave half done.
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
print(f"no wrong value in {checked_steps} steps, with {interrupts} interrupts")
