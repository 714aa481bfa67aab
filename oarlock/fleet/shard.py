"""One server's part of every table, and the steps that change it."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.fleet.model import Model, owners
from oarlock.kernels import fused
from oarlock.train.sparse.table import Table

PIECE_BYTES = 32 << 20  # A table is read out in pieces of at most this many bytes of weights.


class Piece(NamedTuple):
    """Part of a table, in a form that does not depend on the number of servers.

    Checkpoints store pieces under these field names, so the names can never change.
    """

    name: str
    steps: int
    seed: int
    at: Any  # a sparse table's ids, or the index of a dense piece's first element
    arrays: list[Any]  # the weights, and then the optimizer's state
    start: list[Any] | None = None  # a sparse table's initializer, in only one of its pieces


class Block:
    """A range of a dense parameter's elements, with their optimizer state."""

    def __init__(self, span: slice, dtype: Any) -> None:
        self.span = span
        self.steps = 0
        self.arrays = [np.zeros(span.stop - span.start, dtype)]  # the weights, and then the state
        self._lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    def weights(self) -> Any:
        return self.arrays[0]

    def lend(self) -> Any:
        """Return the weights without a copy. They stay unchanged while the caller holds them."""
        view = self.weights.view()
        self._lent[id(view)] = view
        return view

    def step(self, gradients: Any, optimizer: str, scalars: fused.Scalars) -> None:
        weights, *states = self._writable(1 + fused.STATES[optimizer])
        fused.step(optimizer, weights, gradients, states, scalars)

    def write(self, start: int, arrays: Sequence[Any]) -> None:
        """Copy in whatever belongs to this block, from arrays that begin at element `start`."""
        own_arrays = self._writable(len(arrays))
        low = max(start, self.span.start)
        high = min(start + len(arrays[0]), self.span.stop)
        if low >= high:
            return
        target = slice(low - self.span.start, high - self.span.start)
        source = slice(low - start, high - start)
        for own, given in zip(own_arrays, arrays, strict=True):
            own[target] = given[source]

    def _writable(self, count: int) -> list[Any]:
        """Return the first `count` arrays, ready to be changed. Missing ones start as zeros."""
        if self._lent:  # ZeroMQ is still sending the weights, so it keeps the old array.
            self.arrays[0] = self.weights.copy()
            self._lent.clear()
        while len(self.arrays) < count:
            self.arrays.append(np.zeros(self.weights.shape, self.weights.dtype))
        return self.arrays[:count]


class Shard:
    """All that one of several servers holds: its dense blocks, and its rows of sparse tables."""

    def __init__(self, model: Model, server: int, servers: int) -> None:
        self.model = model
        self.server = server
        self.servers = servers
        self.sparse = {name: Table(model[name].variable.table) for name in model.sparse_names()}
        self.dense = {
            name: Block(span, model[name].variable.dtype)
            for name, span in model.blocks(server, servers)
        }

    def step(self, name: str, rate: float, ids: Any, gradients: Any) -> None:
        """Take one step of a table's optimizer. `ids` is None for a dense block."""
        optimizer = self.model[name].optimizer
        assert optimizer is not None
        table: Block | Table
        if name in self.dense:
            table = self.dense[name]
        else:
            table = self.sparse[name]
        table.steps += 1
        scalars = optimizer._scalars_of(self.model[name].variable, rate, table.steps)
        self._apply(name, ids, gradients, optimizer._kind, scalars)

    def add(self, name: str, share: float, ids: Any, changes: Any) -> None:
        """Add `share` times the changes to a table, which is a step of SGD at a negative rate."""
        self._apply(name, ids, changes, "sgd", fused.Scalars(rate=-share))

    def read(self) -> Iterator[Piece]:
        """Yield all that the shard holds, in pieces that `write` takes."""
        for name, block in self.dense.items():
            length = PIECE_BYTES // block.weights.itemsize
            # Even a parameter with no elements gets one piece.
            for start in range(0, max(1, len(block.weights)), length):
                arrays = [array[start : start + length] for array in block.arrays]
                yield Piece(name, block.steps, 0, block.span.start + start, arrays)
        for name, table in self.sparse.items():
            initializer = None
            if self.server == 0:
                initializer = table.start
            # The first piece has no rows, because even an empty table must keep its seed.
            yield Piece(name, table.steps, table.seed, np.empty(0, np.int64), [], initializer)
            row_bytes = table.kind.width * table.kind.dtype.itemsize
            for ids, arrays in table.read(max(1, PIECE_BYTES // row_bytes)):
                yield Piece(name, table.steps, table.seed, ids, arrays)

    def write(self, piece: Piece) -> None:
        """Copy in whatever part of a piece belongs on this server."""
        if piece.name in self.dense:
            block = self.dense[piece.name]
            block.steps = max(block.steps, piece.steps)
            block.write(piece.at, piece.arrays)
        elif piece.name in self.sparse:
            table = self.sparse[piece.name]
            table.steps = max(table.steps, piece.steps)
            table.seed = piece.seed
            if piece.start:
                table.start = piece.start
            is_own = owners(piece.at, self.servers) == self.server
            table.write(piece.at[is_own], [array[is_own] for array in piece.arrays])

    def replace_tables(self, other: "Shard", names: Sequence[str]) -> None:
        """Use another shard's tables of these names in place of this shard's own."""
        self.dense |= {name: other.dense[name] for name in names if name in other.dense}
        self.sparse |= {name: other.sparse[name] for name in names if name in other.sparse}

    def _apply(self, name: str, ids: Any, values: Any, kind: str, scalars: fused.Scalars) -> None:
        if name in self.dense:
            self.dense[name].step(values, kind, scalars)
        else:
            self.sparse[name].step(ids, values, kind, scalars)
