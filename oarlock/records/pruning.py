"""Removes the oldest records when there are too many, or when they take too much room.

Several jobs may do this at once, on several hosts, so every step allows for a record that has just
gone. The record of a running job is never removed.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable

from oarlock.records import folders, liveness
from oarlock.records.events import LaterFormat
from oarlock.records.record import open_record

MOST_JOBS = 1000
MOST_BYTES = 2 * 10**9
# Adding up all sizes takes too long for every job to do. Only a job whose own record grows past
# this size does it, so smaller records can exceed the total by at most MOST_JOBS times as much.
SMALL_RECORD = 100_000
ROOM_AHEAD = 64 << 20  # A larger record makes room for so many more bytes at a time.


def limit_count(root: str) -> None:
    # The records that several hosts keep of one job count as one together.
    _remove_oldest(root, MOST_JOBS, lambda path: 1 / folders.hosts_of(path))


def make_room(root: str, size: int) -> None:
    """Remove records until so many more bytes fit."""
    _remove_oldest(root, MOST_BYTES - size, _size_of)


def _remove_oldest(root: str, most: float, weigh: Callable[[str], float]) -> None:
    weights = {path: weigh(path) for path in folders.list_all(root)}
    total = sum(weights.values())
    for path, weight in weights.items():
        if round(total, 6) <= most:
            return
        if not _may_be_in_use(path):
            shutil.rmtree(path, ignore_errors=True)
            total -= weight


def _size_of(path: str) -> int:
    with contextlib.suppress(OSError), os.scandir(path) as files:
        return sum(file.stat().st_size for file in files)
    return 0


def _may_be_in_use(path: str) -> bool:
    try:
        record = open_record(path)
        if record is None:
            # Its agent may be about to write the first line, or reading may have failed just once.
            paths = [path, *(os.path.join(path, name) for name in os.listdir(path))]
            return time.time() - max(map(os.path.getmtime, paths)) < liveness.LOST_AFTER
    except LaterFormat:  # That release knows better, and removes it in its turn.
        return True
    except OSError:
        return False
    return record.status == "running"
