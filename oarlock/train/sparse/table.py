"""A sparse table, which holds the rows that have been changed, with their optimizer state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph.randomness import truncate
from oarlock.graph.rules import UNKNOWN
from oarlock.kernels import fused
from oarlock.train.initializers import (
    Assign,
    Constant,
    Normal,
    TruncatedNormal,
    Uniform,
    VarianceScaling,
)
from oarlock.train.sparse.index import GrowingArray, Index, scramble

_SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
# Saved tables know their initializers by these names.
_INITIALIZERS = {
    "assign": Assign,
    "constant": Constant,
    "normal": Normal,
    "truncated_normal": TruncatedNormal,
    "uniform": Uniform,
}


class Kind(NamedTuple):
    """Holds what a program declares about a table."""

    width: int
    dtype: Any
    initializer: Any
    limit: int | None  # Ids run from 0 to just under this. None allows any int64.

    def initial_rows(self, ids: Any, seed: int) -> Any:
        """Return the values that these rows start with.

        They depend only on the id and the seed, so a row is the same wherever and whenever it is
        made, and need not be stored until it changes.
        """
        initializer = self.initializer
        if isinstance(initializer, Constant):
            return np.full((len(ids), self.width), initializer.value, self.dtype)
        if isinstance(initializer, Assign):
            return np.asarray(initializer.value)[ids].astype(self.dtype)

        # Each row has its own SplitMix64 sequence, which gives 64 bits to each of its elements.
        row_seeds = scramble(scramble(ids) + np.uint64(seed))
        offsets = np.arange(self.width, dtype=np.uint64) * _SPLITMIX_INCREMENT
        bits = scramble(row_seeds[:, None] + offsets)
        uniform = ((bits >> np.uint64(32)).astype(np.uint32) + 0.5) / 2**32  # between 0 and 1
        if isinstance(initializer, Uniform):
            extent = initializer.high - initializer.low
            return (initializer.low + extent * uniform).astype(self.dtype)
        # This is the Box-Muller transform, with the low 32 bits as its second uniform number.
        angles = bits.astype(np.uint32) * (2 * np.pi / 2**32)
        normal = np.sqrt(-2 * np.log(uniform)) * np.cos(angles)
        rows = initializer.mean + initializer.std * normal
        if isinstance(initializer, TruncatedNormal):
            truncate(rows, initializer.mean, initializer.std, initializer.a, initializer.b)
        return rows.astype(self.dtype)


def make_kind(shape: Sequence[int], dtype: Any, initializer: Any, *, bounded: bool) -> Kind:
    """Check a table's declaration. A `bounded` table takes only ids from 0 to `shape[0] - 1`."""
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"a table's size is [rows, width], both at least 1, not {list(shape)}")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"a sparse table holds float32 or float64, not {dtype}")
    if isinstance(initializer, VarianceScaling):
        initializer = initializer._for_shape(tuple(shape))
    if bounded and isinstance(initializer, Assign):
        initializer._check_shape(tuple(shape))
    elif not isinstance(initializer, Constant | Uniform | Normal | TruncatedNormal):
        raise TypeError(
            "rows are made one by one, so a sparse table needs a constant, uniform, normal, "
            f"Xavier or Kaiming initializer, not {type(initializer).__name__}"
        )
    rows, width = shape
    limit = None
    if bounded:
        limit = int(rows)
    return Kind(int(width), np.dtype(dtype), initializer, limit)


class Table:
    """Holds a table's rows by id. A row is stored only once a step or a write has changed it.

    Every method that takes ids needs them as distinct int64.
    """

    def __init__(self, kind: Kind, seed: int = 0) -> None:
        self.kind = kind
        self.seed = seed
        self.shape = (UNKNOWN, kind.width)
        self.steps = 0
        self._index = Index()  # An id's number is the position of its row in each array.
        # The first array has the weights, and any others have the optimizer's moments.
        self._arrays = [GrowingArray(kind.dtype, kind.width)]
        # A step usually follows a pull of the same ids, so the last pull's search is kept.
        self._pulled_ids: Any = None
        self._pulled_numbers: Any = None

    def __len__(self) -> int:
        return self._index.count

    def ids(self) -> Any:
        """Return the ids of the stored rows."""
        return self._index.ids.array[: len(self)].copy()

    def has(self, ids: Any) -> Any:
        """Say for each id whether its row is stored."""
        return self._index.find(ids) >= 0

    def pull(self, ids: Any) -> Any:
        """Return a copy of these rows' weights. Nothing is stored by this."""
        numbers = self._index.find(ids)
        rows = self._arrays[0].array.take(numbers, axis=0)
        new = np.flatnonzero(numbers < 0)
        if len(new):
            rows[new] = self.kind.initial_rows(ids[new], self.seed)
        else:
            # Only a search that found every id stays right when more ids are added.
            self._pulled_ids = ids.copy()
            self._pulled_numbers = numbers
        return rows

    def step(self, ids: Any, gradients: Any, optimizer: str, scalars: fused.Scalars) -> None:
        """Take an optimizer's step on these rows. All other rows and their moments stay."""
        array_count = 1 + fused.STATES[optimizer]
        numbers, new = self._find_or_add(ids, array_count)
        stored = self._arrays[:array_count]
        copies = [each.array.take(numbers, axis=0) for each in stored]
        weights, *moments = copies
        if len(new):
            weights[new] = self.kind.initial_rows(ids[new], self.seed)
        fused.step(optimizer, weights, np.ascontiguousarray(gradients), moments, scalars)
        for each, rows in zip(stored, copies, strict=True):
            each.put(numbers, rows)

    def write(self, ids: Any, arrays: Sequence[Any]) -> None:
        """Store rows. `arrays` holds their weights, and then any number of their moments."""
        numbers, _ = self._find_or_add(ids, len(arrays))
        for each, rows in zip(self._arrays, arrays, strict=False):
            each.put(numbers, rows)

    def read(self, at_once: int) -> Iterator[tuple[Any, list[Any]]]:
        """Yield copies of all stored rows, `at_once` at a time, as the arguments of `write`."""
        for start in range(0, len(self), at_once):
            span = slice(start, min(len(self), start + at_once))
            ids = self._index.ids.array[span].copy()
            yield ids, [each.array[span].copy() for each in self._arrays]

    @property
    def start(self) -> list[Any]:
        """Return the initializer as plain values, such as ["normal", 0.0, 1.0].

        In a saved table, this and the seed stand for all the rows that are not stored.
        """
        initializer = self.kind.initializer
        if isinstance(initializer, Assign):
            return ["assign", np.asarray(initializer.value)]
        name = next(name for name, cls in _INITIALIZERS.items() if isinstance(initializer, cls))
        arguments = [getattr(initializer, field.name) for field in fields(_INITIALIZERS[name])]
        return [name, *map(float, arguments)]

    @start.setter
    def start(self, saved: Sequence[Any]) -> None:
        name, *arguments = saved
        initializer = _INITIALIZERS[name](*arguments)
        if isinstance(initializer, Assign) and len(initializer.value) != self.kind.limit:
            rows = len(initializer.value)
            raise ValueError(f"the stored table has {rows} rows; give the model as many")
        self.kind = self.kind._replace(initializer=initializer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "width": self.kind.width,
            "seed": self.seed,
            "start": self.start,
            "steps": self.steps,
            "parts": [list(part) for part in self.read(at_once=max(len(self), 1))],
        }

    @classmethod
    def from_state_dict(cls, kind: Kind, state: Mapping[str, Any]) -> "Table":
        """Return the saved table. Its initializer replaces the one in `kind`."""
        table = cls(kind, state["seed"])
        table.steps = state["steps"]
        table.start = state["start"]
        for ids, arrays in state["parts"]:
            table.write(ids, arrays)
        return table

    def _find_or_add(self, ids: Any, array_count: int) -> tuple[Any, Any]:
        """Give every id a row in at least `array_count` arrays.

        Return the ids' numbers, and the positions in `ids` of those that had no row before.
        """
        if self._pulled_ids is not None and np.array_equal(self._pulled_ids, ids):
            numbers = self._pulled_numbers
        else:
            numbers = self._index.find(ids)
        new = np.flatnonzero(numbers < 0)
        while len(self._arrays) < array_count:
            self._arrays.append(GrowingArray(self.kind.dtype, self.kind.width))
        for each in self._arrays:
            each.reserve(len(self) + len(new))
        if len(new):
            numbers[new] = self._index.add(ids[new])
        return numbers, new
