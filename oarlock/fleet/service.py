"""What a server does with each request. There are no sockets here.

A trainer has one request open at a time. One that must wait for other trainers is parked.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.errors import Error
from oarlock.fleet import checkpoint
from oarlock.fleet.checkpoint import Loaded
from oarlock.fleet.strategy import GEO, SYNC
from oarlock.fleet.wire import TrainingConfig, array_from, check_count
from oarlock.rendezvous.protocol import OK, REFUSED
from oarlock.rendezvous.store.messages import Requester as Request
from oarlock.train.sparse.index import merged

Reply = Callable[[Request, str, Any, Sequence[Any]], None]


class Update(NamedTuple):
    """One trainer's, for one table."""

    rate: float
    ids: Any  # None for a dense one
    values: Any


class Push(NamedTuple):
    trainer: int
    request: Request
    samples: int
    updates: dict[str, Update]


class Service:
    def __init__(self, terms: TrainingConfig, loaded: Loaded, reply: Reply) -> None:
        self.trainers: dict[bytes, int] = {}  # by connection
        self.present = set(range(terms.seat.workers))  # also those that are yet to connect
        self._terms = terms
        self._shard = loaded.shard
        self._origin = loaded.origin
        self._reply = reply
        self._blank = terms.model.keys() - loaded.names  # they start with trainer 0's values
        self._fetching: dict[int, Request] = {}
        self._pushes: dict[int, Push] = {}
        self._at_barrier: dict[int, Request] = {}
        self._prepared: dict[int, Loaded] = {}
        self._stale: set[int] = set()  # they have values from before a load

    def handle(self, request: Request, operation: Any, arguments: Any, frames: list[Any]) -> None:
        try:
            method = getattr(self, f"_on_{operation}", None)
            if method is None:
                raise ValueError(f"there is no operation {operation!r:.50}")
            if operation != "hello" and request.client not in self.trainers:
                raise ValueError("this connection is no trainer's")
            method(request, frames, *arguments)
        except (ValueError, TypeError, OverflowError, OSError, Error) as error:
            self._reply(request, REFUSED, str(error), ())
        self._settle()

    def leave(self, trainer: int) -> None:
        """What it has pushed still counts."""
        self.present.discard(trainer)
        self.trainers = {key: n for key, n in self.trainers.items() if n != trainer}
        self._settle()

    def _on_hello(self, request: Request, _: Any, trainer: int, server: int, lines: Any) -> None:
        for ours, theirs in zip(self._terms.lines(), [*lines, "nothing"], strict=False):
            if ours != theirs:
                raise ValueError(
                    f"it has {ours}, where the trainer has {theirs:.300}; "
                    "every process must build the same model and call minimize"
                )
        if server != self._shard.server:
            raise ValueError("the trainer lists the servers in another order")
        taken = any(n == trainer and key != request.client for key, n in self.trainers.items())
        if taken or not isinstance(trainer, int) or trainer not in self.present:
            raise ValueError(f"trainer {trainer!r:.20} has connected before; give each its own id")
        self.trainers[request.client] = trainer
        self._reply(request, OK, [bool(self._blank), self._origin], ())

    def _on_start(self, request: Request, frames: list[Any], seeds: Any) -> None:
        shard, seeds = self._shard, [int(np.uint64(seed)) for seed in seeds]
        if (len(frames), len(seeds)) != (len(shard.dense), len(shard.sparse)):
            raise ValueError("the first values are not the model's")
        values = [self._dense(name, frame) for name, frame in zip(shard.dense, frames, strict=True)]
        for (name, block), array in zip(shard.dense.items(), values, strict=True):
            if name in self._blank:
                block.write(block.span.start, [array])
        for (name, table), seed in zip(shard.sparse.items(), seeds, strict=True):
            table.seed = seed if name in self._blank else table.seed
        self._blank = set()
        self._reply(request, OK, None, ())

    def _on_fetch(self, request: Request, _: Any) -> None:
        self._fetching[self.trainers[request.client]] = request

    def _on_pull(self, request: Request, frames: list[Any], name: str) -> None:
        if name not in self._shard.sparse or len(frames) != 1:
            raise ValueError(f"there is no sparse table {name!r:.300}, or no ids for it")
        self._reply(request, OK, None, [self._shard.sparse[name].pull(self._ids(name, frames[0]))])

    def _on_push(self, request: Request, frames: list[Any], samples: int, rates: Any) -> None:
        trainer = self.trainers[request.client]
        if self._blank or trainer in self._pushes:
            raise ValueError("an interrupted step is still open; call fleet.barrier_worker() first")
        if not isinstance(samples, int) or samples < 0:
            raise ValueError("a batch's size is a whole number")
        push = Push(trainer, request, samples, dict(self._updates(dict(rates), frames)))
        if self._terms.mode == SYNC:
            self._pushes[trainer] = push
        else:
            self._apply([push])

    def _on_barrier(self, request: Request, _: Any) -> None:
        self._at_barrier[self.trainers[request.client]] = request

    def _on_missing(self, request: Request, _: Any) -> None:
        """Which trainers the asker's open request waits for."""
        trainer, missing = self.trainers[request.client], set[int]()
        if trainer in self._fetching:
            missing = {0}
        elif trainer in self._pushes or trainer in self._at_barrier:
            missing = self.present - self._pushes.keys() - self._at_barrier.keys()
        self._reply(request, OK, sorted(missing), ())

    def _on_save(self, request: Request, _: Any, subfolder: str) -> None:
        self._reply(request, OK, checkpoint.write_shard(self._shard, _text(subfolder)), ())

    def _on_load(self, request: Request, _: Any, folder: str) -> None:
        loaded = checkpoint.load(_text(folder), self._shard, None, self._terms.mode != GEO)
        self._prepared[self.trainers[request.client]] = loaded
        self._reply(request, OK, None, ())

    def _on_settle_load(self, request: Request, _: Any, commit: bool) -> None:
        """Only if all servers could load, does any use it."""
        loaded = self._prepared.pop(self.trainers[request.client], None)
        if loaded and commit:
            self._shard.take_over(loaded.shard, loaded.names)
            self._stale = set(self.trainers.values())
        self._reply(request, OK, None, ())

    def _on_bye(self, request: Request, _: Any) -> None:
        self.leave(self.trainers[request.client])
        self._reply(request, OK, None, ())

    def _updates(self, rates: dict[str, Any], frames: list[Any]) -> Iterator[tuple[str, Update]]:
        """All are checked before any is applied."""
        shard = self._shard
        for name, rate in rates.items():
            if name not in {*shard.dense, *shard.sparse} or not shard.model[name].optimizer:
                raise ValueError(f"this server trains no {name!r:.300}")
            if not isinstance(rate, float) or not 0 <= rate < math.inf:
                raise ValueError("a learning rate is a number of at least 0")
        if len(frames) != sum(1 + (name in shard.sparse) for name in rates):
            raise ValueError("the frames are not those that the header names")
        rest = iter(frames)
        for name, rate in rates.items():
            if name in shard.dense:
                yield name, Update(rate, None, self._dense(name, next(rest)))
            else:
                ids, kind = self._ids(name, next(rest)), shard.sparse[name].kind
                values = array_from(next(rest), kind.dtype, len(ids), kind.width)
                yield name, Update(rate, ids, values)

    def _dense(self, name: str, frame: Any) -> Any:
        weights = self._shard.dense[name].arrays[0]
        return array_from(frame, weights.dtype, len(weights))

    def _ids(self, name: str, frame: Any) -> Any:
        kind = self._shard.sparse[name].kind
        check_count(name, len(frame) // 8, kind.width * kind.dtype.itemsize)
        ids = array_from(frame, np.int64, len(frame) // 8)
        if (ids[1:] <= ids[:-1]).any():
            raise ValueError("ids must be sorted and distinct")
        if kind.limit and len(ids) and not 0 <= ids[0] <= ids[-1] < kind.limit:
            raise ValueError(f"the ids of {name} are from 0 to {kind.limit - 1}")
        return ids

    def _settle(self) -> None:
        # One that waits at a barrier sits the step out, so trainers may have uneven data.
        if self._pushes and self.present <= self._pushes.keys() | self._at_barrier.keys():
            pushes, self._pushes = self._pushes, {}
            self._apply([pushes[trainer] for trainer in sorted(pushes)])
        if self._at_barrier and self.present <= self._at_barrier.keys():
            while self._at_barrier:
                self._answer(self._at_barrier.popitem()[1], list(self._shard.dense))
        while self._fetching and not (self._blank and 0 in self.present):
            request = self._fetching.popitem()[1]
            if self._blank:
                self._reply(request, REFUSED, "trainer 0 left before it gave the first values", ())
            else:
                self._answer(request, list(self._shard.dense))

    def _apply(self, pushes: list[Push]) -> None:
        fresh = [push for push in pushes if push.trainer not in self._stale]
        for name in dict.fromkeys(name for push in fresh for name in push.updates):
            update = _mean([(p.samples, p.updates[name]) for p in fresh if name in p.updates])
            if self._terms.mode == GEO:
                self._shard.add(name, 1 / self._terms.seat.workers, update.ids, update.values)
            else:
                self._shard.step(name, *update)
        for push in pushes:
            names = self._shard.dense if push.trainer in self._stale else push.updates
            self._answer(push.request, [name for name in names if name in self._shard.dense])

    def _answer(self, request: Request, names: list[str]) -> None:
        self._stale.discard(self.trainers.get(request.client, -1))
        self._reply(request, OK, names, [self._shard.dense[name].lend() for name in names])


def _mean(parts: list[tuple[int, Update]]) -> Update:
    """Weighted by the batches' sizes. An empty batch's gradient may be no number."""
    parts = [part for part in parts if part[0]] or parts[:1]
    first = parts[0][1]
    if len(parts) == 1:
        return first
    total = sum(samples for samples, _ in parts)
    scaled = [(update.ids, update.values * (samples / total)) for samples, update in parts]
    if first.ids is not None:
        return Update(first.rate, *merged(scaled))
    for _, values in scaled[1:]:
        np.add(scaled[0][1], values, out=scaled[0][1])
    return Update(first.rate, None, scaled[0][1])


def _text(path: Any) -> str:
    if not isinstance(path, str):
        raise TypeError("a path is text")
    return path
