"""Finds the output that ranks have in common, so that it is shown once.

Each rank's items wait in a queue, and leave it in order. An item leaves as soon as all ranks have
it, or have each written something else. A rank that writes alone is held for `HOLD` seconds.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from oarlock.launcher.output.messages import Cleared, Displayed, Drawn

HOLD = 0.5
# Even an item that all ranks have waits so long, as a bar may take back what looked like a line.
_SHORTEST_HOLD = 0.05
_HOLD_IF_ALL_DIFFER = 0.15  # A rank may be about to follow its own line with a common one.


class Line(NamedTuple):
    rank: int
    stream: int
    text: bytes


Item = Line | Drawn | Displayed | Cleared


class _Waiting(NamedTuple):
    since: float
    key: Hashable  # Items with equal keys look the same.
    item: Item


class Merger:
    def __init__(self) -> None:
        self._queues: dict[int, deque[_Waiting]] = {}  # None of them is empty.
        self._holders: dict[Hashable, Counter[int]] = defaultdict(Counter)  # These count by rank.
        self._differed_at = -1.0  # By this time, each rank had written something of its own.

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, item: Item, now: float) -> None:
        key = _key_of(item)
        self._queues.setdefault(item.rank, deque()).append(_Waiting(now, key, item))
        self._holders[key][item.rank] += 1

    def take_back(self, line: Line) -> None:
        """Remove a line, if it is the last of its stream and has not left yet."""
        queue = self._queues.get(line.rank, ())
        for distance, waiting in enumerate(reversed(queue), 1):
            if isinstance(waiting.item, Line) and waiting.item.stream == line.stream:
                if waiting.item == line:
                    self._remove(line.rank, -distance)
                return

    def take(self, now: float, running: Collection[int]) -> Iterator[list[Item]]:
        """Yield each group of equal items that is due. Only `running` ranks may add to one."""
        while group := self._next_group(now, running):
            yield [self._remove(rank, 0) for rank in sorted(group)]

    def _next_group(self, now: float, running: Collection[int]) -> list[int]:
        """Return the ranks whose first items leave next."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        since: dict[Hashable, float] = {}
        for rank, queue in self._queues.items():
            first = queue[0]
            if isinstance(first.item, Drawn):  # Equal rows are merged where they are drawn.
                return [rank]
            groups[first.key].append(rank)
            since[first.key] = min(first.since, since.get(first.key, first.since))
        by_age = sorted(groups, key=lambda key: (since[key], min(groups[key])))
        # If another rank has the same item further back, what it has before that goes first.
        ready = [key for key in by_age if len(groups[key]) == len(self._holders[key])] or by_age
        if not ready:
            return []
        key = ready[0]
        # Lines keep the order in which they came, but values read best in that of their ranks.
        displays = [each for each in ready if self._is_display(groups[each][0])]
        if key in displays:
            key = min(displays, key=lambda each: min(groups[each]))
        if all(rank in self._holders[key] for rank in running):
            is_due = now >= since[key] + _SHORTEST_HOLD
        else:
            self._note_if_all_differ(now, running)
            # The oldest item counts, as it may be waiting behind a late rank's young ones.
            is_due = now >= since[by_age[0]] + HOLD or since[key] <= self._differed_at
        if is_due:
            return groups[key]
        return []

    def _is_display(self, rank: int) -> bool:
        return isinstance(self._queues[rank][0].item, Displayed)

    def _note_if_all_differ(self, now: float, running: Collection[int]) -> None:
        if all(rank in self._queues for rank in running):
            latest = max(queue[0].since for queue in self._queues.values())
            if now >= latest + _HOLD_IF_ALL_DIFFER:
                self._differed_at = max(self._differed_at, latest)

    def _remove(self, rank: int, index: int) -> Item:
        queue = self._queues[rank]
        _, key, item = queue[index]
        del queue[index]
        if not queue:
            del self._queues[rank]
        holders = self._holders[key]
        holders[rank] -= 1
        if not holders[rank]:
            del holders[rank]
        if not holders:
            del self._holders[key]
        return item


def _key_of(item: Item) -> Hashable:
    if isinstance(item, Displayed):  # Each rank makes up its own ids.
        return "display", item.bundle, bool(item.display_id), item.is_update
    if isinstance(item, Line):
        return item.stream, item.text
    return type(item).__name__
