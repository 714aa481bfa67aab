"""The subscriber that keeps a job's record.

It collects events in memory, and has a thread write them in batches. Nothing in the job ever waits
for that thread: while the disk is slow, output is cut in memory just as it is in the record.
"""

import os
import time
from collections import deque
from functools import partial

from oarlock.env.spec import Spec
from oarlock.errors import UsageError
from oarlock.launcher import events
from oarlock.launcher.agent.record_entries import Translator
from oarlock.launcher.base.loop import Callback, Loop
from oarlock.launcher.description import JobDescription
from oarlock.launcher.events import Event, EventStream
from oarlock.launcher.output.writer import Writer
from oarlock.records import folders, liveness
from oarlock.records.events import Entry
from oarlock.records.output import Backlog
from oarlock.records.samples import Sample, WaitSample
from oarlock.records.writer import Batch, RecordWriter

# After a write, the next one waits so many times as long as it took. A job that prints without end
# therefore gives its record only a small share of a core.
_PAUSE_FACTOR = 10
# While events keep coming, the pause also doubles from the first of these to the second. So a lone
# line is on the disk at once, and a steady trickle costs only a few writes a second.
_SHORTEST_PAUSE = 0.02
_STEADY_PAUSE = 0.5
_LONGEST_PAUSE = 5.0
LAST_WRITE = 3.0  # A job that has ended waits for so many seconds for its record.

# These bound the memory that a stuck disk, or a flood of output, can cost.
MOST_WAITING_OUTPUT = 8 << 20  # bytes
_MOST_WAITING_ENTRIES = 50_000


class Recorder:
    """`hosts` is how many hosts each keep a record of this job, which share its size."""

    def __init__(
        self, loop: Loop, stream: EventStream, job: JobDescription, spec: Spec, hosts: int
    ) -> None:
        self._loop = loop
        self._stream = stream
        self._hosts = hosts
        self._size = spec.record_size
        self._translator = Translator(job)
        self._thread = Writer(loop, lambda descriptor, error: None)
        self._record: RecordWriter | None = None  # This is None if there is no place for one.
        self._entries: deque[Entry] = deque()
        self._samples: deque[Sample] = deque(maxlen=_MOST_WAITING_ENTRIES)
        self._wait_samples: deque[WaitSample] = deque(maxlen=_MOST_WAITING_ENTRIES)
        self._output = Backlog(0)
        self._set_output_limit(has_rank_0=hosts == 1)
        self._after_write: list[Callback] = []
        self._is_writing = False
        self._is_pausing = False
        self._least_pause = _SHORTEST_PAUSE
        self._is_closing = False
        self._has_news = False
        self._has_warned = False
        self._open()

    def __call__(self, event: Event) -> None:
        if self._record is None:
            return
        match event.change:
            case events.RankOutput(rank, data, bytes_cut):
                self._output.add(event.time, rank, data, bytes_cut)
            case events.UsageMeasured(ranks):
                self._samples.extend(Sample(event.time, *each) for each in ranks)
            case events.WaitsMeasured(waits):
                self._wait_samples.extend(WaitSample(event.time, *each) for each in waits)
            case _:
                self._add_entry(event)
        self._ask_for_write()

    def when_written(self, callback: Callback) -> None:
        """Call back once all that has happened so far is in the record, or cannot be."""
        if self._record is None:
            callback()
            return
        self._after_write.append(callback)
        self._ask_for_write()

    def close(self) -> None:
        """Write the rest, and wait for that for a limited time."""
        if self._record is None:
            return
        self._is_closing = True
        self._write()
        if not self._loop.run_until(lambda: not (self._is_writing or self._has_news), LAST_WRITE):
            self._warn(f"the disk with {self._record.path} is too slow")

    def _add_entry(self, event: Event) -> None:
        if isinstance(event.change, events.RankStarted) and event.change.rank == 0:
            self._set_output_limit(has_rank_0=True)
        if entry := self._translator.translate(event):
            if len(self._entries) >= _MOST_WAITING_ENTRIES:
                del self._entries[1]  # The first may be the start, which the record needs.
            self._entries.append(entry)

    def _open(self) -> None:
        try:
            path = os.path.join(folders.root(), folders.new_name(self._hosts))
        except UsageError as error:
            self._loop.soon(partial(self._warn, error.problem))
            return
        self._record = RecordWriter(path, self._hosts)
        self._loop.soon(partial(self._stream.emit, events.Recording(path)))
        self._loop.after(liveness.HEARTBEAT_INTERVAL, self._beat)

    def _set_output_limit(self, has_rank_0: bool) -> None:
        """Where hosts share the size, half of it goes to that of rank 0, which prints the most."""
        limit = self._size
        if self._hosts > 1:
            limit //= 2
            if not has_rank_0:
                limit //= self._hosts - 1
        self._output_limit = limit
        self._output.limit = min(limit, MOST_WAITING_OUTPUT)

    def _beat(self) -> None:
        self._ask_for_write()  # Every write is a heartbeat, even one with nothing in it.
        self._loop.after(liveness.HEARTBEAT_INTERVAL, self._beat)

    def _ask_for_write(self) -> None:
        if not self._has_news:
            self._has_news = True
            self._loop.soon(self._write)

    def _write(self) -> None:
        if not self._has_news or self._is_writing or (self._is_pausing and not self._is_closing):
            return
        batch = Batch(
            list(self._entries),
            list(self._samples),
            self._output.take(),
            dict(self._output.printed),
            self._output_limit,
            list(self._wait_samples),
        )
        self._entries.clear()
        self._samples.clear()
        self._wait_samples.clear()
        callbacks, self._after_write = self._after_write, []
        self._has_news = False
        self._is_writing = True
        self._thread.submit(partial(self._write_in_thread, batch, callbacks))

    def _write_in_thread(self, batch: Batch, callbacks: list[Callback]) -> None:
        assert self._record
        began = time.monotonic()
        problem = ""
        try:
            self._record.write(batch)
            self._record.remove_old_records()
        except OSError as error:
            problem = f"cannot write to {os.path.dirname(self._record.path)} ({error.strerror})"
        except Exception as error:  # Not even a lack of memory here may end the job.
            problem = f"cannot write {self._record.path} ({error!r})"
        took = time.monotonic() - began
        self._loop.soon(partial(self._on_written, batch.events, problem, took, callbacks))

    def _on_written(
        self, unwritten: list[Entry], problem: str, took: float, callbacks: list[Callback]
    ) -> None:
        self._is_writing = False
        if problem:
            # The disk may have room again later. Output that is dropped now then shows as a cut.
            self._entries.extendleft(reversed(unwritten))
            self._warn(problem)
        for callback in callbacks:
            callback()
        if self._is_closing:
            self._write()
            return
        self._is_pausing = True
        pause = min(max(_PAUSE_FACTOR * took, self._least_pause), _LONGEST_PAUSE)
        self._loop.after(pause, self._end_pause)

    def _end_pause(self) -> None:
        self._is_pausing = False
        if self._output.is_flooded:
            self._least_pause = _STEADY_PAUSE
        elif self._has_news:
            self._least_pause = min(2 * self._least_pause, _STEADY_PAUSE)
        else:
            self._least_pause = _SHORTEST_PAUSE
        self._write()

    def _warn(self, problem: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        self._stream.emit(events.Recording(None))
        self._stream.say(
            f"warning: {problem}, so this job's record is missing or incomplete; "
            f"set {folders.VARIABLE} to another folder, or pass --no-record"
        )
