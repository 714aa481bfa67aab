"""Works out how long ranks wait for each other, and which ranks are the cause.

A rank waits in a call from its own arrival until the last rank's. Only the arrivals are known, and
a rank may go on working after an asynchronous call. So a wait does not count if the rank has
started its next call meanwhile, and a rank's waits together count for no longer than it has slept.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from oarlock.launcher.failure.outcome import Straggler
from oarlock.launcher.watching.messages import Batch
from oarlock.launcher.watching.table import Call

# A rank is a straggler if all of these hold for the delays that it has caused.
_SHORTEST_DELAY = 0.005  # A shorter one does not count. Rank 0 of any job does a little more.
_FEWEST_DELAYS = 10
_LEAST_SECONDS = 1.0
_LEAST_SHARE = 0.25  # This is a share of the time for which the calls were seen, without one-offs.
_LEAST_SHARE_OF_ALL = 0.05  # This is a share of that time with them.
_TIMES_THE_OTHERS = 5  # On a busy machine, every rank is sometimes the last.
# So many of a rank's longest delays are left out, such as that of a slow start. So are as many of
# the longest gaps between calls, as when all ranks build their models or load their data.
_ONE_OFFS = 3

_CLOCK_ERROR = 0.01  # A host's offset may change by so many seconds from one look to the next.
_RECENT_SECONDS = 30.0  # `oarlock ps` shows the share of about so much time.


class _Period(NamedTuple):
    """A time for which all of a rank's calls have been read."""

    since: float
    until: float
    awake_share: float


class RecentShares:
    """Averages the shares that `WaitAccount.settle` returns."""

    def __init__(self) -> None:
        self._shares: dict[int, tuple[float, float]] = {}  # Each has its seconds and its share.

    def add(self, shares: Mapping[int, tuple[float, float]]) -> None:
        for rank, (seconds, share) in shares.items():
            earlier_seconds, earlier_share = self._shares.get(rank, (0.0, 0.0))
            earlier_seconds = max(min(earlier_seconds, _RECENT_SECONDS - seconds), 0)
            total = earlier_seconds + seconds
            self._shares[rank] = total, (earlier_seconds * earlier_share + seconds * share) / total

    def by_rank(self) -> dict[int, float]:
        return {rank: round(share, 3) for rank, (_, share) in self._shares.items()}


class WaitAccount:
    """Takes the batches of one look, and then settles that look's calls.

    A delay of `too_long` seconds or more has had a warning of its own, and makes no straggler.
    """

    def __init__(self, too_long: float) -> None:
        self._too_long = too_long
        self._periods: dict[int, _Period] = {}
        self._busy: dict[int, tuple[float, float]] = {}  # Each rank's last `until` and `busy`.
        self._is_excused = False
        self._first_seen: float | None = None
        self._last_seen = 0.0
        self._seconds_seen = 0.0
        self._last_call_at = 0.0
        self._longest_gaps: list[float] = []
        self._caused: defaultdict[int, float] = defaultdict(float)
        self._delays: Counter[int] = Counter()
        self._longest: defaultdict[int, list[float]] = defaultdict(list)

    def add_batch(self, rank: int, batch: Batch, clock_offset: float) -> None:
        awake_share = 0.0
        if rank in self._busy and batch.until > self._busy[rank][0]:
            until, busy = self._busy[rank]
            awake_share = min(max((batch.busy - busy) / (batch.until - until), 0), 1)
        self._busy[rank] = batch.until, batch.busy
        since = batch.since + clock_offset
        if rank in self._periods and since <= self._periods[rank].until + _CLOCK_ERROR:
            since = self._periods[rank].since  # The rank has read its calls unasked in between.
        self._periods[rank] = _Period(since, batch.until + clock_offset, awake_share)
        if batch.has_messages:  # In a pipeline, some ranks come late by design.
            self.excuse_delays()

    def excuse_delays(self) -> None:
        """Let none of the calls that are settled next count towards a straggler."""
        self._is_excused = True

    def settle(
        self, calls: Iterable[Call], waiting_since: Mapping[int, float]
    ) -> dict[int, tuple[float, float]]:
        """Return for each rank how many seconds were seen, and which share of them it has waited.

        `waiting_since` has the ranks that are still waiting, in a call that lacks a rank.
        """
        periods, self._periods = self._periods, {}
        is_excused, self._is_excused = self._is_excused, False
        if not periods:
            return {}
        waited: defaultdict[int, float] = defaultdict(float)
        complete = [call for call in calls if call.is_complete]
        for call in complete:
            last = max(arrival.start for arrival in call.arrivals.values())
            for rank, arrival in call.arrivals.items():
                if rank in periods and arrival.waited_until(last):
                    waited[rank] += max(last - max(arrival.start, periods[rank].since), 0)
        for rank, start in waiting_since.items():
            if rank in periods:
                waited[rank] += max(periods[rank].until - max(start, periods[rank].since), 0)

        # A rank on a GPU spins while it waits, so its sleep says nothing.
        is_on_gpu = any(call.group.startswith("nccl") for call in complete)
        shares = {}
        credibility = {}
        for rank, (since, until, awake_share) in periods.items():
            seconds = max(until - since, 1e-3)
            most = 1.0
            if not is_on_gpu and rank not in waiting_since:
                most -= awake_share
            share = waited[rank] / seconds
            shares[rank] = seconds, min(share, most)
            credibility[rank] = min(most / max(share, 1e-9), 1)
        if not is_excused:
            self._note_time_seen(periods)
            self._note_gaps(complete)
            for call in complete:
                self._note_delays(call, credibility)
        return shares

    def stragglers(self) -> list[Straggler]:
        found = []
        gaps = heapq.nlargest(
            _ONE_OFFS, [*self._longest_gaps, self._last_seen - self._last_call_at]
        )
        delays = sorted(self._steady_delay(rank) for rank in self._busy)
        for rank, seconds in sorted(self._caused.items()):
            steady = self._steady_delay(rank)
            steady_time = self._seconds_seen - sum(gaps) - sum(self._longest[rank])
            if (
                self._delays[rank] >= _FEWEST_DELAYS
                and steady >= _LEAST_SECONDS
                and steady >= _LEAST_SHARE * steady_time
                and steady >= _LEAST_SHARE_OF_ALL * self._seconds_seen
                and steady >= _TIMES_THE_OTHERS * _median_without(delays, steady)
            ):
                # Not all of a busy job's calls are read, so the rest is taken to be like those.
                whole = self._last_seen - (self._first_seen or 0)
                found.append(Straggler(rank, min(seconds / self._seconds_seen, 1) * whole, whole))
        return found

    def _steady_delay(self, rank: int) -> float:
        return self._caused.get(rank, 0.0) - sum(self._longest[rank])

    def _note_time_seen(self, periods: Mapping[int, _Period]) -> None:
        since = max(self._last_seen, *(period.since for period in periods.values()))
        if self._first_seen is None:
            self._first_seen = since
        if since > self._last_seen + _CLOCK_ERROR:  # The calls before this time are not known.
            self._last_call_at = since
        self._last_seen = max(since, *(period.until for period in periods.values()))
        self._seconds_seen += self._last_seen - since

    def _note_gaps(self, calls: Iterable[Call]) -> None:
        starts = [sorted(arrival.start for arrival in call.arrivals.values()) for call in calls]
        for times in sorted(starts):
            _keep_longest(self._longest_gaps, max(times[0] - self._last_call_at, 0))
            self._last_call_at = max(self._last_call_at, times[-1])

    def _note_delays(self, call: Call, credibility: Mapping[int, float]) -> None:
        """A rank's delay is by how much it came after the middle rank, if that one waited."""
        in_order = sorted(call.arrivals.items(), key=lambda item: item[1].start)
        middle_rank, middle = in_order[(len(in_order) - 1) // 2]
        for rank, arrival in reversed(in_order):
            delay = arrival.start - middle.start
            if delay < _SHORTEST_DELAY:
                break
            if delay < self._too_long and middle.waited_until(arrival.start):
                delay *= credibility.get(middle_rank, 1)
                self._caused[rank] += delay
                self._delays[rank] += 1
                _keep_longest(self._longest[rank], delay)


def _median_without(ordered: list[float], own: float) -> float:
    """Return the low median of a sorted list, once its item `own` has been left out."""
    if len(ordered) < 2:
        return 0.0
    middle = (len(ordered) - 2) // 2
    if own <= ordered[middle]:
        return ordered[middle + 1]
    return ordered[middle]


def _keep_longest(heap: list[float], seconds: float) -> None:
    heapq.heappush(heap, seconds)
    if len(heap) > _ONE_OFFS:
        heapq.heappop(heap)
