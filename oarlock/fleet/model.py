"""The tables of a job, and which server has which part of each. Every process works it out."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock.graph.parts import span
from oarlock.graph.program import Program, Variable
from oarlock.train.optimizer import Optimizer
from oarlock.train.sparse.index import scramble

MAX_FRAME = 1 << 30  # bytes of one array, in one request or reply
_SMALLEST_BLOCK = 8192  # elements


class Entry(NamedTuple):
    """A parameter: a dense array, or a sparse table."""

    variable: Variable
    position: int
    optimizer: Optimizer | None  # None if it is frozen

    @property
    def size(self) -> int:
        return math.prod(self.variable.shape)

    def block(self, server: int, servers: int) -> slice | None:
        """A dense one's elements on a server. Small ones stay whole, and take turns."""
        blocks = max(1, min(servers, self.size // _SMALLEST_BLOCK))
        part = (server - self.position) % servers
        return span(self.size, part, blocks) if part < blocks else None

    def __str__(self) -> str:
        sparse = "sparse " if self.variable.table else ""
        rule = self.optimizer._rule() if self.optimizer else "frozen"
        return f"{self.variable.name}: {sparse}{self.variable.dtype}{self.variable.shape}, {rule}"


class Model(dict[str, Entry]):
    """By name."""

    def add(self, program: Program, optimizer: Optimizer | None, trained: set[str]) -> None:
        for each in program.all_parameters():
            entry = Entry(each, len(self), optimizer if each.name in trained else None)
            if known := self.get(each.name):
                entry = known._replace(optimizer=known.optimizer or entry.optimizer)
            self[each.name] = entry

    def sparse(self) -> list[str]:
        return [name for name, entry in self.items() if entry.variable.table]

    def blocks(self, server: int, servers: int) -> Iterator[tuple[str, slice]]:
        for name, entry in self.items():
            if not entry.variable.table and (block := entry.block(server, servers)):
                yield name, block

    def check_sizes(self, servers: int) -> None:
        for name, entry in self.items():
            size = entry.size * entry.variable.dtype.itemsize
            if not entry.variable.table and size > MAX_FRAME * servers:
                raise ValueError(
                    f"a server holds at most 1 GiB of a dense parameter, so {name} needs "
                    f"{-(-size // MAX_FRAME)} servers; add some, or make it a sparse table"
                )


def owners(ids: Any, servers: int) -> Any:
    """The server of each id. Its index uses the other bits of the same hash."""
    return (scramble(ids) >> np.uint64(32)).astype(np.uint32) % np.uint32(servers)
