"""The tables of a job, and which server has which part of each.

Every process builds the same Model and works this out for itself, so no layout is ever sent.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from oarlock.fleet.messages import MAX_ARRAY
from oarlock.graph.ops.batch_norm import running_statistics
from oarlock.graph.parts import span
from oarlock.graph.program import Program, Variable
from oarlock.train.optimizer import Optimizer
from oarlock.train.sparse.index import scramble

_SMALLEST_BLOCK = 8192  # A dense parameter is not split into blocks of fewer elements.


class Entry(NamedTuple):
    """One parameter of a model, which is a dense array or a sparse table."""

    variable: Variable
    position: int  # among the model's parameters
    optimizer: Optimizer | None  # None if the parameter is frozen, or is a statistic
    # A running statistic, as of a batch norm, has no gradient. Trainers push its new values.
    is_statistic: bool = False

    @property
    def is_pushed(self) -> bool:
        return self.optimizer is not None or self.is_statistic

    @property
    def is_sparse(self) -> bool:
        return self.variable.table is not None

    @property
    def size(self) -> int:
        return math.prod(self.variable.shape)

    def block(self, server: int, servers: int) -> slice | None:
        """Return which elements of a dense parameter a server holds, or None if it holds none.

        A small parameter stays whole. Each parameter's first block goes to the next server in
        turn, which spreads the small ones evenly.
        """
        blocks = max(1, min(servers, self.size // _SMALLEST_BLOCK))
        index = (server - self.position) % servers
        if index >= blocks:
            return None
        return span(self.size, index, blocks)

    def __str__(self) -> str:
        layout = f"{self.variable.dtype}{self.variable.shape}"
        if self.is_sparse:
            layout = f"sparse {layout}"
        rule = "frozen"
        if self.is_statistic:
            rule = "a running statistic"
        elif self.optimizer is not None:
            rule = self.optimizer._rule(self.variable)
        return f"{self.variable.name}: {layout}, {rule}"


class Model(dict[str, Entry]):
    """The parameters of all programs that have been minimized, by name."""

    def add(self, program: Program, optimizer: Optimizer | None, trained: set[str]) -> None:
        """Add a program's parameters. The optimizer goes to those in `trained` that have none."""
        statistics = running_statistics(program)
        for variable in program.all_parameters():
            name = variable.name
            if name not in self:
                self[name] = Entry(variable, len(self), None)
            if name in statistics:
                self[name] = self[name]._replace(is_statistic=True)
            if name in trained and self[name].optimizer is None:
                self[name] = self[name]._replace(optimizer=optimizer)

    def sparse_names(self) -> list[str]:
        return [name for name, entry in self.items() if entry.is_sparse]

    def blocks(self, server: int, servers: int) -> Iterator[tuple[str, slice]]:
        """Yield the name and the elements of each dense block that a server holds."""
        for name, entry in self.items():
            if entry.is_sparse:
                continue
            block = entry.block(server, servers)
            if block is not None:
                yield name, block

    def check_sizes(self, servers: int) -> None:
        """Raise ValueError if some server's block would not fit into one message."""
        for name, entry in self.items():
            size = entry.size * entry.variable.dtype.itemsize
            if not entry.is_sparse and size > MAX_ARRAY * servers:
                raise ValueError(
                    f"a server holds at most 1 GiB of a dense parameter, so {name} needs "
                    f"{math.ceil(size / MAX_ARRAY)} servers; add some, or make it a sparse table"
                )


def owners(ids: Any, servers: int) -> Any:
    """Return which server holds each id of a sparse table."""
    # This takes the hash's high bits, because a table's own index uses the others.
    high_bits = (scramble(ids) >> np.uint64(32)).astype(np.uint32)
    return high_bits % np.uint32(servers)
