"""Collectives of every kind, each checked: mixed.py COUNT BACKEND, or as a job under faults."""

import os
import select
import sys
from pathlib import Path

import numpy as np

import oarlock

LENGTHS = 1, 7, 300, 2, 5000, 16, 40, 3


def eight_calls(group, step):
    """False if any gave a wrong value. Each depends on the step, so a stale one would show."""
    rank, size, length = group.rank, group.size, LENGTHS[step % 8] * (1 + 99 * (step % 997 == 4))
    ranks, root, wait = np.arange(size), step % size, step % 50 > 0

    def mine(rows=1):
        return np.full((rows, length), step + rank, float)

    def done(result):
        return result if wait else result.wait()

    total = step * size + ranks.sum()
    results = [
        (done(group.all_reduce(mine(), wait=wait)), total),
        (group.all_reduce(mine(), "max"), step + size - 1),
        (group.broadcast(mine(), root), step + root),
        (done(group.all_gather(mine(), wait=wait)).T, step + ranks),
        (group.reduce_scatter(mine(size)), total),
        (group.all_to_all(mine(size)).T, step + ranks),
        (group.reduce(mine(), root), total if rank == root else step + rank),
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
    """Until gate a opens."""
    from oarlock import train

    group, layer, gate = (
        oarlock.init(backend, timeout),
        train.nn.Linear(99, 99),
        os.open("gate-a", os.O_RDWR),
    )
    checkpoint = train.Checkpoint("checkpoint", layer=layer)
    for step in range(10**9):
        if not eight_calls(group, step):
            Path("wrong").write_text(f"step {step} on rank {group.rank}")
        print("step", step)
        if step % 5 == 0:
            layer.weight.set_value(np.full((99, 99), step, "float32"))
            checkpoint.save(step=step)
            Path("saved").touch()
        if group.all_reduce(np.array(len(select.select([gate], [], [], 0.002)[0]))):
            return


def endure(count, backend):
    import psutil

    group, process, steps, marks = oarlock.init(backend), psutil.Process(), count // 8, []
    for step in range(steps):
        assert eight_calls(group, step), f"a wrong value in step {step}"
        if step in (steps // 10, steps - 1):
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
