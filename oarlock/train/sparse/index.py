"""Gives int64 ids the numbers 0, 1, 2 and so on, in the order that they arrive.

The index is a hash table in two NumPy arrays, and works on whole batches of ids. It takes 16 to 24
bytes for each id, where a dict would take over 100.
"""

import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock import linux

MAX_IDS = 2**31 - 1
_BATCH = 1 << 18  # This many ids are placed at once, which bounds the temporary arrays.
_EMPTY = -1


def scramble(ids: Any) -> Any:
    """Hash 64-bit integers with SplitMix64's finalizer.

    This function must never change: a saved table derives the rows that it does not store from it.
    """
    x = ids.view(np.uint64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def distinct(ids: Any) -> Any:
    """Return the distinct ids, sorted. From NumPy 2.3, `np.unique` takes many times as long."""
    ids = np.sort(ids, axis=None)
    is_first = np.ones(len(ids), bool)
    is_first[1:] = ids[1:] != ids[:-1]
    return ids[is_first]


def merged(parts: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Add up several (ids, rows) pairs, and return all their ids with the sum of each id's rows.

    Within one pair the ids must be distinct.
    """
    all_ids = distinct(np.concatenate([ids for ids, _ in parts]))
    _, first_rows = parts[0]
    sums = np.zeros((len(all_ids), first_rows.shape[1]), first_rows.dtype)
    for ids, rows in parts:
        sums[np.searchsorted(all_ids, ids)] += rows
    return all_ids, sums


class GrowingArray:
    """Holds an array, `array`, whose number of rows can grow. New rows are zeros.

    The memory is mapped, so it grows without a copy, and rows take no memory until they are used.
    """

    def __init__(self, dtype: Any, *row_shape: int) -> None:
        self._row_shape = row_shape
        self._dtype = np.dtype(dtype)
        self._row_bytes = self._dtype.itemsize * math.prod(row_shape)
        self._memory = mmap.mmap(-1, self._row_bytes, mmap.MAP_PRIVATE)
        self.array = self._view()

    def reserve(self, rows: int) -> None:
        """Make room for at least this many rows. The memory may move, so no view of it may live."""
        if rows <= len(self.array):
            return
        del self.array
        try:
            self._memory.resize(2 * rows * self._row_bytes)
            linux.prefer_huge_pages(self._memory)  # These help because rows are used in no order.
        except OSError:
            raise MemoryError(f"no room for a sparse table of {rows:,} rows") from None
        finally:
            self.array = self._view()

    def put(self, positions: Any, rows: Any) -> None:
        """Do `array[positions] = rows`, several times faster, by treating each row as one item."""
        item = np.dtype((np.void, self._row_bytes))
        rows = np.ascontiguousarray(rows, self._dtype)
        self.array.reshape(-1).view(item).put(positions, rows.reshape(-1).view(item))

    def _view(self) -> Any:
        return np.frombuffer(self._memory, self._dtype).reshape(-1, *self._row_shape)


class Index:
    """Maps ids to their numbers, by open addressing with double hashing.

    `ids` lists the ids by their numbers, and each slot holds a number or is empty. An id's hash
    gives its first slot and a stride. The search goes on by that stride until it finds the id's
    number or an empty slot. At most half of the slots are taken, so searches are short.
    """

    def __init__(self) -> None:
        self.count = 0
        self.ids = GrowingArray(np.int64)
        self._slots = np.full(8, _EMPTY, np.int32)  # The length is always a power of two.

    def find(self, ids: Any) -> Any:
        """Return each id's number, or -1 for an id that has not been added."""
        known_ids = self.ids.array
        slots, strides = self._slots_and_strides(ids)
        numbers = self._slots.take(slots)
        # These are the positions in `ids` whose slot holds the number of another id.
        searching = np.flatnonzero((numbers != _EMPTY) & (known_ids.take(numbers) != ids))
        while len(searching):
            next_slots = self._wrapped(slots.take(searching) + strides.take(searching))
            found = self._slots.take(next_slots)
            slots[searching] = next_slots
            numbers[searching] = found
            is_other_id = (found != _EMPTY) & (known_ids.take(found) != ids.take(searching))
            searching = searching[is_other_id]
        return numbers

    def add(self, ids: Any) -> Any:
        """Add ids that are new and distinct, and return their numbers."""
        old_count = self.count
        new_count = old_count + len(ids)
        if new_count > MAX_IDS:
            raise MemoryError(f"a process holds {MAX_IDS:,} rows of a table at most; add servers")
        self.ids.reserve(new_count)
        self.ids.array[old_count:new_count] = ids
        first_unplaced = old_count
        if 2 * new_count > len(self._slots):
            # The new slots take memory only when they are filled, after the old ones are freed.
            self._slots = np.empty(1 << (2 * new_count - 1).bit_length(), np.int32)
            self._slots.fill(_EMPTY)
            first_unplaced = 0
        for start in range(first_unplaced, new_count, _BATCH):
            self._place(np.arange(start, min(new_count, start + _BATCH), dtype=np.int32))
        self.count = new_count
        return np.arange(old_count, new_count)

    def _slots_and_strides(self, ids: Any) -> tuple[Any, Any]:
        """Return each id's first slot and its stride. A stride is odd, so it reaches all slots."""
        bits = scramble(ids).view(np.int64)
        return self._wrapped(bits), (bits >> 32) | 1

    def _wrapped(self, slots: Any) -> Any:
        return slots & (len(self._slots) - 1)

    def _place(self, numbers: Any) -> None:
        """Put each of these numbers into the first empty slot that its id's search reaches."""
        slots, strides = self._slots_and_strides(self.ids.array.take(numbers))
        while len(numbers):
            is_empty = self._slots.take(slots) == _EMPTY
            # If several numbers want the same slot, the last one gets it, and the others go on.
            self._slots[slots[is_empty]] = numbers[is_empty]
            unplaced = np.flatnonzero(self._slots.take(slots) != numbers)
            numbers = numbers.take(unplaced)
            strides = strides.take(unplaced)
            slots = self._wrapped(slots.take(unplaced) + strides)
