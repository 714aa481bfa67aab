"""The samples in a record of how much each rank has waited for the others in collectives."""

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import msgpack

from oarlock.records import thinning
from oarlock.records.packing import read_rows

FILE_NAME = "waits.msgpack"

_BYTES_PER_SAMPLE = 33  # No sample takes more.


class WaitSample(NamedTuple):
    """A rank has waited for this share of the `seconds` before `time`."""

    time: float
    rank: int
    seconds: float
    wait_share: float


def encode(entry: WaitSample) -> bytes:
    return bytes(msgpack.packb(entry))


def size_of(entry: WaitSample) -> int:
    return _BYTES_PER_SAMPLE


def decode(file: BinaryIO) -> Iterator[WaitSample]:
    samples = map(WaitSample._make, read_rows(file, (float, int, float, float)))
    return filter(thinning.is_possible, samples)


def shorten(samples: Iterable[WaitSample], size: int) -> list[WaitSample]:
    return thinning.thin_out(samples, size // _BYTES_PER_SAMPLE, merge)


def merge(samples: Sequence[WaitSample]) -> WaitSample:
    """Return one sample that stands for several of the same rank."""
    times, ranks, seconds, shares = zip(*samples, strict=True)
    return WaitSample(max(times), ranks[0], sum(seconds), thinning.mean(shares, seconds))
