"""Measures the CPU time and memory that a process and all of its children use."""

from collections.abc import Iterable
from typing import NamedTuple

from oarlock import linux
from oarlock.env import nvidia
from oarlock.launcher.jobs.status import RankStatus, Usage


class Reading(NamedTuple):
    seconds: float  # The CPU use is the mean of so long: since the last reading, or the start.
    cpu_percent: float
    memory_bytes: int
    gpu_memory_bytes: int


class _Totals(NamedTuple):
    age: float
    cpu_seconds: float


class Meter:
    """Keep one for repeated readings, because CPU use is measured from one reading to the next."""

    def __init__(self, has_gpus: bool = True) -> None:
        self._has_gpus = has_gpus
        self._families = linux.Families()
        self._earlier: dict[int, _Totals] = {}

    def read(self, pids: Iterable[int]) -> dict[int, Reading]:
        """Return a reading for each of these processes that still runs, by its pid."""
        wanted = set(pids)
        earlier, self._earlier = self._earlier, {}
        if not wanted:
            return {}
        gpu_memory: dict[int, int] = {}
        if self._has_gpus:
            gpu_memory = nvidia.memory_by_pid()
        families = self._families.of(wanted)
        now = linux.seconds_since_boot()
        readings = {}
        for family in families:
            root = family[0]
            memory = sum(process.memory_bytes for process in family)
            if not memory:  # The process has exited, and is only waiting to be reaped.
                continue
            totals = _Totals(now - root.started, sum(process.cpu_seconds for process in family))
            self._earlier[root.pid] = totals
            before = earlier.get(root.pid, _Totals(0, 0))
            seconds = max(totals.age - before.age, 0.01)
            # The total falls when a child has left the tree, as a daemon does.
            cpu_percent = 100 * max(totals.cpu_seconds - before.cpu_seconds, 0) / seconds
            on_gpus = sum(gpu_memory.get(process.pid, 0) for process in family)
            readings[root.pid] = Reading(seconds, float(cpu_percent), memory, on_gpus)
        return readings

    def measure(self, ranks: list[RankStatus]) -> None:
        """Fill in the `usage` of ranks that are on this host."""
        readings = self.read(rank.pid for rank in ranks if rank.returncode is None)
        for rank in ranks:
            rank.usage = Usage(None, None, None)
            if reading := readings.get(rank.pid):
                _, cpu_percent, memory, gpu_memory = reading
                rank.usage = Usage(round(cpu_percent, 1), memory, gpu_memory or None)
