"""Decides how often the leader looks, and which looks read calls, so that watching stays cheap."""

from oarlock.env.spec import Spec
from oarlock.launcher.base.clock import Clock

_INTERVAL = 1.0  # These are the seconds between two looks, unless there is a reason for more.
_SHORTEST_INTERVAL = 0.1
_HOSTS_PER_SECOND = 100
# After reading calls, the next read waits so many times as long as the slowest rank and the leader
# have taken for it. All ranks read at the same moment, so the job loses that time only once.
_PAUSE_FACTOR = 250
_MOST_CALLS = 50_000  # The leader compares at most so many arrivals from one look.
_FEWEST_CALLS_PER_RANK = 100


class Pace:
    def __init__(self, clock: Clock, spec: Spec, hosts: int, ranks: int) -> None:
        self._clock = clock
        self._spec = spec
        self._hosts = hosts
        self._ranks = ranks
        self._read_at = 0.0  # The next read is due at this time.

    def interval(self, is_in_a_hurry: bool) -> float:
        """Return the seconds until the next look."""
        seconds = min(_INTERVAL, self._spec.first_long_wait / 4)
        if self._spec.trace or is_in_a_hurry:
            seconds = min(seconds, _INTERVAL / 4)
        return max(seconds, _SHORTEST_INTERVAL, self._hosts / _HOSTS_PER_SECOND)

    def most_calls(self) -> int:
        """Return how many calls of each rank a look may read now, which may be none."""
        if self._clock.now() < self._read_at:
            return 0
        return max(_MOST_CALLS // self._ranks, _FEWEST_CALLS_PER_RANK)

    def note_read(self, cost: float) -> None:
        self._read_at = self._clock.now() + _PAUSE_FACTOR * cost

    def read_in_next_look(self) -> None:
        self._read_at = 0.0
