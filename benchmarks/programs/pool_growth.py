"""Make many calls and errors in a pool, and see how its processes grow. Then let it rest.

Usage: pool_growth.py CALLS ERRORS

The file `result` gets, for each process, the KiB and descriptors that it has gained, and the share
of a core that it uses at rest.
"""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import oarlock

REST = 5.0  # seconds


def fail_while_waited_for(array: np.ndarray) -> None:
    group = oarlock.init()
    if group.rank == 1:
        raise KeyError(len(array))
    group.barrier()


def work(pool: oarlock.Pool, calls: int, errors: int) -> None:
    for number in range(calls):
        assert pool.run(lambda value: value, number) == [number, number]
    for _ in range(errors):
        with contextlib.suppress(oarlock.RankFailed):
            pool.run(fail_while_waited_for, np.zeros(1 << 17))
    pool.run(lambda: oarlock.init().barrier())


def read(process: psutil.Process) -> np.ndarray:
    cpu_seconds = sum(process.cpu_times()[:2])
    return np.array([process.memory_info().rss >> 10, process.num_fds(), cpu_seconds])


def main() -> None:
    with oarlock.Pool(2, device="cpu") as pool:
        ranks = [psutil.Process(pid) for pid in pool.run(lambda: psutil.Process().pid)]
        processes = {"caller": psutil.Process(), "agent": ranks[0].parent()}
        processes |= {f"rank {number}": rank for number, rank in enumerate(ranks)}
        work(pool, 200, 50)
        before = {name: read(process) for name, process in processes.items()}
        work(pool, int(sys.argv[1]), int(sys.argv[2]))
        after = {name: read(process) for name, process in processes.items()}
        time.sleep(REST)
        result = {}
        for name, process in processes.items():
            memory, descriptors, _ = after[name] - before[name]
            result[name] = memory, descriptors, (read(process) - after[name])[2] / REST
    Path("result").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
