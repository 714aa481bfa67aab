"""Measures now and then what this host's ranks use, and emits that as events."""

import contextlib
import time
from functools import partial

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import (
    AttemptStarted,
    Event,
    EventStream,
    RankExited,
    RankStarted,
    RankUsage,
    UsageMeasured,
)
from oarlock.launcher.jobs.usage import Meter
from oarlock.launcher.output.writer import Writer

# The interval grows with the attempt's age, so that a short job has enough samples for a plot.
_FIRST_DELAY = 0.3
_SHORTEST_INTERVAL = 1.0
_LONGEST_INTERVAL = 10.0
_SAMPLES_WHILE_YOUNG = 60
# With very many processes, a measurement is slow. It may take this share of a core.
_CPU_SHARE = 0.01


class Sampler:
    """Subscribes to an agent's events, to learn which ranks run."""

    def __init__(self, loop: Loop, events: EventStream, has_gpus: bool) -> None:
        self._loop = loop
        self._events = events
        self._meter = Meter(has_gpus)
        self._thread = Writer(loop, lambda descriptor, error: None)  # A GPU's driver may block.
        self._pids: dict[int, int] = {}  # These are of the running ranks, by rank.
        self._started_at = 0.0
        self._is_scheduled = False

    def __call__(self, event: Event) -> None:
        if event.is_remote:
            return
        match event.change:
            case AttemptStarted():
                self._pids = {}  # A rank that has survived may have another number now.
            case RankStarted(rank=rank, pid=pid):
                self._pids[rank] = pid
                self._started_at = time.monotonic()
                self._schedule(_FIRST_DELAY)
            case RankExited(rank=rank):
                self._pids.pop(rank, None)

    def _schedule(self, delay: float) -> None:
        if self._pids and not self._is_scheduled:
            self._is_scheduled = True
            self._loop.after(delay, self._begin)

    def _begin(self) -> None:
        self._thread.submit(partial(self._measure_in_thread, dict(self._pids)))

    def _measure_in_thread(self, pids: dict[int, int]) -> None:
        began = time.thread_time()
        found = []
        with contextlib.suppress(Exception):  # At a limit of the machine, a sample is left out.
            readings = self._meter.read(pids.values())
            found = [
                RankUsage(rank, *readings[pid]) for rank, pid in pids.items() if pid in readings
            ]
        self._loop.soon(partial(self._on_measured, found, time.thread_time() - began))

    def _on_measured(self, found: list[RankUsage], cpu_time: float) -> None:
        if found:
            self._events.emit(UsageMeasured(found))
        age = time.monotonic() - self._started_at
        interval = min(max(age / _SAMPLES_WHILE_YOUNG, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self._is_scheduled = False
        self._schedule(max(interval, cpu_time / _CPU_SHARE))
