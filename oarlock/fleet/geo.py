"""Geo mode, in which a trainer steps on its own copy, and now and then sends what has changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock import interrupts
from oarlock.fleet.client import Message
from oarlock.fleet.config import TrainingConfig
from oarlock.fleet.worker import RemoteTable, TableUpdate, Worker
from oarlock.graph.devices import place_of, working_on
from oarlock.graph.scope import Scope
from oarlock.kernels.fused import Scalars
from oarlock.train.sparse.table import Table


class CachedTable(RemoteTable):
    """A trainer's own copy of the rows that it uses.

    A row is pulled at its first use after each exchange with the servers. The row's optimizer
    state stays with the trainer, and lasts across exchanges.
    """

    def __init__(self, worker: Worker, name: str) -> None:
        super().__init__(worker, name)
        self.steps = 0
        self._trained = Table(worker.model[name].variable.table)
        self._as_pulled = Table(self._trained.kind)

    @interrupts.defer
    def pull(self, ids: Any) -> Any:
        new_ids = ids[~self._as_pulled.has(ids)]
        if len(new_ids):
            rows = super().pull(new_ids)
            self._as_pulled.write(new_ids, [rows])
            self._trained.write(new_ids, [rows])
        return self._trained.pull(ids)

    @interrupts.defer
    def step(self, ids: Any, gradients: Any, optimizer: str, scalars: Scalars) -> None:
        self._trained.step(ids, gradients, optimizer, scalars)

    def changes(self) -> TableUpdate:
        """Return the rows that have changed since they were pulled, and by how much."""
        ids = np.sort(self._as_pulled.ids())
        differences = self._trained.pull(ids) - self._as_pulled.pull(ids)
        has_changed = differences.any(axis=1)
        return TableUpdate(ids[has_changed], differences[has_changed])

    def expire(self) -> None:
        """Make every row be pulled again at its next use."""
        self._as_pulled = Table(self._trained.kind)


class GeoWorker(Worker):
    """A trainer that runs the optimizer itself, and pushes its changes every `period` steps."""

    def __init__(self, config: TrainingConfig, scope: Scope, period: int) -> None:
        super().__init__(config, scope)
        self._period = period
        self._unsent_steps = 0
        self._as_received: dict[str, Any] = {}  # the dense values of the last exchange

    def count_step(self) -> None:
        self._unsent_steps += 1
        if self._unsent_steps >= self._period:
            self.flush()

    @interrupts.defer
    def flush(self) -> None:
        if not self._unsent_steps:
            return
        pushed = [name for name, entry in self.model.items() if entry.is_pushed]
        updates = {name: self._changes(name) for name in pushed}
        self._unsent_steps = 0
        interrupts.postpone()  # Changes whose answer was missed would be sent again.
        self.push(1, updates)

    def _changes(self, name: str) -> TableUpdate:
        if self.model[name].is_sparse:
            table: CachedTable = self.scope[name]
            return table.changes()
        current = self.scope[name]
        with working_on(current):
            return TableUpdate(None, current - place_of(current).hold(self._as_received[name]))

    def _make_table(self, name: str) -> Any:
        return CachedTable(self, name)

    def _store_dense(self, answers: Mapping[int, Message]) -> None:
        """Also make the servers' present values the start from which changes are measured."""
        super()._store_dense(answers)
        for name, entry in self.model.items():
            value = self.scope[name]
            if not entry.is_sparse:
                with working_on(value):
                    self._as_received[name] = value.copy()
            elif isinstance(value, CachedTable):
                value.expire()
