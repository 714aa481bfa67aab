"""Finds ranks that wait for a rank which is done with the call, or has no part in it.

Such a wait would last until its timeout. The agent knows whom a collective is waiting for. It does
not see all waits, such as that in `init_process_group`, so the ranks are asked where they are too.
"""

import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.launcher.events import RankWaiting
from oarlock.pool import groups, messages

# The code at these paths does little else than wait for other ranks.
_CODE_THAT_WAITS = (
    "/oarlock/compat/",
    "/oarlock/interrupts.py",
    "/oarlock/kernels/",
    "/oarlock/pool/groups.py",
    "/oarlock/recovery/",
    "/oarlock/rendezvous/",
    "/paddle/distributed/communication/",
    "/torch/distributed/c10d_logger.py",
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/rendezvous.py",
)
_MESSAGE_CALLS = ("recv", "probe", "send")  # One of these may be meant for a later call to answer.
_CALLS_OF_ALL = ("init", "new_group")
_BUSY_SHARE = 0.1  # A rank that uses more of a core than this is moving data, or computing.
# Ranks wait in vain if they are quiet in so many looks. It takes more if they may be busy with each
# other, as over a slow network.
_QUIET_LOOKS = 3
_QUIET_LOOKS_IN_DOUBT = 60


class Absence(NamedTuple):
    waiters: list[int]
    absent: list[int]
    call: str


def locate(main_thread: int) -> messages.Located:
    """On a rank, say where the main thread is."""
    frame = sys._current_frames().get(main_thread)
    while frame and frame.f_code.co_filename == threading.__file__:
        frame = frame.f_back
    name = place = ""
    # The outermost of the frames that wait is the function that the user has called.
    while frame and any(path in frame.f_code.co_filename for path in _CODE_THAT_WAITS):
        if frame.f_code.co_name not in ("wrapper", "with_signals_deferred"):
            name = frame.f_code.co_name
        frame = frame.f_back
        if frame:
            place = f"{name}() at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return messages.Located(groups.may_have_any(), place, time.monotonic(), time.process_time())


class AbsenceFinder:
    """On the caller, takes one look after another at the ranks that still run a call."""

    def __init__(self) -> None:
        self._waits: list[RankWaiting] = []
        self._places: dict[int, messages.Located | None] = {}
        self._quiet_looks = 0

    def look(
        self,
        places: dict[int, messages.Located | None],
        idle: Sequence[int],
        waits: list[RankWaiting],
    ) -> Absence | None:
        """`places` has the running ranks, each with its answer if it has given one."""
        lasting = [wait for wait in waits if wait in self._waits and wait.rank in places]
        is_quiet = all(_is_quiet(self._places.get(rank), now) for rank, now in places.items())
        self._waits, self._places = waits, places
        for wait in lasting:
            absent = [rank for rank in wait.waiting_for if rank in idle]
            if absent and wait.call and not wait.call.startswith(_MESSAGE_CALLS):
                waiters = [other.rank for other in lasting if other.call == wait.call]
                return Absence(waiters, absent, wait.call)
        self._quiet_looks += 1
        if not is_quiet:
            self._quiet_looks = 0
        first = places[min(places)]
        if first is None:
            return None
        awaited = [rank for wait in lasting for rank in wait.waiting_for if rank in idle]
        needed = _QUIET_LOOKS_IN_DOUBT
        if awaited or len(places) == 1 or first.place.startswith(_CALLS_OF_ALL):
            needed = _QUIET_LOOKS
        if self._quiet_looks < needed:
            return None
        return Absence(sorted(places), sorted(set(awaited or idle)), first.place)


def _is_quiet(before: messages.Located | None, now: messages.Located | None) -> bool:
    if not before or not now or not now.place or now.place != before.place:
        return False
    return now.cpu_time - before.cpu_time < _BUSY_SHARE * (now.time - before.time)
