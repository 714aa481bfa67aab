"""random_interrupts.py BACKEND GENERATIONS SEED [KIND...]: interrupts any call at random moments.

Each generation has one of these plots. It ends when a rank drops its groups, and all ranks then
form them again, where they may be interrupted too.

- All ranks make calls of every kind, and any may be interrupted. Every value depends on the
  generation and on the step, so a call that paired with any other would show.
- All ranks repeat one call, and one is interrupted. Its next call must work, or fail at once.
- All ranks repeat one call, and one has a signal handler that calls oarlock.
"""

import concurrent.futures
import contextlib
import itertools
import os
import random
import sys

import numpy as np
from alarms import Alarm

import oarlock
from oarlock import train
from oarlock.kernels.generations import drop_groups, form_groups, job_registry

KINDS = sys.argv[4:] or (
    "all_reduce",
    "saved method",
    "barrier",
    "scatter",
    "task",
    "behind a task",
    "object",
    "message",
    "object message",
    "uneven",
    "split",
    "subgroup",
    "empty",
    "DataParallel",
    "backward",
)
LENGTHS = 1, 7, 300, 5000, 20_000

backend = sys.argv[1]
last_generation = int(sys.argv[2])
seed = sys.argv[3]
if "HOSTS" in os.environ:  # HOSTS=0,0,1 has the ranks behave as if they were on those hosts.
    os.environ["GROUP_RANK"] = os.environ["HOSTS"].split(",")[int(os.environ["RANK"])]
if backend == "mpi":
    # A rank that is held up for this long at the wrong moment cannot be freed from MPI's call, and
    # the usual quarter of a second is too little for a busy machine.
    from oarlock.kernels.backends import mpi

    assert hasattr(mpi, "_LAST_CHANCE")
    mpi._LAST_CHANCE = 2.0
world = oarlock.init(backend)
rank, size = world.rank, world.size
backwards = world.subgroup(reversed(range(size)))
saved_all_reduce = world.all_reduce
store = oarlock.Store()
alarm = Alarm(seed)
checked_values = 0


class Sum(train.nn.Layer):
    """Has weights of one size, so that their buckets could be mistaken for each other."""

    def __init__(self):
        super().__init__()
        self.parts = train.nn.LayerList([train.nn.Linear(4, 1, bias_attr=False) for _ in range(4)])

    def forward(self, x):
        return sum(part(x * index) for index, part in enumerate(self.parts)).sum()


model = train.DataParallel(Sum(), comm_buffer_size=1e-6, last_comm_buffer_size=1e-6)


def check(got, wanted):
    global checked_values
    assert np.all(np.equal(got, wanted)), (got, wanted)
    checked_values += 1


def check_step(number, kind, uses_new_group=True):
    """Make one of the KINDS of call. Its group and its length vary with the step's number."""
    group = (world, backwards)[number % 2]
    length = LENGTHS[number % len(LENGTHS)]
    ranks = np.arange(size)
    mine = np.full((size, length), number + group.rank)
    total = number * size + ranks.sum()
    after, before = (group.rank + 1) % size, (group.rank - 1) % size
    if kind == "all_reduce":
        check(group.all_reduce(mine), total)
    elif kind == "saved method":
        check(saved_all_reduce(np.array(number)), number * size)
    elif kind == "barrier":
        group.barrier()
    elif kind == "scatter":
        check(group.scatter(mine, 1), number + 1)
    elif kind == "task":
        task = group.all_reduce(mine, wait=False)
        task.add_done_callback(concurrent.futures.Future.done)
        check(task.wait(100), total)
    elif kind == "behind a task":
        task = group.all_gather(mine[0], wait=False)
        check(group.reduce_scatter(mine), total)
        check(task.wait().T, number + ranks)
    elif kind == "object":
        check(group.broadcast_object([number + group.rank] * length, 1), number + 1)
    elif kind == "message":
        sending = group.send(mine, after, wait=False)
        check(group.recv(np.empty_like(mine), before), number + before)
        sending.wait()
    elif kind == "object message":
        group.send_object(number + group.rank, after, tag=1)
        check(group.recv_object(before, tag=1), number + before)
    elif kind == "uneven":
        blocks = [mine[: 1 + peer] for peer in range(size)]
        out = [np.empty_like(mine[: 1 + group.rank]) for _ in range(size)]
        for peer, block in enumerate(group.all_to_all_v(blocks, out=out)):
            check(block, number + peer)
    elif kind in ("split", "subgroup"):
        if kind == "split":
            child = group.split(0)
        else:
            child = group.subgroup(range(size))
        if uses_new_group:
            check(child.all_to_all(mine).T, number + ranks)
    elif kind == "empty":
        check(group.empty(length).shape, length)
    elif kind == "DataParallel":
        layer = train.nn.Linear(2, 2)
        layer.weight.array[...] = number % 1000 + group.rank
        check(train.DataParallel(layer, group=group).parameters()[0].numpy(), number % 1000)
    else:
        model.clear_gradients()
        model(train.ones([1, 4]) * (number % 1000 + 2 * rank) * size).backward()
        for index, weight in enumerate(model.parameters()):
            check(weight.grad.numpy().round(), index * (number % 1000 + size - 1) * size)


def regroup():
    drop_groups("stopped")
    if alarm.random.random() < 0.5:
        oarlock.init(backend)
    else:
        form_groups()


def run_generation():
    """Return only from the last generation, in which no rank is interrupted."""
    global next_call, has_finished
    if alarm.random.random() < 0.3 / size:
        alarm.set(4000)
    regroup()
    alarm.clear()
    alarm.check()
    generation = job_registry().directory.generation
    first = 100_001 * generation
    if generation >= last_generation:
        for step, kind in enumerate(2 * KINDS):
            check_step(first + step, kind)
        has_finished = True
        return
    draws = random.Random(f"{seed} generation {generation}")  # All ranks draw the same.
    plot = draws.choice(["any rank", "next call", "next call", "handler"])
    if plot == "any rank":
        alarm.set(5000)
        for step in itertools.count():
            check_step(first + step, draws.choice(KINDS))
            alarm.check()
    kind = draws.choice(KINDS)

    def step():
        check_step(first, kind, uses_new_group=False)

    if draws.random() < 0.5:  # A generation's first call also opens connections.
        step()
    if rank == draws.randrange(size):
        events = alarm.random.choice([100, 500, 3000])
        if plot == "next call":
            next_call = step
            alarm.set(events)
        else:
            alarm.set(events, alarm.random.choice([use_store, leave, regroup_and_leave]))
    while not alarm.has_rung:
        step()
    alarm.check()
    step()


def use_store():
    store.set(f"beat {rank}", str(alarm.count))
    check(int(store.get(f"beat {rank}")), alarm.count)
    assert oarlock.init(backend) is world


def leave():
    drop_groups("was signalled")


def regroup_and_leave():
    """Do what a handler that saves a checkpoint does, and then return to the interrupted call."""
    with contextlib.suppress(oarlock.Error):  # Another rank may be interrupted as it regroups.
        regroup()
    leave()


for kind in KINDS:  # This does the imports, which an interrupt could leave half done.
    check_step(0, kind)
store.barrier()
has_finished = False
while not has_finished:
    next_call = None
    if alarm.run(run_generation, tolerated=oarlock.Error) and next_call:
        with contextlib.suppress(oarlock.Error):
            next_call()
store.barrier()
print(f"no wrong value among {checked_values}, with {alarm.count} interrupts")
