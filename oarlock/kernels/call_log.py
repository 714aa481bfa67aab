"""Writes a group's calls to the log from which the launcher makes timelines and finds stragglers.

The log belongs to the bootstrap (`launcher/bootstrap/_oarlock_call_log.py`), which calls `connect`
as soon as this module has been imported. Without a bootstrap nothing is logged.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from oarlock.kernels.peers.members import Members
from oarlock.kernels.work_queue import Work


class GroupLog(Protocol):
    def begin(self, operation: str, dtype: object, shape: Sequence[int]) -> None: ...

    def end(self) -> None: ...

    def note_message(self) -> None: ...


_open_log: Callable[[], Any] | None = None
_is_tracing = False


def connect(open_log: Callable[[], Any], is_tracing: bool) -> None:
    global _open_log, _is_tracing
    _open_log = open_log
    _is_tracing = is_tracing


def is_tracing() -> bool:
    """Say whether the job has `--trace`. Logging costs more than a small call, so it takes that."""
    return _is_tracing


def open_group(members: Members, backend: str) -> GroupLog | None:
    """Return a log for a group's calls on one backend, or None if the launcher cannot use one."""
    directory = members.directory
    place = str(directory.rank), str(len(directory.peers))
    if _open_log is None or place != (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")):
        return None
    # By this ending, the launcher knows a group that reports its own hangs and mismatches.
    name = f"{backend} {directory.generation}/{members.name} (oarlock)"
    with contextlib.suppress(OSError, RuntimeError):  # No socket or no thread could be had.
        log: GroupLog = _open_log().add_group(name, members.ranks)
        return log
    return None


def logged(log: GroupLog, operation: str, x: Any, work: Work) -> Work:
    """Wrap a call's work, so that it is logged when its turn comes. `x` is its array, if any."""
    dtype = getattr(x, "dtype", None)
    shape = getattr(x, "shape", ())

    def logged_work() -> Any:
        log.begin(operation, dtype, shape)
        try:
            return work()
        finally:
            log.end()

    return logged_work
