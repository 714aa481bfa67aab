"""Numbers int64 ids in the order that they came, whole batches at a time.

It is a hash table in two arrays, at 16 to 24 bytes an id. A dict would take over 100.
"""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import linux

MAX_IDS = 2**31 - 1
_BATCH = 1 << 18  # ids that are placed at once, which bounds the temporary arrays


def scramble(ids: Any) -> Any:
    """SplitMix64's finaliser. Stored tables depend on it for the rows that they lack."""
    x = ids.view(np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def distinct(ids: Any) -> Any:
    """Sorted. From NumPy 2.3, `unique` takes many times as long."""
    ids = np.sort(ids, axis=None)
    return ids[np.concatenate([[True], ids[1:] != ids[:-1]])[: len(ids)]]


def merged(parts: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
    """From several lists of distinct ids with their rows: all the ids, and each one's sum."""
    ids = distinct(np.concatenate([ids for ids, _ in parts]))
    sums = np.zeros((len(ids), parts[0][1].shape[1]), parts[0][1].dtype)
    for some, rows in parts:
        sums[np.searchsorted(ids, some)] += rows
    return ids, sums


class Column:
    """Rows that start as zeros. It grows without a copy, and untouched ones take no memory."""

    def __init__(self, dtype: Any, *row: int) -> None:
        self._row = row
        self._dtype = np.dtype(dtype)
        self._row_bytes = self._dtype.itemsize * int(np.prod(row))
        self._memory = mmap.mmap(-1, self._row_bytes, mmap.MAP_PRIVATE)
        self.array = self._view()

    def reserve(self, rows: int) -> None:
        """No view of `array` may be alive."""
        if rows > len(self.array):
            del self.array
            try:
                self._memory.resize(2 * rows * self._row_bytes)
                linux.prefer_huge_pages(self._memory)  # rows are used in no order
            except OSError:
                raise MemoryError(f"no room for a sparse table of {rows:,} rows") from None
            finally:
                self.array = self._view()

    def put(self, positions: Any, rows: Any) -> None:
        # As single items, rows are copied several times faster.
        item = np.dtype((np.void, self._row_bytes))
        rows = np.ascontiguousarray(rows, self._dtype)
        self.array.reshape(-1).view(item).put(positions, rows.reshape(-1).view(item))

    def _view(self) -> Any:
        return np.frombuffer(self._memory, self._dtype).reshape(-1, *self._row)


class Index:
    def __init__(self) -> None:
        self.count = 0
        self.ids = Column(np.int64)  # by number
        self._slots = np.full(8, -1, np.int32)  # numbers; at most half of them are taken

    def find(self, ids: Any) -> Any:
        """Each one's number, or -1."""
        (slots, strides), known = self._first_slots(ids), self.ids.array
        numbers = self._slots.take(slots)
        open = np.flatnonzero((numbers >= 0) & (known.take(numbers) != ids))
        while len(open):
            slots[open] = tried = (slots.take(open) + strides.take(open)) & (len(self._slots) - 1)
            numbers[open] = found = self._slots.take(tried)
            open = open[(found >= 0) & (known.take(found) != ids.take(open))]
        return numbers

    def add(self, ids: Any) -> Any:
        """They must be new and distinct. Returns their numbers."""
        first, count = self.count, self.count + len(ids)
        if count > MAX_IDS:
            raise MemoryError(f"a process holds {MAX_IDS:,} rows of a table at most; add servers")
        self.ids.reserve(count)
        self.ids.array[first:count] = ids
        placed = first
        if 2 * count > len(self._slots):
            self._slots, placed = np.empty(1 << (2 * count - 1).bit_length(), np.int32), 0
            self._slots.fill(-1)  # only now, when the old ones have been freed
        for start in range(placed, count, _BATCH):
            self._place(np.arange(start, min(count, start + _BATCH), dtype=np.int32))
        self.count = count
        return np.arange(first, count)

    def _first_slots(self, ids: Any) -> tuple[Any, Any]:
        """And how far apart each id's further ones are: an odd distance, which reaches all."""
        bits = scramble(ids).view(np.int64)
        return bits & (len(self._slots) - 1), (bits >> 32) | 1

    def _place(self, numbers: Any) -> None:
        slots, strides = self._first_slots(self.ids.array.take(numbers))
        while len(numbers):
            free = self._slots.take(slots) < 0
            self._slots[slots[free]] = numbers[free]  # of several that want one, the last wins
            lost = np.flatnonzero(self._slots.take(slots) != numbers)
            numbers, strides = numbers.take(lost), strides.take(lost)
            slots = (slots.take(lost) + strides) & (len(self._slots) - 1)
