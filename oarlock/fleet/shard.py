"""One server's parts of all tables, and the steps that change them."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.fleet.model import Model, owners
from oarlock.kernels import fused
from oarlock.train.sparse.table import Table

PIECE = 32 << 20  # bytes of weights that are read out at a time


class Piece(NamedTuple):
    """Some of a table, in a form that does not depend on the number of servers."""

    name: str
    steps: int
    seed: int
    at: Any  # a sparse table's ids, or where a dense one's elements start
    arrays: list[Any]  # the weights, then the optimizer's state
    start: list[Any] | None = None  # a sparse table's initializer, in one of its pieces


class Block:
    """A stretch of a dense parameter."""

    def __init__(self, span: slice, dtype: Any) -> None:
        self.span = span
        self.steps = 0
        self.arrays = [np.zeros(span.stop - span.start, dtype)]
        self._lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def lend(self) -> Any:
        """The weights as they are now, for as long as the caller holds them, without a copy."""
        view = self.arrays[0].view()
        self._lent[id(view)] = view
        return view

    def step(self, gradients: Any, optimizer: str, scalars: fused.Scalars) -> None:
        weights, *states = self._writable(1 + fused.STATES[optimizer])
        fused.step(optimizer, weights, gradients, states, scalars)

    def write(self, start: int, arrays: Sequence[Any]) -> None:
        """Takes whatever of these elements is its own."""
        low, high = max(start, self.span.start), min(start + len(arrays[0]), self.span.stop)
        for own, given in zip(self._writable(len(arrays)), arrays, strict=True):
            if low < high:
                own[low - self.span.start : high - self.span.start] = given[
                    low - start : high - start
                ]

    def _writable(self, count: int) -> list[Any]:
        if self._lent:  # a reply is still on its way
            self.arrays[0] = self.arrays[0].copy()
            self._lent.clear()
        while len(self.arrays) < count:
            self.arrays.append(np.zeros(self.arrays[0].shape, self.arrays[0].dtype))
        return self.arrays[:count]


class Shard:
    def __init__(self, model: Model, server: int, servers: int) -> None:
        self.model, self.server, self.servers = model, server, servers
        self.sparse = {name: Table(model[name].variable.table) for name in model.sparse()}
        self.dense = {
            name: Block(span, model[name].variable.dtype)
            for name, span in model.blocks(server, servers)
        }

    def step(self, name: str, rate: float, ids: Any, gradients: Any) -> None:
        optimizer = self.model[name].optimizer
        assert optimizer
        table = self.dense.get(name) or self.sparse[name]
        table.steps += 1
        optimizer.set_lr(rate)
        scalars = optimizer._scalars(table.steps, optimizer._decays(name))
        self._apply(name, ids, gradients, optimizer._kind, scalars)

    def add(self, name: str, share: float, ids: Any, changes: Any) -> None:
        self._apply(name, ids, changes, "sgd", fused.Scalars(rate=-share))

    def read(self) -> Iterator[Piece]:
        for name, block in self.dense.items():
            length = PIECE // block.arrays[0].itemsize
            for start in range(0, len(block.arrays[0]) or 1, length):
                arrays = [array[start : start + length] for array in block.arrays]
                yield Piece(name, block.steps, 0, block.span.start + start, arrays)
        for name, table in self.sparse.items():
            # Even an empty one has a seed.
            initializer = None if self.server else table.start
            yield Piece(name, table.steps, table.seed, np.empty(0, np.int64), [], initializer)
            at_once = max(1, PIECE // (table.kind.width * table.kind.dtype.itemsize))
            for ids, arrays in table.read(at_once):
                yield Piece(name, table.steps, table.seed, ids, arrays)

    def write(self, piece: Piece) -> None:
        """Takes whatever of it belongs on this server."""
        if block := self.dense.get(piece.name):
            block.steps = max(block.steps, piece.steps)
            block.write(piece.at, piece.arrays)
        elif (table := self.sparse.get(piece.name)) is not None:
            table.steps, table.seed = max(table.steps, piece.steps), piece.seed
            if piece.start:
                table.start = piece.start
            own = owners(piece.at, self.servers) == self.server
            table.write(piece.at[own], [array[own] for array in piece.arrays])

    def take_over(self, other: "Shard", names: Sequence[str]) -> None:
        self.dense |= {name: other.dense[name] for name in names if name in other.dense}
        self.sparse |= {name: other.sparse[name] for name in names if name in other.sparse}

    def _apply(self, name: str, ids: Any, values: Any, kind: str, scalars: fused.Scalars) -> None:
        if name in self.dense:
            self.dense[name].step(values, kind, scalars)
        else:
            self.sparse[name].step(ids, values, kind, scalars)
