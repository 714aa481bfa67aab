"""A short form for lists of ranks, so that a message about a large group stays small."""

from collections.abc import Iterable

from oarlock.rendezvous.protocol import Refusal

Ranges = list[tuple[int, int, int]]  # Each has the start, stop and step of a `range`.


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


def from_ranges(ranges: Ranges, size: int | None = None) -> list[int]:
    """List the ranks. A server passes the job's `size`, and so refuses any rank outside the job."""
    ranks: list[int] = []
    for start, stop, step in ranges:
        if size is not None and not (0 <= start < stop <= size and step > 0 and len(ranks) < size):
            raise Refusal(f"the ranks must be from 0 to {size - 1}")
        ranks.extend(range(start, stop, step))
    return ranks
