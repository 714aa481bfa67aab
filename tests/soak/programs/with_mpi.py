"""Makes collectives with mpi4py, and notes which files in /dev/shm the MPI has mapped."""

import itertools
import re
import time
from pathlib import Path

import steps
from mpi4py import MPI

world = MPI.COMM_WORLD


def broadcast(value):
    """MPI spins while it waits, so the ranks first wait for each other in a way that does not."""
    arrival = world.Ibarrier()
    while not arrival.Test():
        time.sleep(0.003)
    return world.bcast(value)


with open("mapped", "a") as file:
    file.writelines(re.findall(r"/dev/shm/\S+\n", Path("/proc/self/maps").read_text()))
steps.begin()
for step in itertools.count():
    order = steps.next_order(broadcast)
    if order.name == "enough":
        break
    if order.name == "abort" and world.rank == order.culprit:
        world.Abort(7)
        time.sleep(steps.LONG)  # MPICH's call returns.
    got = world.allgather(step + world.rank)
    steps.check(got == [step + rank for rank in range(world.size)], f"step {step}")
    steps.finish(step)
