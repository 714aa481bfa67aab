"""The samples of each rank's CPU and memory in a record."""

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import msgpack

from oarlock.records import thinning
from oarlock.records.packing import read_rows

FILE_NAME = "usage.msgpack"

_BYTES_PER_SAMPLE = 51  # No sample takes more.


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
    return filter(thinning.is_possible, samples)


def shorten(samples: Iterable[Sample], size: int) -> list[Sample]:
    return thinning.thin_out(samples, size // _BYTES_PER_SAMPLE, merge)


def merge(samples: Sequence[Sample]) -> Sample:
    """Return one sample that stands for several of the same rank."""
    times, ranks, seconds, cpu_percents, memories, gpu_memories = zip(*samples, strict=True)
    cpu_percent = thinning.mean(cpu_percents, seconds)
    return Sample(max(times), ranks[0], sum(seconds), cpu_percent, max(memories), max(gpu_memories))
