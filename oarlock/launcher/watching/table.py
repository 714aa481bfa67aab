"""Puts the ranks' arrivals at each collective call side by side.

The ranks of a group number its calls in the order in which they make them. So a group and a number
name one call, whatever each rank has taken that call to be.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from oarlock.launcher.events import SeenCall
from oarlock.launcher.watching.kinds import Kind, read_kind
from oarlock.launcher.watching.messages import Batch
from oarlock.rendezvous.store.ranges import from_ranges

_MOST_OPEN = 20_000  # If more calls than this lack a rank, the oldest are forgotten.


@dataclass(slots=True)
class Arrival:
    """One rank's part in a call. The times are by the leader's clock."""

    kind: Kind
    start: float
    end: float | None  # PyTorch does not record this. It is infinite until the call has ended.
    next_start: float = math.inf  # This is when the rank started its next call, in any group.

    def waited_until(self, time: float) -> bool:
        """Say whether the rank may have stood still until then, rather than gone on working."""
        left = self.next_start
        if self.end is not None:
            left = self.end
        return left - self.start >= 0.8 * (time - self.start)  # The clocks are not exact.


@dataclass(slots=True)
class Call:
    group: str
    number: int
    members: Sequence[int]
    arrivals: dict[int, Arrival]  # These are by rank.

    @property
    def is_complete(self) -> bool:
        return len(self.arrivals) == len(self.members)

    def as_seen(self, unfinished_at: float | None) -> Iterator[SeenCall]:
        """Yield each rank's part for the timeline. Without a known end, it lasts while it waits."""
        last = unfinished_at or max(arrival.start for arrival in self.arrivals.values())
        for rank, arrival in self.arrivals.items():
            end = arrival.end or max(min(last, arrival.next_start), arrival.start)
            if end == math.inf:
                end = last
            name, text = arrival.kind.operation, str(arrival.kind)
            yield SeenCall(rank, self.group, self.number, name, text, arrival.start, end)

    @property
    def is_unfinished(self) -> bool:
        """Some rank is known to be still in the call, and will tell when that ends."""
        return any(arrival.end == math.inf for arrival in self.arrivals.values())


def speaks_for_itself(group: str) -> bool:
    """oarlock's own groups report their hangs and mismatches, so nobody else must."""
    return group.endswith("(oarlock)")


class CallTable:
    """Holds each call until no more can be learnt of it. `size` counts the job's ranks."""

    def __init__(self, size: int) -> None:
        self.members: dict[str, Sequence[int]] = {}
        self.latest_calls: dict[int, tuple[str, int]] = {}  # Each rank has a group and a number.
        self._size = size
        self._open: dict[tuple[str, int], Call] = {}
        self._reached: defaultdict[str, dict[int, int]] = defaultdict(dict)  # by group and rank
        self._latest: dict[int, Arrival] = {}
        self._unfinished: dict[tuple[str, int], Arrival] = {}  # These are by group and rank.

    @property
    def open_calls(self) -> Collection[Call]:
        return self._open.values()

    def add(self, rank: int, batch: Batch, clock_offset: float) -> None:
        for group, members in batch.groups.items():
            if group not in self.members:
                self.members[group] = from_ranges(members) or range(self._size)
        kinds = [read_kind(raw) for raw in batch.kinds]
        for group, number, index, start, end in batch.calls:
            if end is not None:
                end += clock_offset
            if unfinished := self._unfinished.pop((group, rank), None):
                if number == self._reached[group][rank]:  # It comes again, now with its end.
                    unfinished.end = end
                    continue
                unfinished.end = None
            arrival = Arrival(kinds[index], start + clock_offset, end)
            if end == math.inf:
                self._unfinished[group, rank] = arrival
            if rank in self._latest:
                self._latest[rank].next_start = arrival.start
            self._latest[rank] = arrival
            self.latest_calls[rank] = group, number
            self.note_reached(rank, group, number)
            if (group, number) not in self._open:
                self._open[group, number] = Call(group, number, self.members[group], {})
            self._open[group, number].arrivals[rank] = arrival

    def note_reached(self, rank: int, group: str, number: int) -> None:
        reached = self._reached[group]
        reached[rank] = max(number, reached.get(rank, -1))

    def absent_from(self, group: str, number: int) -> list[int]:
        """Return the ranks that are not known to have come so far."""
        reached = self._reached[group]
        return [rank for rank in self.members[group] if reached.get(rank, -1) < number]

    def arrival(self, rank: int, group: str, number: int) -> Arrival | None:
        """Return a rank's arrival at a call that is still open."""
        if (group, number) not in self._open:
            return None
        return self._open[group, number].arrivals.get(rank)

    def take_settled(self) -> Iterator[Call]:
        """Remove and yield the calls that all ranks have reached, the oldest first.

        Such a call is still incomplete if a rank has made calls faster than they were read.
        """
        slowest = {
            group: min(self._reached[group].get(rank, -1) for rank in self.members[group])
            for group in {group for group, _ in self._open}
        }
        surplus = len(self._open) - _MOST_OPEN
        for index, (group, number) in enumerate(sorted(self._open, key=lambda key: key[1])):
            if number <= slowest[group] or index < surplus:
                yield self._open.pop((group, number))
