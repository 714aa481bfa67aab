"""Geo mode: a trainer steps on its own copy, and now and then sends what has changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oarlock.fleet.client import Message
from oarlock.fleet.wire import TrainingConfig
from oarlock.fleet.worker import Remote, Worker
from oarlock.graph.devices import place_of, working_on
from oarlock.graph.scope import Scope
from oarlock.kernels.fused import Scalars
from oarlock.train.sparse.table import Table


class Cached(Remote):
    """A row is pulled at its first use after each exchange. Its optimizer state stays here."""

    def __init__(self, worker: Worker, name: str) -> None:
        super().__init__(worker, name)
        self.steps = 0
        self._own = Table(worker.model[name].variable.table)
        self._pulled = Table(self._own.kind)  # as they came

    def pull(self, ids: Any) -> Any:
        if len(new := ids[~self._pulled.has(ids)]):
            rows = super().pull(new)
            for table in self._pulled, self._own:
                table.write(new, [rows])
        return self._own.pull(ids)

    def step(self, ids: Any, gradients: Any, optimizer: str, scalars: Scalars) -> None:
        self._own.step(ids, gradients, optimizer, scalars)

    def changes(self) -> tuple[Any, Any]:
        ids = np.sort(self._pulled.ids())
        changes = self._own.pull(ids) - self._pulled.pull(ids)
        changed = changes.any(axis=1)
        return ids[changed], changes[changed]

    def expire(self) -> None:
        self._pulled = Table(self._own.kind)


class GeoWorker(Worker):
    def __init__(self, terms: TrainingConfig, scope: Scope, period: int) -> None:
        super().__init__(terms, scope)
        self._period = period
        self._unsent = 0  # steps
        self._before: dict[str, Any] = {}  # the dense values as they came

    def count_step(self) -> None:
        self._unsent += 1
        if self._unsent >= self._period:
            self.flush()

    def flush(self) -> None:
        if self._unsent:
            updates = {
                name: self._changes(name) for name, entry in self.model.items() if entry.optimizer
            }
            self._unsent = 0
            self.push(1, updates)

    def _changes(self, name: str) -> tuple[Any, Any]:
        value = self.scope[name]
        if self.model[name].variable.table:
            ids, rows = value.changes()
            return ids, rows
        with working_on(value):
            return None, value - place_of(value).hold(self._before[name])

    def _stand_in(self, name: str) -> Any:
        return Cached(self, name)

    def _take(self, replies: Mapping[int, Message]) -> None:
        super()._take(replies)
        for name, entry in self.model.items():
            if not entry.variable.table:
                with working_on(self.scope[name]):
                    self._before[name] = self.scope[name].copy()
            elif isinstance(self.scope[name], Cached):
                self.scope[name].expire()
