"""The subscriber that writes the file of `--trace`, in Chrome's JSON trace format.

Each rank is a process there, and each of its groups is a thread. Times are in microseconds since
the job's start, by the leader's clock.
"""

import json
from collections import deque
from collections.abc import Iterator
from typing import Any

from oarlock import writing
from oarlock.env.rank_id import name_rank
from oarlock.launcher import events
from oarlock.launcher.events import Event, EventStream, SeenCall

# A longer job keeps its first calls and its latest. That makes a file of at most about 60 MB.
FIRST_CALLS = 75_000
LATEST_CALLS = 225_000


class Timeline:
    def __init__(self, stream: EventStream, path: str) -> None:
        self._stream = stream
        self._path = path
        self._start = 0.0
        self._attempt = 0
        self._marks: list[tuple[float, str]] = []
        self._first: list[tuple[int, SeenCall]] = []  # Each call comes with its attempt.
        self._latest: deque[tuple[int, SeenCall]] = deque(maxlen=LATEST_CALLS)
        self._calls_seen = 0
        self._is_leader = False

    def __call__(self, event: Event) -> None:
        match event.change:
            case events.JobStarted():
                self._start = event.time
            case events.AttemptStarted(attempt=attempt, is_leader=is_leader):
                self._attempt = attempt
                self._is_leader = self._is_leader or is_leader
                self._marks = [*self._marks[-999:], (event.time, f"attempt {attempt}")]
            case events.CallsSeen(calls):
                self._calls_seen += len(calls)
                room = FIRST_CALLS - len(self._first)
                self._first += [(self._attempt, call) for call in calls[:room]]
                self._latest += [(self._attempt, call) for call in calls[room:]]
            case events.JobEnded() if self._is_leader:
                self._write()

    def _write(self) -> None:
        left_out = self._calls_seen - len(self._first) - len(self._latest)
        if left_out:
            self._marks.append((self._latest[0][1].start, f"{left_out} earlier calls are left out"))
        lines = ",\n".join(json.dumps(each, separators=(",", ":")) for each in self._trace_events())
        text = f'{{"displayTimeUnit":"ms","traceEvents":[\n{lines}\n]}}\n'
        try:
            writing.write_file(self._path, text.encode(), wait_for_reader=False)
        except OSError as error:
            self._stream.say(f"warning: cannot write {self._path} ({error.strerror})")
        else:
            if not self._calls_seen:
                self._stream.say(f"warning: {self._path} is empty, as no collective call was seen")

    def _trace_events(self) -> Iterator[dict[str, Any]]:
        def microseconds(time: float) -> int:
            return round((time - self._start) * 1e6)

        threads: dict[tuple[int, str], int] = {}
        free_at: dict[int, int] = {}
        for attempt, call in sorted([*self._first, *self._latest], key=lambda each: each[1].start):
            thread = threads.setdefault((call.rank, call.group), _FIRST_THREAD + len(threads))
            # A viewer drops slices of one thread that overlap, as asynchronous calls may.
            start = max(microseconds(call.start), free_at.get(thread, 0))
            free_at[thread] = max(microseconds(call.end), start + 1)
            yield {
                "name": call.operation,
                "ph": "X",
                "ts": start,
                "dur": free_at[thread] - start,
                "pid": call.rank,
                "tid": thread,
                "args": {"call": call.text, "number": call.number, "attempt": attempt},
            }
        for rank in sorted({rank for rank, _ in threads}):
            yield _metadata("process_name", rank, 0, name=name_rank(rank))
            yield _metadata("process_sort_index", rank, 0, sort_index=rank)
        for (rank, group), thread in threads.items():
            yield _metadata("thread_name", rank, thread, name=f"group {group}")
        for time, name in self._marks:
            yield {"name": name, "ph": "i", "s": "g", "ts": microseconds(time), "pid": 0, "tid": 0}


# Perfetto takes a thread whose id equals a process's for that process's main thread.
_FIRST_THREAD = 10_000_000


def _metadata(kind: str, process: int, thread: int, **args: object) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "ts": 0, "pid": process, "tid": thread, "args": args}
