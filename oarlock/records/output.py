"""The ranks' output in a record, and how it is cut down when there is too much of it.

Each chunk says where it begins in all that its rank has printed. A cut therefore needs no mark of
its own: it is the gap between the end of one chunk and the offset of that rank's next one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO, NamedTuple

import msgpack

from oarlock.records.packing import read_rows

FILE_NAME = "output.msgpack"

_START_SHARE = 0.25  # So much of what a rank keeps is from its start, and the rest from its end.
# Once a backlog has been cut, it holds only so much. Copying a flood through more memory than the
# processor's cache has would slow the job's output by a fifth.
_FLOOD_LIMIT = 2 << 20
_MEMORY_PER_CHUNK = 200  # A chunk takes about so many bytes in memory, besides its data.


class Chunk(NamedTuple):
    """Whole lines that a rank has printed at one time."""

    time: float
    rank: int
    offset: int
    data: bytes

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


def encode(entry: Chunk) -> bytes:
    return bytes(msgpack.packb(entry))


def size_of(entry: Chunk) -> int:
    """Return the most bytes that `encode` can give, without copying the data."""
    return len(entry.data) + 30


def decode(file: BinaryIO) -> Iterator[Chunk]:
    return read_rows(file, Chunk)


def shorten(chunks: Iterable[Chunk], size: int, spans: Mapping[int, range]) -> Iterator[Chunk]:
    """Keep about `size` bytes in all, from the start and from the end of each rank's output.

    `spans` has the offsets that each rank's chunks cover. The ranks that have printed most are cut
    first, so one that prints without end never pushes out the few lines of another.
    """
    share = _fair_share([len(span) for span in spans.values()], size)
    from_start = int(share * _START_SHARE)
    for chunk in chunks:
        span = spans[chunk.rank]
        cut_begins = span.start + from_start
        cut_ends = span.stop - (share - from_start)
        if cut_ends <= cut_begins or chunk.end <= cut_begins or chunk.offset >= cut_ends:
            yield chunk
            continue
        if chunk.offset < cut_begins:
            yield from _part_before(chunk, cut_begins, is_first=chunk.offset == span.start)
        if chunk.end > cut_ends:
            yield from _part_from(chunk, cut_ends, is_last=chunk.end == span.stop)


def _fair_share(sizes: list[int], total: int) -> int:
    """Return the most that any rank may keep, if those that have less keep all that they have."""
    for index, size in enumerate(sorted(sizes)):
        share = total // (len(sizes) - index)
        if size > share:
            return max(share, 1)
        total -= size
    return max(sizes, default=0)


def _part_before(chunk: Chunk, offset: int, is_first: bool) -> Iterator[Chunk]:
    """Yield the whole lines before an offset. Of a rank's first line, a part will do."""
    length = chunk.data.rfind(b"\n", 0, offset - chunk.offset) + 1
    if not length and is_first:
        length = offset - chunk.offset
    if length:
        yield chunk._replace(data=chunk.data[:length])


def _part_from(chunk: Chunk, offset: int, is_last: bool) -> Iterator[Chunk]:
    """Yield the whole lines from an offset on. Of a rank's last line, a part will do."""
    start = chunk.data.find(b"\n", offset - chunk.offset - 1, -1) + 1
    if not start and is_last:
        start = offset - chunk.offset
    if start:
        yield chunk._replace(offset=chunk.offset + start, data=chunk.data[start:])


class Backlog:
    """Output that waits in memory to be written or sent. Past `limit` bytes, it is shortened."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.printed: Counter[int] = Counter()  # These are the bytes that each rank has printed.
        self._chunks: list[Chunk] = []
        self.is_flooded = False  # Some of what waits now has been cut.
        self.size = 0  # This is the memory that the chunks take.

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def add(self, time: float, rank: int, data: bytes, bytes_cut: int = 0) -> None:
        """Add a rank's next lines. `bytes_cut` were printed before them, and are already lost."""
        offset = self.printed[rank] + bytes_cut
        self.printed[rank] = offset + len(data)
        self._chunks.append(Chunk(time, rank, offset, data))
        self.size += len(data) + _MEMORY_PER_CHUNK
        if self.size > self.limit or (self.is_flooded and self.size > _FLOOD_LIMIT):
            self.is_flooded = True
            self._shorten(min(self.limit, _FLOOD_LIMIT))

    def take(self, size: float = float("inf")) -> list[Chunk]:
        """Remove the oldest chunks and return them: as few as make up `size`, or else all."""
        count = 0
        size_before = self.size
        while count < len(self._chunks) and size_before - self.size < size:
            self.size -= len(self._chunks[count].data) + _MEMORY_PER_CHUNK
            count += 1
        taken = self._chunks[:count]
        del self._chunks[:count]
        if not self._chunks:
            self.is_flooded = False
        return taken

    def _shorten(self, limit: int) -> None:
        spans: dict[int, range] = {}
        for chunk in self._chunks:
            if chunk.rank not in spans:
                spans[chunk.rank] = range(chunk.offset, self.printed[chunk.rank])
        wanted = limit // 2
        while self.size > limit * 3 // 4 and wanted:
            self._chunks = list(shorten(self._chunks, wanted, spans))
            self.size = sum(len(chunk.data) + _MEMORY_PER_CHUNK for chunk in self._chunks)
            wanted //= 2


class Position:
    """How far a reader has come in each rank's output."""

    def __init__(self) -> None:
        self._offsets: Counter[int] = Counter()

    def advance(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, int]]:
        """Yield the chunks that are new to the reader, each with the bytes that were cut before it.

        A reader can therefore start again from the top when the file has been rewritten.
        """
        for chunk in chunks:
            reached = self._offsets[chunk.rank]
            if chunk.offset >= reached:
                self._offsets[chunk.rank] = chunk.end
                yield chunk, chunk.offset - reached
