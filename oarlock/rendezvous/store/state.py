"""What the store remembers, and the requests that read and change it.

There are no sockets and no timers here. A request that must wait is kept until it can be answered,
or until its client, which keeps the deadline, cancels it.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from oarlock.env.rank_id import RankId
from oarlock.rendezvous.protocol import Refusal
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.exits import ExitLog
from oarlock.rendezvous.store.generation import Generation, first_lost
from oarlock.rendezvous.store.messages import Done, Operation, RankExit, Requester, Respond, Waiting
from oarlock.rendezvous.store.ranges import RankSet
from oarlock.rendezvous.store.tables import Tables

_ENTRY_COST = 100  # Each key counts for this much more, so that many small ones reach the limit.

# An observer is told of a rank's Waiting report, and returns the answer to it.
Observer = Callable[[int, Waiting], float]


class StoreState:
    """The store of one attempt of a job with `size` ranks."""

    def __init__(
        self, size: int, job_id: str, respond: Respond, observer: Observer | None = None
    ) -> None:
        self.ranks_by_pid: dict[int, int] = {}  # for the processes that have joined
        self.exits = ExitLog(respond)
        self._size = size
        self._job_id = job_id
        self._token = os.urandom(32)
        self._respond = respond
        self._observer = observer
        self._ranks_by_client: dict[bytes, int] = {}
        self._never_joined = self._all_ranks()
        self._gone: dict[int, RankExit] = {}
        self._trainers_gone = 0
        self._tables = Tables()
        self._values: dict[str, bytes] = {}
        self._stored_bytes = 0
        self._getters: dict[str, list[Requester]] = {}
        self._generation = self._new_generation(0)
        self._handlers: dict[type, Callable[[Requester, Any], None]] = {
            messages.Join: self._join,
            messages.Set: self._set,
            messages.Add: self._add,
            messages.Get: self._get,
            messages.Barrier: self._barrier,
            messages.LookUp: self._look_up,
            messages.Cancel: self._cancel,
            messages.FindMissing: self._find_missing,
            messages.Reached: self._reached,
            messages.FindBehind: self._find_behind,
            messages.WatchExits: self.exits.watch,
            messages.GiveUp: self._give_up,
            messages.EndGeneration: self._end_generation,
            messages.Ping: lambda requester, ping: self._done(requester),
            messages.Waiting: self._waiting,
        }

    def handle(self, requester: Requester, operation: Operation) -> None:
        has_joined = bool(requester.agent) or requester.client in self._ranks_by_client
        try:
            if not has_joined and not isinstance(operation, messages.Join):
                raise Refusal("join the job first")
            self._handlers[type(operation)](requester, operation)
        except Refusal as refusal:
            self._respond([requester], messages.Refused(str(refusal)))

    def add_exit(self, exit: RankExit) -> None:
        """Fail the waits that a rank, or one of its processes, can no longer satisfy."""
        if exit.rank in self._gone:
            return
        self._announce(exit)
        if exit.pid is None:
            self._gone[exit.rank] = exit
            if not RankId.from_number(exit.rank).is_server:
                self._trainers_gone += 1
            self._generation.fail_barriers(exit)
            if self._has_no_setter:
                for key in list(self._getters):
                    self._settle_getters(key)
        else:
            self._generation.note_ended_process(exit)

    @property
    def _has_no_setter(self) -> bool:
        """Nobody is left who could set a key for which a rank waits."""
        return self._trainers_gone >= max(1, self._size - 1)

    def _announce(self, exit: RankExit) -> None:
        table = None
        if exit.pid is not None:
            table = self._tables.of_process(exit.rank, exit.pid)
            if table is None:  # No rank has ever counted on this process.
                return
        self.exits.add([messages.Exits([exit.rank], table, exit.how, exit.scope, exit.failed)])

    def _new_generation(self, number: int) -> Generation:
        return Generation(number, self._respond, self._gone, self._keep_table)

    def _keep_table(self, entries: dict[int, messages.Entry], ended: list[RankExit]) -> int:
        table = self._tables.keep(self._generation.number, entries)
        for exit in ended:  # The ranks that use a table heed only the exits that name it.
            self._announce(exit)
        return table

    def _all_ranks(self) -> RankSet:
        return RankSet([(0, self._size, 1)] if self._size else [], self._size)

    def _done(self, requester: Requester, value: Any = None) -> None:
        self._respond([requester], Done(value))

    def _rank_of(self, requester: Requester) -> int:
        if requester.agent:
            return requester.rank
        return self._ranks_by_client[requester.client]

    def _is_current(self, requester: Requester, generation: int | None) -> bool:
        """Check a request's generation. If that has ended, the request is answered here."""
        if generation is None or generation == self._generation.number:
            return True
        if self.exits.outdated is None or generation > self._generation.number:
            raise Refusal(f"the job has no generation {generation}")
        self._respond([requester], self.exits.outdated)
        return False

    def _join(self, requester: Requester, join: messages.Join) -> None:
        if join.job_id != self._job_id:
            raise Refusal(f"this rendezvous belongs to another job than {join.job_id!r}")
        if not 0 <= join.rank < self._size and not RankId.from_number(join.rank).is_server:
            raise Refusal(f"there is no rank {join.rank!r} in a job of {self._size}")
        if not requester.agent:
            self._ranks_by_client[requester.client] = join.rank
        self.ranks_by_pid[join.pid] = join.rank
        self._never_joined.discard(join.rank)
        self._done(requester, messages.Joined(self._token, self._generation.number))

    def _set(self, requester: Requester, request: messages.Set) -> None:
        self._store(request.key, request.value)
        self._done(requester)

    def _add(self, requester: Requester, request: messages.Add) -> None:
        key = request.key
        try:
            total = int(self._values.get(key, b"0")) + request.amount
        except ValueError:
            raise Refusal(f"the key {key!r} holds data, not a counter") from None
        if not -(2**63) <= total < 2**63:
            raise Refusal(f"the counter {key!r} must stay a 64-bit integer")
        self._store(key, b"%d" % total)
        self._done(requester, total)

    def _get(self, requester: Requester, request: messages.Get) -> None:
        self._getters.setdefault(request.key, []).append(requester)
        self._settle_getters(request.key)

    def _barrier(self, requester: Requester, request: messages.Barrier) -> None:
        def list_members() -> RankSet:
            if request.members:
                return RankSet(request.members, self._size)
            return self._all_ranks()

        if self._is_current(requester, request.generation):
            self._generation.arrive(requester, self._rank_of(requester), request, list_members)

    def _look_up(self, requester: Requester, request: messages.LookUp) -> None:
        self._done(requester, self._tables.look_up(request.table, request.ranks))

    def _cancel(self, requester: Requester, request: messages.Cancel) -> None:
        cancelled = requester._replace(id=request.id)
        if cancelled in self._getters.get(request.name, ()):
            self._getters[request.name].remove(cancelled)
        self._generation.withdraw(cancelled, self._rank_of(requester), request.name)
        self._done(requester)

    def _find_missing(self, requester: Requester, request: messages.FindMissing) -> None:
        if request.barrier is None:
            self._done(requester, self._never_joined.first_runs())
        else:
            self._done(requester, self._generation.missing_at(request.barrier))

    def _reached(self, requester: Requester, request: messages.Reached) -> None:
        if self._is_current(requester, request.generation):
            progress = self._generation.progress_of(request.scope)
            progress.note(self._rank_of(requester), request.step)
            self._done(requester)

    def _find_behind(self, requester: Requester, request: messages.FindBehind) -> None:
        if self._is_current(requester, request.generation):
            progress = self._generation.progress_of(request.scope)
            behind = progress.behind(request.step, partial(RankSet, request.members, self._size))
            self._done(requester, behind.first_runs())

    def _give_up(self, requester: Requester, request: messages.GiveUp) -> None:
        if self._is_current(requester, request.generation):
            rank = self._rank_of(requester)
            self._announce(RankExit(rank, request.pid, request.how, request.scope))
            self._done(requester)

    def _end_generation(self, requester: Requester, request: messages.EndGeneration) -> None:
        # All ranks ask to end the same generation. Only the first request has any effect.
        ending = self._generation
        if request.generation == ending.number:
            self._generation = self._new_generation(ending.number + 1)
            ended_by = RankExit(self._rank_of(requester), None, request.how)
            outdated = messages.Outdated(self._generation.number, ended_by)
            self.exits.begin_generation(outdated)
            ending.end(outdated)
        self._done(requester, self._generation.number)

    def _waiting(self, requester: Requester, report: Waiting) -> None:
        if self._observer is None:
            raise Refusal("this rendezvous has no agent to report to")
        self._done(requester, self._observer(self._rank_of(requester), report))

    def _store(self, key: str, value: bytes) -> None:
        if key in self._values:
            growth = len(value) - len(self._values[key])
        else:
            growth = len(value) + len(key) + _ENTRY_COST
        if self._stored_bytes + growth > messages.MAX_STORED:
            raise Refusal(
                f"the store is full at {messages.MAX_STORED >> 20} MiB; "
                "reuse keys, and send bulk data with broadcast"
            )
        self._stored_bytes += growth
        self._values[key] = value
        self._settle_getters(key)

    def _settle_getters(self, key: str) -> None:
        if key in self._values:
            self._respond(self._getters.pop(key, []), Done(self._values[key]))
        elif self._has_no_setter:
            self._respond(self._getters.pop(key, []), first_lost(self._gone.values()))
