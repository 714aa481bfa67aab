"""Averages one model's gradients over the ranks, bucket by bucket, while backward still runs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.errors import Error
from oarlock.graph.devices import CPU, working_on
from oarlock.kernels.group import Group
from oarlock.train.parameter import NONE, SET, Flat, Parameter, by_kind

_orders = itertools.count()


class _Store:
    """Parameters of one kind, with a flag for each that says whether it has a gradient.

    On CPU the flags lie before the gradients, and travel in their first bucket. Reading them from
    a GPU would make the host wait, so there they stay on the host and travel by themselves.
    """

    def __init__(self, parameters: Sequence[Parameter], group: Group) -> None:
        first, count = parameters[0], len(parameters)
        length = sum(each.size for each in parameters)
        self.parameters = parameters
        self.on_gpu = first.place != CPU
        if self.on_gpu:
            self.head = 0
            with first.place.entered():
                self.array = first.place.library.empty(length, first.dtype)
            self.flags = np.empty(count, bool)
        else:
            self.head = -(-count // 16) * 16
            self.array = group.empty(self.head + length, first.dtype)
            self.array[: self.head] = 0
            self.flags = self.array[:count]
        self.flat = Flat(parameters, self.array[self.head :])


class _Bucket:
    def __init__(self, store: _Store, parameters: Sequence[Parameter]) -> None:
        self.store = store
        self.parameters = parameters
        self.has_flags = parameters[0] is store.parameters[0]
        start = 0 if self.has_flags else store.head + parameters[0]._span[0]
        self.array = store.array[start : store.head + parameters[-1]._span[1]]


def _cut(store: _Store, first_limit: float, limit: float) -> list[_Bucket]:
    """The first layers' gradients come last, when there is no work left to hide their bucket."""
    buckets: list[list[Parameter]] = [[]]
    size = 0
    for each in store.parameters:
        size += each.array.nbytes
        buckets[-1].append(each)
        if size >= (limit if len(buckets) > 1 else first_limit):
            buckets.append([])
            size = 0
    return [_Bucket(store, parameters) for parameters in reversed(buckets) if parameters]


class Reducer:
    """All ranks send the buckets in one order, whichever parameters they have used."""

    def __init__(
        self, named: dict[str, Parameter], group: Group, limits: tuple[float, float], strict: bool
    ) -> None:
        self.order = next(_orders)
        self.syncing = True
        self.joining = False
        self._named = named
        self._group = group
        self._strict = strict
        self.stores = [_Store(kind, group) for kind in by_kind(named.values())]
        self._buckets = [bucket for store in self.stores for bucket in _cut(store, *limits)]
        self._reset()
        for each in named.values():
            each._listener = self

    def on_gradient(self, leaf: Parameter) -> None:
        if not self.syncing:
            return
        if not self._arrived and self.joining:
            self._active = self._count_active(1)
        self._arrived.add(id(leaf))
        # The last is left for the end, as a blocking call is quicker.
        while self._sent < len(self._buckets) - 1 and all(
            id(each) in self._arrived or each.stop_gradient
            for each in self._buckets[self._sent].parameters
        ):
            self._send(wait=False)

    def on_end(self) -> None:
        if not self.syncing:
            return
        arrived = self._arrived
        self._finish()
        if self._strict and (
            unused := [n for n, p in self._named.items() if id(p) not in arrived and p.trainable]
        ):
            raise Error(f"with strict=True, every parameter needs a gradient: {', '.join(unused)}")

    def on_failure(self) -> None:
        self._reset()

    def shadow(self) -> bool:
        """For a rank with no input left: its part in the others' next step, if they take one."""
        self._active = self._count_active(0)
        if active := self._active:
            for each in self._named.values():
                each.clear_grad(set_to_zero=False)
            self._finish()
        return bool(active)

    def _count_active(self, mine: int) -> int:
        return int(self._group.all_reduce(np.array(mine)))

    def _send(self, wait: bool) -> None:
        bucket = self._buckets[self._sent]
        self._sent += 1
        self._fill_gaps(bucket)
        store = bucket.store
        if bucket.has_flags:
            self._write_flags(store)
        task = self._group.all_reduce(bucket.array, "avg", wait=wait)
        if not wait:
            self._tasks.append(task)
        if bucket.has_flags and store.on_gpu:
            task = self._group.all_reduce(store.flags, "max", wait=False)
            task._needs_no_warning = True  # Whatever fails it also fails the gradients' call.
            self._flag_tasks.append(task)

    def _fill_gaps(self, bucket: _Bucket) -> None:
        """Write zeros for the missing gradients, with one pass for each run of neighbours."""
        gradients = bucket.store.flat.gradients
        for is_set, run in itertools.groupby(bucket.parameters, lambda each: each._has == SET):
            if is_set:
                continue
            missing = list(run)
            with working_on(gradients):
                gradients[missing[0]._span[0] : missing[-1]._span[1]] = 0
            for each in missing:
                if each._has == NONE:
                    self._lacking.add(id(each))
                each._has = SET

    def _write_flags(self, store: _Store) -> None:
        if store.on_gpu:  # The last step's call may still be writing its own.
            store.flags = np.empty_like(store.flags)
        store.flags[...] = 1
        for index, each in enumerate(store.parameters if self._lacking else ()):
            if id(each) in self._lacking:
                store.flags[index] = 0

    def _finish(self) -> None:
        try:
            while self._sent < len(self._buckets):
                self._send(wait=True)
            for task in self._tasks:
                task.wait()
            if self._active != self._group.size:
                for store in self.stores:
                    with working_on(store.array):
                        store.flat.gradients *= self._group.size / self._active
            if self._lacking:  # Otherwise every flag is set, whatever the other ranks have.
                self._read_flags()
        finally:
            self._reset()

    def _read_flags(self) -> None:
        for task in self._flag_tasks:
            task.wait()
        for store in self.stores:
            for each, flag in zip(store.parameters, store.flags, strict=True):
                each._has = SET if flag else NONE

    def _reset(self) -> None:
        self._arrived: set[int] = set()
        self._lacking: set[int] = set()  # those that had no gradient on this rank
        self._tasks: list[Any] = []
        self._flag_tasks: list[Any] = []
        self._sent = 0
        self._active = self._group.size
