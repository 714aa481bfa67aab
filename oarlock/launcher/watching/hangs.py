"""Knows which call each rank stands still in, and follows such a wait to its cause."""

from collections.abc import Collection
from typing import NamedTuple

from oarlock.launcher.base.clock import Clock
from oarlock.launcher.requests import LongWait
from oarlock.launcher.watching.kinds import read_kind
from oarlock.launcher.watching.messages import RankAnswer
from oarlock.launcher.watching.table import CallTable, speaks_for_itself


class Wait(NamedTuple):
    group: str
    number: int
    title: str  # This is the call and its place, as in "barrier() at train.py:40".
    since: float  # This is by the agent's monotonic clock.


class HangFinder:
    def __init__(self, clock: Clock, table: CallTable) -> None:
        self.waits: dict[int, Wait] = {}  # These are by rank.
        # Each rank has the group and the number of its oldest unfinished call, as of its last
        # answer. Unlike in `waits`, it need not have stood still, and may have ended since.
        self.unfinished: dict[int, tuple[str, int]] = {}
        self._clock = clock
        self._table = table
        self._moved_at: dict[int, float] = {}

    def note(self, answer: RankAnswer) -> None:
        rank = answer.rank
        self.waits.pop(rank, None)
        self.unfinished.pop(rank, None)
        has_moved = answer.has_moved or rank not in self._moved_at
        if has_moved:
            self._moved_at[rank] = self._clock.now()
        # The batch with this call is lost if its host has answered too late.
        if answer.waits_in is None or answer.waits_in[0] not in self._table.members:
            return
        group, number, kind, place = answer.waits_in
        self._table.note_reached(rank, group, number)
        self.unfinished[rank] = group, number
        if not has_moved and not answer.is_leaving:
            title = str(read_kind(kind))
            if place:
                title += f" at {place}"
            self.waits[rank] = Wait(group, number, title, self._moved_at[rank])

    def keep_only(self, ranks: Collection[int]) -> None:
        self.waits = {rank: wait for rank, wait in self.waits.items() if rank in ranks}

    def count_anew(self) -> None:
        """Let all waits begin now."""
        now = self._clock.now()
        self._moved_at = dict.fromkeys(self._moved_at, now)
        self.waits = {rank: wait._replace(since=now) for rank, wait in self.waits.items()}

    def any_moved_within(self, seconds: float) -> bool:
        return any(self._clock.since(at) < seconds for at in self._moved_at.values())

    def absent_for(self, rank: int) -> list[int]:
        wait = self.waits[rank]
        return self._table.absent_from(wait.group, wait.number)

    def arrival_times(self) -> dict[int, float]:
        """Return when each waiting rank has arrived, if its call still lacks a rank."""
        times = {}
        for rank, wait in self.waits.items():
            if arrival := self._table.arrival(rank, wait.group, wait.number):
                times[rank] = arrival.start
        return times

    def long_waits(self, seconds: float) -> list[tuple[Wait, LongWait]]:
        """Describe each call in which a rank has stood still for so long, the oldest first."""
        waiters: dict[tuple[str, int], list[int]] = {}
        for rank, wait in sorted(self.waits.items(), key=lambda item: item[1].since):
            waiters.setdefault((wait.group, wait.number), []).append(rank)
        found = []
        for first, *others in waiters.values():
            wait = self.waits[first]
            since = wait.since
            if not self.absent_for(first):  # The last rank may have arrived just now.
                members = self._table.members[wait.group]
                since = max(self._moved_at.get(rank, since) for rank in members)
            waited = self._clock.since(since)
            if waited >= seconds and not speaks_for_itself(wait.group):
                ranks = sorted([first, *others])
                found.append((wait, LongWait(ranks, wait.title, self._causes(first), waited)))
        return found

    def _causes(self, waiter: int) -> list[int]:
        """Return the absent ranks. One that is waiting for others itself stands for those."""
        absent = self.absent_for(waiter)
        suspects = list(absent)
        seen = {waiter, *suspects}
        calls_seen = set()
        causes = []
        for rank in suspects:  # The list grows as the loop follows the waits.
            if rank not in self.waits:
                causes.append(rank)
            elif self.waits[rank][:2] not in calls_seen:
                calls_seen.add(self.waits[rank][:2])
                suspects += [other for other in self.absent_for(rank) if other not in seen]
                seen.update(suspects)
        return sorted(causes) or absent  # In a deadlock, they all wait for each other.
