"""Collectives of every kind, each of which is checked. The soak runs this in two ways.

mixed.py COUNT BACKEND    makes that many calls, and checks that nothing grows
mixed.py BACKEND TIMEOUT  makes calls and saves checkpoints, while the soak injects faults
"""

import gc
import os
import select
import sys
from pathlib import Path

import numpy as np

import oarlock

LENGTHS = 1, 7, 300, 2, 5000, 16, 40, 3


def eight_calls(group, step):
    """Say whether all calls gave the right values. They depend on the step, so stale ones show."""
    rank, size = group.rank, group.size
    length = LENGTHS[step % 8]
    if step % 997 == 4:
        length *= 100
    ranks = np.arange(size)
    root = step % size
    wait = step % 50 > 0

    def mine(rows=1):
        return np.full((rows, length), step + rank, float)

    def done(result):
        if wait:
            return result
        return result.wait()

    total = step * size + ranks.sum()
    after_reduce = step + rank
    if rank == root:
        after_reduce = total
    results = [
        (done(group.all_reduce(mine(), wait=wait)), total),
        (group.all_reduce(mine(), "max"), step + size - 1),
        (group.broadcast(mine(), root), step + root),
        (done(group.all_gather(mine(), wait=wait)).T, step + ranks),
        (group.reduce_scatter(mine(size)), total),
        (group.all_to_all(mine(size)).T, step + ranks),
        (group.reduce(mine(), root), after_reduce),
        (group.scatter(mine(size), root), step + root),
    ]
    if step % 100 == 0:
        sending = group.send(mine(), (rank + 1) % size, wait=False)
        results.append((group.recv(mine(), (rank - 1) % size), step + (rank - 1) % size))
        results.append((np.array(group.all_gather_object(step + rank)), step + ranks))
        sending.wait()
    if step % 1000 == 0:
        results.append((group.split(0).all_reduce(mine()), total))
    return all((got == wanted).all() for got, wanted in results)


def under_faults(backend, timeout):
    """Make calls and save checkpoints until gate a opens."""
    from oarlock import train

    group = oarlock.init(backend, timeout)
    layer = train.nn.Linear(99, 99)
    gate = os.open("gate-a", os.O_RDWR)
    checkpoint = train.Checkpoint("checkpoint", layer=layer)
    for step in range(10**9):
        if not eight_calls(group, step):
            Path("wrong").write_text(f"step {step} on rank {group.rank}")
        print("step", step)
        if step % 5 == 0:
            layer.weight.set_value(np.full((99, 99), step, "float32"))
            checkpoint.save(step=step)
            Path("saved").touch()
        open_gates, _, _ = select.select([gate], [], [], 0.002)
        if group.all_reduce(np.array(len(open_gates))):
            return


def endure(count, backend):
    import psutil

    group = oarlock.init(backend)
    process = psutil.Process()
    steps = count // 8
    marks = []
    for step in range(steps):
        assert eight_calls(group, step), f"a wrong value in step {step}"
        if step in (steps // 10, steps - 1):
            gc.collect()  # This frees the subgroups.
            marks.append((process.memory_info().rss >> 10, process.num_fds()))
    (memory, files), (memory_after, files_after) = marks
    print(f"{count:,} collectives on {backend}; after the first tenth and at the end:", end=" ")
    print(f"{memory:,} and {memory_after:,} KiB, {files} and {files_after} descriptors")
    assert memory_after - memory < 8192
    assert files_after <= files


if __name__ == "__main__":
    if sys.argv[1].isdecimal():
        endure(int(sys.argv[1]), sys.argv[2])
    else:
        under_faults(sys.argv[1], float(sys.argv[2]))
