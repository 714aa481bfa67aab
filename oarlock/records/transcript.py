"""Reads what a job has printed, in order of time, and can go on reading as the job runs."""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from oarlock.records import events, output
from oarlock.records.events import Entry
from oarlock.records.jobs import RecordedJob
from oarlock.records.reader import FileReplaced, Reader

E = TypeVar("E")


class Lines(NamedTuple):
    """Whole lines of a rank."""

    time: float
    rank: int
    data: bytes


class Cut(NamedTuple):
    """So many bytes of a rank's output are missing before its next lines."""

    time: float
    rank: int
    size: int


class Happening(NamedTuple):
    """One of the record's events."""

    time: float
    entry: Entry


Item = Lines | Cut | Happening


class Transcript:
    def __init__(self) -> None:
        self._readers: dict[str, _RecordReader] = {}

    def read_on(self, job: RecordedJob) -> Iterator[Item]:
        """Yield what has been added to the job's records since the last call."""
        sources: list[Iterable[Item]] = []
        for record in job.records:
            if record.path not in self._readers:
                self._readers[record.path] = _RecordReader(record.path)
            reader = self._readers[record.path]
            entries = job.events_of(record, reader.events())
            happenings = [Happening(entry["time"], entry) for entry in entries]
            sources += [reader.output(), happenings]
        return heapq.merge(*sources, key=lambda item: item.time)


class _RecordReader:
    def __init__(self, path: str) -> None:
        self._events = Reader(path, events)
        self._output = Reader(path, output)
        self._position = output.Position()
        self._events_read = 0

    def events(self) -> Iterator[Entry]:
        for entry in _read_on(self._events):
            if entry["number"] >= self._events_read:
                self._events_read = entry["number"] + 1
                yield entry

    def output(self) -> Iterator[Lines | Cut]:
        for chunk, bytes_cut in self._position.advance(_read_on(self._output)):
            if bytes_cut:
                yield Cut(chunk.time, chunk.rank, bytes_cut)
            data = chunk.data
            if not data.endswith(b"\n"):  # A very long line has been cut.
                data += b"\n"
            yield Lines(chunk.time, chunk.rank, data)


def _read_on(reader: Reader[E]) -> Iterator[E]:
    """Go on in the new file if the old one is replaced. The caller skips what it has seen."""
    try:
        yield from reader.read_on()
    except FileReplaced:
        yield from reader.read_on()
