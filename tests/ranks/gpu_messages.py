"""A rank program: pending messages get through while the script loads kernels.

oarlock/kernels/backends/nccl/ordering.py explains how each of these could deadlock.
"""

import time

import cupy
import numpy as np
from gpu_tools import compiled_kernel, load_a_kernel

import oarlock
from oarlock.kernels.backends.nccl.communicator import Communicator

compiled_kernel()
group = oarlock.init("nccl", timeout=30)
other = group.subgroup(range(group.size))
rank, size = group.rank, group.size
SMALL, LARGE = 4, 1 << 16  # The first travels by way of the host, and the second by NCCL.


def arrive_late():
    """Rank 1 is still busy with earlier work, while rank 0 runs ahead."""
    group.barrier()
    if rank == 1:
        time.sleep(0.2)


def check(x, value):
    assert (cupy.asnumpy(x) == value).all(), (x, value)


def overtake(start, finish, collectives, wait):
    """Rank 0 starts a message and goes on, while rank 1 takes the message first."""
    arrays = [cupy.ones(4) for _ in collectives]
    arrive_late()
    message = None
    if rank == 0:
        message = start()
    if rank == 1:
        finish()
    results = [each.all_reduce(y, wait=wait) for each, y in zip(collectives, arrays, strict=True)]
    load_a_kernel()
    if not wait:
        for task in results:
            task.wait()
    for y in arrays:
        check(y, size)
    if message:
        message.wait()


def a_collective_overtakes_a_send(length, collectives, wait):
    x = cupy.full(length, rank + 5.0)
    overtake(lambda: group.send(x, 1, wait=False), lambda: group.recv(x, 0), collectives, wait)
    if rank < 2:
        check(x, 5)
    else:
        check(x, rank + 5)


def a_collective_overtakes_a_recv(room, wait):
    x = cupy.full(LARGE, 7.0)
    overtake(lambda: group.recv(room, 1, wait=False), lambda: group.send(x, 0), [group], wait)
    if rank == 0:
        check(room, 7)


def a_task_does_not_wait_for_the_peers():
    """Rank 1 reaches the all-reduce only after rank 0 has gone past it."""
    y = cupy.ones(2 * LARGE)[::2]
    room = cupy.empty(LARGE)
    note = np.ones(1)
    if rank == 0:
        receiving = group.recv(room, 1, wait=False)
        tasks = [group.all_reduce(y, wait=False), group.barrier(wait=False)]
        tasks.append(other.all_reduce(y[:0], wait=False))
        group.send(note, 1)
        for task in receiving, *tasks:
            task.result()
    else:
        if rank == 1:
            group.recv(note, 0)
            group.send(room, 0)
        group.all_reduce(y)
        group.barrier()
        other.all_reduce(y[:0])
    check(y, size)


def messages_cross():
    """The thread that launches each recv is made slow, so that the sends are launched first."""
    call_blocking = Communicator.call_blocking

    def slowly(self, step, monitor, *arguments):
        if monitor.title.startswith("recv"):
            time.sleep(0.02)
        call_blocking(self, step, monitor, *arguments)

    Communicator.call_blocking = slowly
    for step in range(10):
        x, room = cupy.full(LARGE, step + rank), cupy.empty(LARGE, int)
        tasks = [
            group.send(x, (rank + 1) % size, wait=False),
            group.recv(room, (rank - 1) % size, wait=False),
        ]
        while not all(task.done() for task in tasks):
            load_a_kernel()
            time.sleep(0.001)  # The messages' threads get a turn.
        check(tasks[1].result(), step + (rank - 1) % size)


for wait in True, False:
    for length in LARGE, SMALL:
        a_collective_overtakes_a_send(length, [group], wait)
    a_collective_overtakes_a_send(LARGE, [other, group, other], wait)
    for room in cupy.empty(LARGE), np.empty(LARGE):
        a_collective_overtakes_a_recv(room, wait)
a_task_does_not_wait_for_the_peers()
messages_cross()
print("no deadlock")
