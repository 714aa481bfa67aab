"""Starts processes that may run only on certain CPUs."""

import contextlib
import os
from collections.abc import Collection, Iterator


@contextlib.contextmanager
def inherited(cpus: Collection[int]) -> Iterator[None]:
    """Bind the processes that this thread starts in the block, unless `cpus` is empty.

    A process that was bound only after its start might already have threads and memory elsewhere.
    """
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
