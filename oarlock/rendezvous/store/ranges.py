"""Short forms for many ranks, so that a message about a large group stays small and cheap."""

from collections.abc import Iterable

from oarlock.rendezvous.protocol import Refusal

Ranges = list[tuple[int, int, int]]  # Each has the start, stop and step of a `range`.

_MOST_RUNS = 512  # This is enough for any set of ranks in a job of 1,024.


def to_ranges(ranks: Iterable[int]) -> Ranges:
    """For example, the ranks 0, 8, 16 and 17 become [(0, 17, 8), (17, 18, 1)]."""
    ordered = sorted(ranks)
    ranges: Ranges = []
    first = 0
    while first < len(ordered):
        last = first
        step = 1
        if first + 1 < len(ordered):
            step = ordered[first + 1] - ordered[first]
        while last + 1 < len(ordered) and ordered[last + 1] - ordered[last] == step:
            last += 1
        ranges.append((ordered[first], ordered[last] + 1, step))
        first = last + 1
    return ranges


def from_ranges(ranges: Ranges) -> list[int]:
    ranks: list[int] = []
    for start, stop, step in ranges:
        ranks.extend(range(start, stop, step))
    return ranks


class RankSet:
    """The ranks that something waits for, in a job of `size`. It refuses any rank outside the job.

    Every host that waits asks for these ranks, so listing them must not take a step for each.
    """

    def __init__(self, ranges: Ranges, size: int) -> None:
        are_valid = all(0 <= start < stop <= size and step > 0 for start, stop, step in ranges)
        if not are_valid or len(ranges) > size:
            raise Refusal(f"the ranks must be from 0 to {size - 1}")
        self._first = min((start for start, _, _ in ranges), default=0)
        end = max((stop for _, stop, _ in ranges), default=0)
        self._flags = bytearray(end - self._first)  # A rank's byte is 1 while it is in the set.
        for start, stop, step in ranges:
            ones = b"\1" * len(range(start, stop, step))
            self._flags[start - self._first : stop - self._first : step] = ones
        self._count = self._flags.count(1)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, rank: int) -> bool:
        index = rank - self._first
        return 0 <= index < len(self._flags) and self._flags[index] == 1

    def discard(self, rank: int) -> None:
        if rank in self:
            self._flags[rank - self._first] = 0
            self._count -= 1

    def put_back(self, rank: int) -> None:
        """Undo `discard`."""
        self._flags[rank - self._first] = 1
        self._count += 1

    def first_runs(self) -> Ranges:
        """Return the runs of consecutive ranks, or the first of them if there are very many."""
        runs: Ranges = []
        start = self._flags.find(1)
        while start >= 0 and len(runs) < _MOST_RUNS:
            stop = self._flags.find(0, start)
            if stop < 0:
                stop = len(self._flags)
            runs.append((self._first + start, self._first + stop, 1))
            start = self._flags.find(1, stop)
        return runs
