"""What a parameter server does with each request. There are no sockets here.

A trainer has one request open at a time. A request that must wait for other trainers is kept until
it can be answered. Bad input is refused. Any other exception is a fault of the server's own, and
ends it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from oarlock.errors import Error
from oarlock.fleet import checkpoint, messages
from oarlock.fleet.checkpoint import Loaded
from oarlock.fleet.config import TrainingConfig
from oarlock.fleet.strategy import GEO, SYNC
from oarlock.fleet.updates import Update, read_block, read_ids, read_updates, weighted_mean
from oarlock.rendezvous.protocol import Refusal
from oarlock.rendezvous.store.messages import Requester

Frames = Sequence[Any]

# This sends an answer, with the arrays that follow it.
Respond = Callable[[Requester, messages.Answer, Frames], None]


class _OpenPush(NamedTuple):
    """A push that has been checked, but not yet applied or answered."""

    trainer: int
    requester: Requester
    updates: dict[str, Update]


class Service:
    """One server's shard of the tables, and the requests that wait at it."""

    def __init__(self, config: TrainingConfig, loaded: Loaded, respond: Respond) -> None:
        self.trainers_by_client: dict[bytes, int] = {}
        # These trainers have not left. Some of them may be yet to connect.
        self.present = set(range(config.role_info.workers))
        self._config = config
        self._shard = loaded.shard
        self._save_id = loaded.save_id
        self._respond = respond
        # No checkpoint has filled these tables, so they wait for trainer 0's values.
        self._uninitialized = config.model.keys() - loaded.names
        # These trainers still have values from before a load, so their next push is dropped.
        self._stale: set[int] = set()
        # Each of the following holds at most one entry for each trainer.
        self._fetching: dict[int, Requester] = {}
        self._pushes: dict[int, _OpenPush] = {}
        self._at_barrier: dict[int, Requester] = {}
        self._prepared_loads: dict[int, Loaded] = {}
        self._handlers: dict[type, Callable[[Requester, Any, Frames], None]] = {
            messages.Hello: self._hello,
            messages.SetFirstValues: self._set_first_values,
            messages.Fetch: self._fetch,
            messages.Pull: self._pull,
            messages.Push: self._push,
            messages.Barrier: self._barrier,
            messages.FindMissing: self._find_missing,
            messages.Save: self._save,
            messages.PrepareLoad: self._prepare_load,
            messages.FinishLoad: self._finish_load,
            messages.Leave: self._leave,
        }

    def handle(self, requester: Requester, operation: messages.Operation, frames: Frames) -> None:
        is_trainer = requester.client in self.trainers_by_client
        try:
            if not is_trainer and not isinstance(operation, messages.Hello):
                raise Refusal("this connection is no trainer's")
            self._handlers[type(operation)](requester, operation, frames)
        except Refusal as refusal:
            self._respond(requester, messages.Refused(str(refusal)), ())
        self._answer_waiting()

    def leave(self, trainer: int) -> None:
        """Stop waiting for a trainer. What it has pushed already still counts."""
        self.present.discard(trainer)
        self.trainers_by_client = {
            client: each for client, each in self.trainers_by_client.items() if each != trainer
        }
        self._answer_waiting()

    def _trainer_of(self, requester: Requester) -> int:
        return self.trainers_by_client[requester.client]

    def _done(self, requester: Requester) -> None:
        self._respond(requester, messages.Done(), ())

    def _hello(self, requester: Requester, hello: messages.Hello, frames: Frames) -> None:
        for ours, theirs in zip(self._config.lines(), [*hello.config, "nothing"], strict=False):
            if ours != theirs:
                raise Refusal(
                    f"it has {ours}, where the trainer has {theirs:.300}; "
                    "every process must build the same model and call minimize"
                )
        if hello.server != self._shard.server:
            raise Refusal("the trainer lists the servers in another order")
        is_taken = any(
            trainer == hello.trainer and client != requester.client
            for client, trainer in self.trainers_by_client.items()
        )
        if is_taken or hello.trainer not in self.present:
            raise Refusal(f"trainer {hello.trainer} has connected before; give each its own id")
        self.trainers_by_client[requester.client] = hello.trainer
        self._respond(requester, messages.Welcome(bool(self._uninitialized), self._save_id), ())

    def _set_first_values(
        self, requester: Requester, request: messages.SetFirstValues, frames: Frames
    ) -> None:
        shard = self._shard
        if len(frames) != len(shard.dense) or len(request.seeds) != len(shard.sparse):
            raise Refusal("the first values are not the model's")
        if any(seed < 0 for seed in request.seeds):
            raise Refusal("a seed is a whole number of at least 0")
        # All frames are read first, so that a refusal changes nothing.
        values = {
            name: read_block(shard, name, frame)
            for name, frame in zip(shard.dense, frames, strict=True)
        }
        for name, block in shard.dense.items():
            if name in self._uninitialized:
                block.write(block.span.start, [values[name]])
        for name, seed in zip(shard.sparse, request.seeds, strict=True):
            if name in self._uninitialized:
                shard.sparse[name].seed = seed
        self._uninitialized = set()
        self._done(requester)

    def _fetch(self, requester: Requester, request: messages.Fetch, frames: Frames) -> None:
        self._fetching[self._trainer_of(requester)] = requester

    def _pull(self, requester: Requester, request: messages.Pull, frames: Frames) -> None:
        name = request.table
        if name not in self._shard.sparse or len(frames) != 1:
            raise Refusal(f"there is no sparse table {name!r:.300}, or no ids for it")
        rows = self._shard.sparse[name].pull(read_ids(self._shard, name, frames[0]))
        self._respond(requester, messages.Rows(), [rows])

    def _push(self, requester: Requester, request: messages.Push, frames: Frames) -> None:
        trainer = self._trainer_of(requester)
        if self._uninitialized or trainer in self._pushes:
            raise Refusal("an interrupted step is still open; call fleet.barrier_worker() first")
        updates = read_updates(self._shard, request.samples, request.rates, frames)
        push = _OpenPush(trainer, requester, updates)
        if self._config.mode == SYNC:
            self._pushes[trainer] = push
        else:
            self._apply([push])

    def _barrier(self, requester: Requester, request: messages.Barrier, frames: Frames) -> None:
        self._at_barrier[self._trainer_of(requester)] = requester

    def _find_missing(
        self, requester: Requester, request: messages.FindMissing, frames: Frames
    ) -> None:
        trainer = self._trainer_of(requester)
        missing: set[int] = set()
        if trainer in self._fetching:
            missing = {0}
        elif trainer in self._pushes or trainer in self._at_barrier:
            missing = self._still_computing()
        self._respond(requester, messages.Missing(sorted(missing)), ())

    def _save(self, requester: Requester, request: messages.Save, frames: Frames) -> None:
        with _refusing_bad_files():
            files = checkpoint.write_shard(self._shard, request.subfolder)
        self._respond(requester, messages.Saved(files), ())

    def _prepare_load(
        self, requester: Requester, request: messages.PrepareLoad, frames: Frames
    ) -> None:
        has_state = self._config.mode != GEO
        with _refusing_bad_files():
            loaded = checkpoint.load(request.folder, self._shard, None, has_state)
        self._prepared_loads[self._trainer_of(requester)] = loaded
        self._done(requester)

    def _finish_load(
        self, requester: Requester, request: messages.FinishLoad, frames: Frames
    ) -> None:
        loaded = self._prepared_loads.pop(self._trainer_of(requester), None)
        if loaded is not None and request.commit:
            self._shard.replace_tables(loaded.shard, loaded.names)
            self._stale = set(self.trainers_by_client.values())
        self._done(requester)

    def _leave(self, requester: Requester, request: messages.Leave, frames: Frames) -> None:
        self.leave(self._trainer_of(requester))
        self._done(requester)

    def _still_computing(self) -> set[int]:
        """Return the trainers that a step in sync mode is waiting for.

        A trainer that waits at a barrier sits the step out, so trainers may have uneven data.
        """
        return self.present - self._pushes.keys() - self._at_barrier.keys()

    def _answer_waiting(self) -> None:
        """Answer each waiting push, barrier and fetch that need not wait any longer."""
        if self._pushes and not self._still_computing():
            pushes = [self._pushes[trainer] for trainer in sorted(self._pushes)]
            self._pushes = {}
            self._apply(pushes)

        if self._at_barrier and self.present <= self._at_barrier.keys():
            for requester in self._at_barrier.values():
                self._send_dense(requester, list(self._shard.dense))
            self._at_barrier = {}

        first_values_may_come = self._uninitialized and 0 in self.present
        if self._fetching and not first_values_may_come:
            for requester in self._fetching.values():
                if self._uninitialized:
                    reason = "trainer 0 left before it gave the first values"
                    self._respond(requester, messages.Refused(reason), ())
                else:
                    self._send_dense(requester, list(self._shard.dense))
            self._fetching = {}

    def _apply(self, pushes: list[_OpenPush]) -> None:
        """Take one step with the mean of some pushes, and answer them with the new values."""
        updates_by_table: dict[str, list[Update]] = {}
        for push in pushes:
            if push.trainer not in self._stale:
                for name, update in push.updates.items():
                    updates_by_table.setdefault(name, []).append(update)

        for name, updates in updates_by_table.items():
            mean = weighted_mean(updates)
            if self._config.mode == GEO:
                self._shard.add(name, 1 / self._config.role_info.workers, mean.ids, mean.values)
            elif self._shard.model[name].is_statistic:
                block = self._shard.dense[name]
                block.write(block.span.start, [mean.values])
            else:
                self._shard.step(name, mean.rate, mean.ids, mean.values)

        for push in pushes:
            if push.trainer in self._stale:
                names = list(self._shard.dense)
            else:
                names = [name for name in push.updates if name in self._shard.dense]
            self._send_dense(push.requester, names)

    def _send_dense(self, requester: Requester, names: list[str]) -> None:
        """Answer with the current values of some dense blocks, which ends a trainer's staleness."""
        if requester.client in self.trainers_by_client:  # The trainer may have left meanwhile.
            self._stale.discard(self._trainer_of(requester))
        arrays = [self._shard.dense[name].lend() for name in names]
        self._respond(requester, messages.DenseValues(names), arrays)


@contextlib.contextmanager
def _refusing_bad_files() -> Iterator[None]:
    """Refuse a request whose path cannot be used, or whose checkpoint does not fit the model."""
    try:
        yield
    except (OSError, MemoryError, ValueError, Error) as error:
        raise Refusal(str(error)) from None
