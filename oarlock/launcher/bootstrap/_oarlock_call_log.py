"""A source of calls for `_oarlock_watch.py`: a log that the callers write themselves.

Real Paddle (`_oarlock_paddle.py`) and oarlock's own groups (`kernels/call_log.py`) share it.
Writing is on the path of every call, so it only keeps what it is given. All formatting is left to
the watcher's thread, which reads the log.
"""

import collections
import functools
import math
from time import time  # A script that replaces time.time does not affect this name.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from oarlock.launcher.bootstrap._oarlock_watch import Call, Watcher

    # An entry is a list, because that is the quickest to make. The numbers below index it.
    Entry = list[Any]

_GROUP, _NUMBER, _OPERATION, _DTYPE, _SHAPE, _PLACE, _START, _END = range(8)
_UNFINISHED = math.inf  # With this as its end, a call is read again once it has ended.
_MOST_ENTRIES = 2_000
_MOST_ENTRIES_WHEN_TRACING = 25_000


class GroupLog:
    """Writes one group's calls, of which one at a time is under way."""

    def __init__(self, log: "CallLog", name: str) -> None:
        self.name = name
        self.latest: Entry = [self, 0, "", None, (), None, 0.0, 0.0]
        self._log = log
        self._append = log.unread.append

    def begin(
        self,
        operation: str,
        dtype: object = None,
        shape: "Sequence[int]" = (),
        place: "tuple[str, int] | None" = None,
    ) -> None:
        """Note that a call starts. That ends the one before, if nothing else has."""
        now = time()
        latest = self.latest
        if latest[_END] is _UNFINISHED:
            latest[_END] = now
        entry = [self, latest[_NUMBER] + 1, operation, dtype, shape, place, now, _UNFINISHED]
        self._append(entry)
        self.latest = entry

    def postpone(self) -> None:
        """Note that the call that has begun really starts only now."""
        if self.latest[_END] is _UNFINISHED:
            self.latest[_START] = time()

    def end(self) -> None:
        if self.latest[_END] is _UNFINISHED:
            self.latest[_END] = time()

    def note_message(self) -> None:
        """Note a send or a recv. Those are no collectives, but explain why a rank comes late."""
        self._log.has_new_messages = True


class CallLog:
    """`Source` in `_oarlock_watch.py` describes what the watcher uses of this."""

    def __init__(self, watcher: "Watcher", is_tracing: bool) -> None:
        self.watcher = watcher
        self.groups: dict[str, list[int]] = {}
        self.unfinished: list[Call] = []
        self.has_lost_calls = False
        self.has_messages = False
        self.has_new_messages = False
        most = _MOST_ENTRIES
        if is_tracing:
            most = _MOST_ENTRIES_WHEN_TRACING
        self.unread: collections.deque[Entry] = collections.deque(maxlen=most)
        self._recent: collections.deque[Entry] = collections.deque(maxlen=most)
        self._read_unfinished: list[Entry] = []
        self._logs: list[GroupLog] = []

    def add_group(self, name: str, ranks: "Sequence[int]") -> GroupLog:
        """The name starts with that of the backend, and is the same on all of the job's `ranks`."""
        self.groups[name] = list(ranks)
        log = GroupLog(self, name)
        self._logs.append(log)
        self.watcher.add(self)
        return log

    def count(self) -> "tuple[int, int]":
        latest = [log.latest for log in self._logs]
        started = sum(entry[_NUMBER] for entry in latest)
        return started, started - sum(entry[_END] is _UNFINISHED for entry in latest)

    def read(self) -> "list[Call]":
        self.has_lost_calls = len(self.unread) == self.unread.maxlen
        self.has_messages, self.has_new_messages = self.has_new_messages, False
        new = [self.unread.popleft() for _ in range(len(self.unread))]
        self._recent += new
        earlier, self._read_unfinished = self._read_unfinished, []
        self.unfinished = []
        calls = []
        for index, entry in enumerate(earlier + new):
            call = _as_call(entry)  # The entry may change meanwhile, so only this copy is used.
            is_unfinished = call[4] is _UNFINISHED
            if is_unfinished:
                self._read_unfinished.append(entry)
                self.unfinished.append(call)
            if index >= len(earlier) or not (is_unfinished or self.has_lost_calls):
                calls.append(call)
        return calls

    def forget(self) -> None:
        self.groups = {}
        self.unfinished = []
        self.unread.clear()
        self._recent.clear()
        self._read_unfinished = []
        self._logs = []

    def stacks(self) -> "dict[tuple[str, int], list[tuple[str, int]]]":
        return {
            (entry[_GROUP].name, entry[_NUMBER]): [entry[_PLACE]]
            for entry in self._recent
            if entry[_PLACE]
        }


def _as_call(entry: "Entry") -> "Call":
    group, number, operation, dtype, shape, _, start, end = entry
    if group.name.startswith("nccl") and end is not _UNFINISHED:
        end = None  # The call has only been queued on the GPU by then.
    return group.name, number, _kind(operation, dtype, tuple(shape)), start, end


@functools.lru_cache(1024)
def _kind(operation: str, dtype: object, shape: "tuple[int, ...]") -> "tuple[Any, ...]":
    if dtype is None:
        return operation, "", (), ()
    # Frameworks put their own name first, as in "paddle.float32".
    return operation, str(dtype).rpartition(".")[2], (shape,), (shape,)
