"""The samples of each rank's CPU and memory in a record, and how old ones are thinned out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import msgpack

from oarlock.records.packing import read_rows

FILE_NAME = "usage.msgpack"

_BYTES_PER_SAMPLE = 51  # No sample takes more.
_RECENT_SHARE = 0.1  # So many of the samples that are kept are the latest ones, as they are.


class Sample(NamedTuple):
    """What a rank and its children have used in the `seconds` before `time`."""

    time: float
    rank: int
    seconds: float
    cpu_percent: float  # This is the mean over those seconds, where 100 is one core.
    memory_bytes: int  # This is the most that was seen in those seconds.
    gpu_memory_bytes: int


def encode(entry: Sample) -> bytes:
    return bytes(msgpack.packb(entry))


def size_of(entry: Sample) -> int:
    return _BYTES_PER_SAMPLE


def decode(file: BinaryIO) -> Iterator[Sample]:
    samples = map(Sample._make, read_rows(file, (float, int, float, float, int, int)))
    return filter(_is_possible, samples)


def _is_possible(sample: Sample) -> bool:
    """Damage can turn a figure into one that no plot has an axis for."""
    return all(0 <= figure < 1e18 for figure in sample)


def shorten(samples: Iterable[Sample], size: int) -> list[Sample]:
    """Merge old samples until about `size` bytes are left.

    The latest stay as they are, because they show what led up to a failure.
    """
    old = list(samples)
    wanted = size // _BYTES_PER_SAMPLE
    recent = old[len(old) - int(wanted * _RECENT_SHARE) :]
    del old[len(old) - len(recent) :]
    ranks = len({sample.rank for sample in old})
    return thin_out(old, (wanted - len(recent)) // max(ranks, 1)) + recent


def thin_out(samples: Sequence[Sample], periods: int) -> list[Sample]:
    """Divide the time into equal periods, and merge the samples that a rank has in each."""
    if not samples:
        return []
    times = [sample.time for sample in samples]
    start = min(times)
    # The latest sample must fall into the last period, and not begin another.
    length = (max(times) - start + 0.001) / max(periods, 1)
    groups: defaultdict[tuple[int, int], list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[int((sample.time - start) / length), sample.rank].append(sample)
    return [merge(groups[key]) for key in sorted(groups)]


def merge(samples: Sequence[Sample]) -> Sample:
    """Return one sample that stands for several of the same rank."""
    times, ranks, seconds, cpu_percents, memories, gpu_memories = zip(*samples, strict=True)
    total_seconds = sum(seconds)
    cpu_time = sum(length * percent for length, percent in zip(seconds, cpu_percents, strict=True))
    cpu_percent = cpu_time / max(total_seconds, 1e-9)
    return Sample(
        max(times), ranks[0], total_seconds, cpu_percent, max(memories), max(gpu_memories)
    )
