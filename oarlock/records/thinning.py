"""Merges old samples, so that a job of any length has a bounded number of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

_RECENT_SHARE = 0.1  # So many of the samples that are kept are the latest ones, as they are.


class Measurement(Protocol):
    """Something that was measured for a rank in the `seconds` before `time`."""

    @property
    def time(self) -> float: ...

    @property
    def rank(self) -> int: ...

    @property
    def seconds(self) -> float: ...


M = TypeVar("M", bound=Measurement)


def thin_out(samples: Iterable[M], wanted: int, merge: Callable[[Sequence[M]], M]) -> list[M]:
    """Merge old samples until about so many are left.

    The latest stay as they are, because they show what led up to a failure.
    """
    old = list(samples)
    recent = old[len(old) - int(wanted * _RECENT_SHARE) :]
    del old[len(old) - len(recent) :]
    if not old:
        return recent
    # The time is divided into equal periods, and the samples that a rank has in each become one.
    periods = max((wanted - len(recent)) // len({sample.rank for sample in old}), 1)
    times = [sample.time for sample in old]
    start = min(times)
    # The latest sample must fall into the last period, and not begin another.
    length = (max(times) - start + 0.001) / periods
    groups: defaultdict[tuple[int, int], list[M]] = defaultdict(list)
    for sample in old:
        groups[int((sample.time - start) / length), sample.rank].append(sample)
    return [merge(groups[key]) for key in sorted(groups)] + recent


def mean(values: Sequence[float], seconds: Sequence[float]) -> float:
    """Return the mean of values that have each held for so many seconds."""
    total = sum(value * length for value, length in zip(values, seconds, strict=True))
    return total / max(sum(seconds), 1e-9)


def is_possible(sample: Iterable[float]) -> bool:
    """Damage can turn a figure into one that no plot has an axis for."""
    return all(0 <= figure < 1e18 for figure in sample)
