"""The samples in a record, of what each rank has used and of how much it has waited for others.

Old samples are merged, so that a job of any length has a bounded number of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, Generic, NamedTuple, TypeVar

import msgpack

from oarlock.records.packing import read_rows

_RECENT_SHARE = 0.1  # So many of the samples that are kept are the latest ones, as they are.
_PEAKS = "memory_bytes", "gpu_memory_bytes"  # Every other figure is a mean.
_LARGEST_NUMBER = 9  # MessagePack takes at most so many bytes for a number.


class Sample(NamedTuple):
    """What a rank and its children have used in the `seconds` before `time`."""

    time: float
    rank: int
    seconds: float
    cpu_percent: float  # 100 is one core.
    memory_bytes: int
    gpu_memory_bytes: int


class WaitSample(NamedTuple):
    """A rank has waited for this share of the `seconds` before `time`."""

    time: float
    rank: int
    seconds: float
    wait_share: float


S = TypeVar("S", Sample, WaitSample)


class SampleFile(Generic[S]):
    """The layout of a file with one kind of sample."""

    def __init__(self, file_name: str, kind: type[S]) -> None:
        self.FILE_NAME = file_name
        self._kind: type[S] = kind
        self._largest_sample = 1 + _LARGEST_NUMBER * len(kind._fields)

    def encode(self, entry: S) -> bytes:
        return bytes(msgpack.packb(entry))

    def size_of(self, entry: S) -> int:
        return self._largest_sample

    def decode(self, file: BinaryIO) -> Iterator[S]:
        for sample in read_rows(file, self._kind):
            # Damage can turn a figure into one that no plot has an axis for.
            if all(0 <= figure < 1e18 for figure in sample):
                yield sample

    def shorten(self, samples: Iterable[S], size: int) -> list[S]:
        """Merge old samples. The latest stay as they are, to show what led up to a failure."""
        wanted = size // self._largest_sample
        old = list(samples)
        recent = old[len(old) - int(wanted * _RECENT_SHARE) :]
        del old[len(old) - len(recent) :]
        if not old:
            return recent
        # The time is divided into equal periods, and a rank's samples in each of them become one.
        periods = max((wanted - len(recent)) // len({sample.rank for sample in old}), 1)
        times = [sample.time for sample in old]
        start = min(times)
        # The latest sample must fall into the last period, and not begin another.
        length = (max(times) - start + 0.001) / periods
        groups: defaultdict[tuple[int, int], list[S]] = defaultdict(list)
        for sample in old:
            groups[int((sample.time - start) / length), sample.rank].append(sample)
        return [merge(groups[key]) for key in sorted(groups)] + recent


USAGE = SampleFile("usage.msgpack", Sample)
WAITS = SampleFile("waits.msgpack", WaitSample)


def merge(samples: Sequence[S]) -> S:
    """Return one sample that stands for several of the same rank."""
    times, ranks, seconds, *figures = zip(*samples, strict=True)
    merged = [max(times), ranks[0], sum(seconds)]
    for name, values in zip(samples[0]._fields[3:], figures, strict=True):
        if name in _PEAKS:
            merged.append(max(values))
        else:
            total = sum(value * length for value, length in zip(values, seconds, strict=True))
            merged.append(total / max(sum(seconds), 1e-9))
    return type(samples[0])(*merged)
