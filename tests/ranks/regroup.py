"""regroup.py BACKEND: the ranks drop their groups, and form them anew.

Each scenario puts the ranks out of step in one way. Afterwards every group must work again, with
the right values. The program needs at least two ranks.
"""

import gc
import itertools
import os
import signal
import sys
import threading
import weakref

import numpy as np

import oarlock
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.generations import drop_groups, form_groups
from oarlock.kernels.peers.directory import PeerDirectory
from oarlock.kernels.peers.monitor import CallMonitor

PATIENCE = 120  # No wait should come near this many seconds.
LARGE = 1 << 21  # No transport buffers this many float64 values.

backend = sys.argv[1]
if "HOSTS" in os.environ:  # HOSTS=0,0,1 has the ranks behave as if they were on those hosts.
    os.environ["GROUP_RANK"] = os.environ["HOSTS"].split(",")[int(os.environ["RANK"])]
world = oarlock.init(backend, timeout=PATIENCE)
rank, size = world.rank, world.size
backwards = world.subgroup(reversed(range(size)))
halves = world.split(rank % 2)
saved_all_reduce = world.all_reduce
shared = world.empty(1000)
store = oarlock.Store(PATIENCE)
meetings = itertools.count()
values = itertools.count(1)

ON_GPU = world.backend == "nccl"
xp = np
if ON_GPU:
    import cupy as xp


def meet():
    """Wait for all ranks by way of the store's keys, which belong to no generation."""
    number = next(meetings)
    store.set(f"{number} {rank}", "")
    for other in range(size):
        store.get(f"{number} {other}")


def fails(kind, words, call, *arguments):
    try:
        call(*arguments)
    except kind as error:
        message = str(error)
    else:
        raise AssertionError(f"{call} did not raise {kind}")
    assert words in message, message


def when_waiting(action):
    """Call `action` once, as soon as any call on this rank has had to wait for another rank."""
    tick = CallMonitor.tick
    once = threading.Lock()

    def first_tick(*arguments, **options):
        CallMonitor.tick = tick
        if once.acquire(blocking=False):
            action()
        tick(*arguments, **options)

    CallMonitor.tick = first_tick


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def waiting_call(group=world):
    """Make a collective that waits for its peers. On a GPU, a group's first all-to-all does."""
    if ON_GPU:
        return group.all_to_all(xp.ones(group.size))
    return group.all_reduce(np.ones(4))


def check_groups():
    """The values are new each time, so anything left over from an earlier call would show."""
    value = next(values)
    assert oarlock.init(backend) is world
    for group in world, backwards, halves, world.split(0), world.subgroup(range(size)):
        total = value * group.size + sum(group.ranks)
        assert group.all_reduce(xp.full(4, value + rank)).tolist() == [total] * 4
        assert group.all_gather_object(rank, wait=False).wait() == list(group.ranks)
    assert saved_all_reduce(xp.full(1, value)).item() == value * size
    shared[...] = value
    assert (world.all_reduce(shared) == value * size).all()
    for length in 1, 1 << 14:
        sending = world.send(xp.full(length, value + rank), (rank + 1) % size, wait=False)
        arrived = world.recv(xp.empty(length, int), (rank - 1) % size)
        assert arrived[-1].item() == value + (rank - 1) % size
        sending.wait()


def an_abandoned_call_pairs_with_no_later_one():
    if rank == 0:
        when_waiting(interrupt)
        fails(KeyboardInterrupt, "", waiting_call)
    meet()
    if rank > 0:
        x = xp.ones(4)
        fails(oarlock.PeerLost, "gave up on an earlier call", world.all_reduce, x)
        assert x.tolist() == [1] * 4
    assert backwards.all_reduce(np.ones(1)) == size  # Other groups are not affected.
    meet()


def a_call_that_was_queued_behind_a_task_is_abandoned_too():
    """Such a call runs on the queue's thread, while the interrupt comes to the caller's."""
    if rank == 0:
        task = world.barrier(wait=False)
        task.add_done_callback(lambda _: when_waiting(interrupt))
        submit = world._state.queue.submit

        def submit_and_release_peers(*arguments):
            queued = submit(*arguments)
            store.set("queued", "")
            return queued

        world._state.queue.submit = submit_and_release_peers
        fails(KeyboardInterrupt, "", world.all_reduce, np.ones(4))
    else:
        store.get("queued")
        world.barrier()
    meet()
    if rank > 0:
        fails(oarlock.PeerLost, "gave up on an earlier call", world.all_reduce, np.ones(4))
    meet()


def one_rank_raises():
    """The other ranks are waiting in collectives and messages, on several groups."""
    if rank > 0:
        tasks = [backwards.barrier(wait=False), world.recv(np.empty(1), 0, wait=False)]
        tasks.append(world.send(np.ones(LARGE), 0, wait=False))
        tasks.append(world.subgroup([0, rank], wait=False))
    meet()
    if rank == 0:
        drop_groups("raised ValueError")
        fails(GroupDropped, "rank 0 raised ValueError", waiting_call)
        fails(GroupDropped, "rank 0 raised ValueError", saved_all_reduce, np.ones(1))
        fails(GroupDropped, "rank 0 raised ValueError", world.send, np.ones(1), 1)
    else:
        for task in tasks:
            fails(oarlock.PeerLost, "rank ", task.wait)
        fails(oarlock.PeerLost, "rank 0 raised ValueError", waiting_call)


def the_others_wait_in_a_collective():
    """On a GPU they are reading its result, and the error reaches them there."""

    def reduce_and_read():
        return [world.all_reduce(xp.ones(4)).tolist() for _ in range(2)]

    if rank == 0:
        for other in range(1, size):
            store.get(f"waiting {other}")
        drop_groups("was stopped")
    else:
        when_waiting(lambda: store.set(f"waiting {rank}", ""))
        fails(oarlock.PeerLost, "rank 0 was stopped", reduce_and_read)


def all_ranks_are_interrupted():
    """Each waits for something else, so that all are sure to be waiting."""
    when_waiting(interrupt)
    if rank == 0:
        fails(KeyboardInterrupt, "", waiting_call)
    else:
        fails(KeyboardInterrupt, "", world.recv, np.empty(1), 0)
    meet()


def a_call_times_out():
    if rank == 0:
        oarlock.init(backend, timeout=0.1)
        fails(oarlock.CollectiveTimeout, "did not arrive", waiting_call)
        fails(oarlock.CollectiveTimeout, "did not arrive", world.subgroup, range(size))
        oarlock.init(backend, timeout=PATIENCE)
    meet()


def the_ranks_disagree():
    fails(oarlock.CollectiveMismatch, "different", world.all_to_all, xp.ones(size * (1 + rank)))
    world.send(np.array(-1), (rank + 1) % size)  # Nobody receives this before the groups are new.
    meet()


def another_thread_drops_the_groups():
    if rank == 0:
        tasks = [backwards.barrier(wait=False) for _ in range(3)]
        tasks += [world.recv(np.empty(1), peer, wait=False) for peer in (0, 1)]
        dropper = threading.Thread(target=drop_groups, args=["was stopped"])
        when_waiting(dropper.start)
        fails(GroupDropped, "rank 0 was stopped", world.all_reduce, np.ones(4))
        for task in tasks:
            fails(GroupDropped, "rank 0 was stopped", task.wait)
        dropper.join()
    meet()
    if rank > 0:
        fails(oarlock.PeerLost, "rank 0 was stopped", world.all_reduce, np.ones(4))


def forming_is_interrupted():
    """Rank 0 has met the others at the store, and is interrupted before it connects its groups."""
    connect = PeerDirectory.connect

    def connect_and_interrupt(*arguments):
        PeerDirectory.connect = connect
        connect(*arguments)
        raise KeyboardInterrupt  # A signal would come here only after a long wait.

    def form_and_call():
        form_groups()
        world.barrier()

    drop_groups("is about to be interrupted")
    if rank == 0:
        PeerDirectory.connect = connect_and_interrupt
        fails(KeyboardInterrupt, "", form_groups)
    else:
        fails(oarlock.PeerLost, "rank 0 could not form its groups", form_and_call)


def a_member_has_freed_a_group():
    forgotten = world.subgroup(range(size))
    meet()
    if rank == 0:
        drop_groups("is about to free a group")
        freed = weakref.ref(forgotten)
        del forgotten
        # One collection may not do, as the dropped generation's threads are still ending.
        while freed() is not None:
            gc.collect()
    form_groups()
    if rank > 0:
        fails(oarlock.PeerLost, "rank 0 does not have this group", forgotten.barrier)
        sending = forgotten.send(np.array(rank), size - rank, wait=False)
        assert forgotten.recv(np.array(0), size - rank) == size - rank
        sending.wait()
    check_groups()
    meet()


def a_send_is_abandoned():
    if rank == 0:
        when_waiting(interrupt)
        fails(KeyboardInterrupt, "", world.send, xp.ones(LARGE), 1)
    meet()
    if rank == 1:
        message = "rank 0 gave up in the middle of a message"
        fails(oarlock.PeerLost, message, world.recv, xp.empty(LARGE), 0)
    meet()


SCENARIOS = [
    an_abandoned_call_pairs_with_no_later_one,
    a_call_that_was_queued_behind_a_task_is_abandoned_too,
    one_rank_raises,
    the_others_wait_in_a_collective,
    all_ranks_are_interrupted,
    a_call_times_out,
    the_ranks_disagree,
    another_thread_drops_the_groups,
    forming_is_interrupted,
    a_member_has_freed_a_group,
    a_send_is_abandoned,
]

check_groups()
for scenario in SCENARIOS:
    meet()
    scenario()
    drop_groups(f"finished {scenario.__name__}")
    form_groups()
    check_groups()
print("regrouped on", world.backend)
