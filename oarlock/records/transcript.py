"""Reads what a job has printed, in order of time, and can go on reading as the job runs."""

import heapq
import os
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from oarlock.records import events, output
from oarlock.records.jobs import RecordedJob
from oarlock.records.journal import Layout

E = TypeVar("E")

_REMEMBERED = 64  # A reader knows its place in a file again by so many bytes before it.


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
    entry: events.Entry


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
            happenings = reader.happenings()
            if record is not job.latest:  # Each host has its own copy of what concerns them all.
                happenings = [each for each in happenings if not _is_job_wide(each.entry)]
            sources += [reader.output(), happenings]
        return heapq.merge(*sources, key=lambda item: item.time)


def _is_job_wide(entry: events.Entry) -> bool:
    return bool(entry["event"] != "notice" or entry["is_job_wide"])


class _RecordReader:
    def __init__(self, path: str) -> None:
        self._events = _Tail(path, events)
        self._output = _Tail(path, output)
        self._position = output.Position()
        self._events_read = 0

    def happenings(self) -> list[Happening]:
        found = []
        for entry in self._events.read_on():
            if entry["number"] >= self._events_read:
                self._events_read = entry["number"] + 1
                found.append(Happening(entry["time"], entry))
        return found

    def output(self) -> Iterator[Lines | Cut]:
        for chunk, bytes_cut in self._position.advance(self._output.read_on()):
            if bytes_cut:
                yield Cut(chunk.time, chunk.rank, bytes_cut)
            data = chunk.data
            if not data.endswith(b"\n"):  # A very long line has been cut.
                data += b"\n"
            yield Lines(chunk.time, chunk.rank, data)


class _Tail(Generic[E]):
    """Reads a growing file. When the file has been rewritten, it starts again from the top.

    It opens the file anew each time, because NFS may otherwise go on showing the old contents.
    """

    def __init__(self, folder: str, layout: Layout[E]) -> None:
        self._path = os.path.join(folder, layout.FILE_NAME)
        self._layout = layout
        self._offset = 0
        self._last_mark = (0, b"")

    def read_on(self) -> Iterator[E]:
        try:
            with open(self._path, "rb") as file:
                if self._mark(file.fileno()) != self._last_mark:
                    self._offset = 0
                file.seek(self._offset)
                yield from self._layout.decode(file)
                self._offset = file.tell()
                self._last_mark = self._mark(file.fileno())
        except FileNotFoundError:
            return

    def _mark(self, descriptor: int) -> tuple[int, bytes]:
        """Return what tells this file from a rewritten one, which may get its inode number back."""
        start = max(0, self._offset - _REMEMBERED)
        return os.fstat(descriptor).st_ino, os.pread(descriptor, self._offset - start, start)
