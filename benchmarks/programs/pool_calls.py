"""Start two workers, and time the first answer, an empty call, and a call with a 100 MB array.

Usage: pool_calls.py oarlock|ipyparallel

The file `result` gets the three times, in seconds. Importing either library is not timed.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def nothing() -> None:
    pass


def last_item(array: Any) -> int:
    return int(array[-1])


def median_time(call: Callable[[], object], times: int) -> float:
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def measure(run: Callable[..., Any], began: float) -> None:
    assert run(nothing) == [None, None]
    start = time.perf_counter() - began
    empty = median_time(lambda: run(nothing), 200)
    array = np.ones(100_000_000, np.uint8)
    assert run(last_item, array) == [1, 1]
    large = median_time(lambda: run(last_item, array), 3)
    Path("result").write_text(json.dumps({"start": start, "empty": empty, "large": large}))


def with_oarlock() -> None:
    from oarlock import Pool

    began = time.perf_counter()
    with Pool(2, device="cpu") as pool:
        measure(pool.run, began)


def with_ipyparallel() -> None:
    import ipyparallel

    began = time.perf_counter()
    # By default it pauses for a second, and admits an engine only at a heartbeat, 3 s apart.
    cluster = ipyparallel.Cluster(
        n=2, delay=0, controller_args=["--HeartMonitor.period=100"], profile_dir="profile"
    )
    with cluster as client:
        measure(client[:].apply_sync, began)


if __name__ == "__main__":
    {"oarlock": with_oarlock, "ipyparallel": with_ipyparallel}[sys.argv[1]]()
