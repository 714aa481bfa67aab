"""A sparse table's rows and their optimizer state."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from oarlock.kernels import fused
from oarlock.train.initializers import Assign, Constant, Normal, Uniform, VarianceScaling
from oarlock.train.sparse.index import Column, Index, scramble

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_STARTS = {"assign": Assign, "constant": Constant, "normal": Normal, "uniform": Uniform}


class Kind(NamedTuple):
    """What a program says of a table."""

    width: int
    dtype: Any
    initializer: Any
    limit: int | None  # ids are from 0 to below this, or else any int64

    def first_rows(self, ids: Any, seed: int) -> Any:
        """A row starts from its id and the seed alone, wherever and whenever it is made."""
        start = self.initializer
        if isinstance(start, Constant):
            return np.full((len(ids), self.width), start.value, self.dtype)
        if isinstance(start, Assign):
            return np.asarray(start.value)[ids].astype(self.dtype)
        streams = scramble(scramble(ids) + np.uint64(seed))
        bits = scramble(streams[:, None] + np.arange(self.width, dtype=np.uint64) * _GOLDEN)
        evenly = ((bits >> np.uint64(32)).astype(np.uint32) + 0.5) / 2**32
        if isinstance(start, Uniform):
            return (start.low + (start.high - start.low) * evenly).astype(self.dtype)
        angles = bits.astype(np.uint32) * (2 * np.pi / 2**32)
        normal = np.sqrt(-2 * np.log(evenly)) * np.cos(angles)  # Box and Muller
        return (start.mean + start.std * normal).astype(self.dtype)


def make_kind(shape: Sequence[int], dtype: Any, initializer: Any, *, bounded: bool) -> Kind:
    if len(shape) != 2 or min(shape) < 1:
        raise ValueError(f"a table's size is [rows, width], both at least 1, not {list(shape)}")
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"a sparse table holds float32 or float64, not {dtype}")
    if isinstance(initializer, VarianceScaling):
        initializer = initializer._for_shape(tuple(shape))
    if bounded and isinstance(initializer, Assign):
        initializer._check_shape(tuple(shape))
    elif not isinstance(initializer, Constant | Uniform | Normal):
        raise TypeError(
            "rows are made one by one, so a sparse table needs a constant, uniform, normal, "
            f"Xavier or Kaiming initializer, not {type(initializer).__name__}"
        )
    return Kind(int(shape[1]), np.dtype(dtype), initializer, int(shape[0]) if bounded else None)


class Table:
    """A row is stored once it is changed. Ids come as distinct int64."""

    def __init__(self, kind: Kind, seed: int = 0) -> None:
        self.kind = kind
        self.seed = seed
        self.shape = -1, kind.width
        self.steps = 0
        self._index = Index()
        self._columns = [Column(kind.dtype, kind.width)]  # the weights, then the optimizer's
        self._recent: list[tuple[Any, Any]] = []  # ids and their numbers, as a step follows a pull

    def __len__(self) -> int:
        return self._index.count

    def ids(self) -> Any:
        return self._index.ids.array[: len(self)].copy()

    def has(self, ids: Any) -> Any:
        return self._index.find(ids) >= 0

    def pull(self, ids: Any) -> Any:
        numbers = self._index.find(ids)
        rows = self._columns[0].array.take(numbers, axis=0)
        if len(new := np.flatnonzero(numbers < 0)):
            rows[new] = self.kind.first_rows(ids[new], self.seed)
        else:
            self._recent = [(ids.copy(), numbers)]
        return rows

    def step(self, ids: Any, gradients: Any, optimizer: str, scalars: fused.Scalars) -> None:
        """Other rows, and their state, stay as they are."""
        numbers, new = self._find_or_add(ids, 1 + fused.STATES[optimizer])
        columns = self._columns[: 1 + fused.STATES[optimizer]]
        weights, *states = arrays = [column.array.take(numbers, axis=0) for column in columns]
        if len(new):
            weights[new] = self.kind.first_rows(ids[new], self.seed)
        fused.step(optimizer, weights, np.ascontiguousarray(gradients), states, scalars)
        for column, array in zip(columns, arrays, strict=True):
            column.put(numbers, array)

    def write(self, ids: Any, arrays: Sequence[Any]) -> None:
        """The weights, and perhaps the optimizer's state."""
        numbers, _ = self._find_or_add(ids, len(arrays))
        for column, array in zip(self._columns, arrays, strict=False):
            column.put(numbers, array)

    def read(self, at_once: int) -> Iterator[tuple[Any, list[Any]]]:
        """Copies of all that is stored, in the form that `write` takes."""
        for start in range(0, len(self), at_once):
            span = slice(start, min(len(self), start + at_once))
            yield self._index.ids.array[span].copy(), [c.array[span].copy() for c in self._columns]

    @property
    def start(self) -> list[Any]:
        """The initializer as plain values. With the seed, it stands for the rows not stored."""
        initializer = self.kind.initializer
        name = next(name for name, kind in _STARTS.items() if isinstance(initializer, kind))
        if isinstance(initializer, Assign):
            return [name, np.asarray(initializer.value)]
        return [name, *(float(getattr(initializer, f.name)) for f in fields(_STARTS[name]))]

    @start.setter
    def start(self, stored: Sequence[Any]) -> None:
        if stored[0] == "assign" and len(stored[1]) != self.kind.limit:
            raise ValueError(f"the stored table has {len(stored[1])} rows; give the model as many")
        self.kind = self.kind._replace(initializer=_STARTS[stored[0]](*stored[1:]))

    def state_dict(self) -> dict[str, Any]:
        return {
            "width": self.kind.width,
            "seed": self.seed,
            "start": self.start,
            "steps": self.steps,
            "parts": [list(part) for part in self.read(len(self) or 1)],
        }

    @classmethod
    def from_state_dict(cls, kind: Kind, state: Mapping[str, Any]) -> "Table":
        table = cls(kind, state["seed"])
        table.steps, table.start = state["steps"], state["start"]
        for ids, arrays in state["parts"]:
            table.write(ids, arrays)
        return table

    def _find_or_add(self, ids: Any, columns: int) -> tuple[Any, Any]:
        """Their numbers, and the positions of those that are new."""
        known = next((n for asked, n in self._recent if np.array_equal(asked, ids)), None)
        numbers = self._index.find(ids) if known is None else known
        new = np.flatnonzero(numbers < 0)
        while len(self._columns) < columns:
            self._columns.append(Column(self.kind.dtype, self.kind.width))
        for column in self._columns:
            column.reserve(len(self) + len(new))
        if len(new):
            numbers[new] = self._index.add(ids[new])
        return numbers, new
