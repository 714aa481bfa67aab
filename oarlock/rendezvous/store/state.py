"""What the rendezvous remembers, and the requests that read and change it.

There are no sockets and no timers here. A request that must wait is parked until it can be
answered, or until its client, which keeps the deadline, cancels it.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock.env.rank_id import RankId
from oarlock.rendezvous import protocol
from oarlock.rendezvous.protocol import LOST, OK, REFUSED, RankExit, Waiting

_ENTRY_COST = 100  # counted for each key, so that many small ones reach the limit too


class Request(NamedTuple):
    client: bytes
    id: int


Reply = Callable[[Request, str, Any], None]
# Told a rank and its report; answers for how many seconds the job has run since the wait began.
Observer = Callable[[int, Waiting], float]


class State:
    def __init__(
        self, size: int, job_id: str, reply: Reply, observer: Observer | None = None
    ) -> None:
        self._size = size
        self._job_id = job_id
        self._token = os.urandom(32)  # with which ranks prove to each other that they have joined
        self._reply = reply
        self._observer = observer
        self._clients: dict[bytes, int] = {}
        self.members: dict[int, int] = {}  # the rank of each process that has joined, by pid
        self._values: dict[str, bytes] = {}
        self._stored = 0
        self._getters: dict[str, list[Request]] = {}
        self._barriers: dict[str, dict[int, tuple[Request, Any]]] = {}
        self._parties: dict[str, Sequence[int]] = {}  # who is due at each barrier
        self._steps: dict[tuple[str, int], int] = {}
        self._departures: list[RankExit] = []
        self._gone: dict[int, RankExit] = {}
        self._watchers: list[tuple[Request, int]] = []

    def handle(self, request: Request, operation: str, arguments: list[Any]) -> None:
        try:
            if operation != "join" and request.client not in self._clients:
                raise ValueError("join the job first")
            method = getattr(self, f"_on_{operation}", None)
            if method is None:
                raise ValueError(f"there is no operation {operation!r}")
            method(request, *arguments)
        except (ValueError, TypeError) as error:
            self._reply(request, REFUSED, str(error))

    def depart(self, departure: RankExit) -> None:
        """Fail the waits that a rank, or one of its processes, can no longer satisfy."""
        if departure.rank in self._gone:
            return
        if departure.pid is None:
            self._gone[departure.rank] = departure
        elif departure.pid not in self.members:
            return
        self._publish(departure)
        for name in list(self._barriers):
            self._settle_barrier(name)
        for key in list(self._getters):
            self._settle_getters(key)

    def _publish(self, departure: RankExit) -> None:
        self._departures.append(departure)
        watchers, self._watchers = self._watchers, []
        for request, seen in watchers:
            self._on_departures(request, seen)

    def _on_join(self, request: Request, job_id: str, rank: int, pid: int) -> None:
        protocol.check(pid, int)
        if job_id != self._job_id:
            raise ValueError(f"this rendezvous belongs to another job than {job_id!r}")
        if not isinstance(rank, int) or not (
            0 <= rank < self._size or RankId.from_number(rank).is_server
        ):
            raise ValueError(f"there is no rank {rank!r} in a job of {self._size}")
        self._clients[request.client] = self.members[pid] = rank
        self._reply(request, OK, self._token)

    def _on_set(self, request: Request, key: str, value: bytes) -> None:
        self._store(key, value)
        self._reply(request, OK, None)

    def _on_add(self, request: Request, key: str, amount: int) -> None:
        try:
            total = int(self._values.get(key, b"0")) + amount
        except ValueError:
            raise ValueError(f"the key {key!r} holds data, not a counter") from None
        if not isinstance(total, int) or not -(2**63) <= total < 2**63:
            raise ValueError(f"the counter {key!r} must stay a 64-bit integer")
        self._store(key, b"%d" % total)
        self._reply(request, OK, total)

    def _on_get(self, request: Request, key: str) -> None:
        self._getters.setdefault(key, []).append(request)
        self._settle_getters(key)

    def _on_barrier(self, request: Request, name: str, value: Any, among: list[int]) -> None:
        """It is for the ranks `among`, or for all if that is empty."""
        self._parties[name] = sorted(among) or range(self._size)
        arrived = self._barriers.setdefault(name, {})
        rank = self._clients[request.client]
        if rank in arrived:
            raise ValueError(f"rank {rank} is already waiting at the barrier {name!r}")
        arrived[rank] = request, value
        self._settle_barrier(name)

    def _on_departures(self, request: Request, seen: int) -> None:
        if news := self._departures[seen:]:
            self._reply(request, OK, news)
        else:
            self._watchers.append((request, seen))

    def _on_give_up(self, request: Request, scope: str, how: str, pid: int) -> None:
        self._publish(RankExit(self._clients[request.client], pid, how, scope))
        self._reply(request, OK, None)

    def _on_reached(self, request: Request, scope: str, step: int, among: list[int]) -> None:
        """Notes that a rank waits in a step of a group; answers who is not known to be that far."""
        self._steps[scope, self._clients[request.client]] = step
        self._reply(request, OK, [r for r in among if self._steps.get((scope, r), 0) < step])

    def _on_missing(self, request: Request, operation: str, name: str) -> None:
        """Who has not reached a barrier; or, for a key, who has not even joined."""
        if operation == "barrier":
            due, present = self._parties.get(name, ()), set(self._barriers.get(name, ()))
        else:
            due, present = range(self._size), set(self._clients.values())
        self._reply(request, OK, [rank for rank in due if rank not in present])

    def _on_cancel(self, request: Request, id: int, name: str) -> None:
        parked = Request(request.client, id)
        if parked in self._getters.get(name, ()):
            self._getters[name].remove(parked)
        rank = self._clients[request.client]
        if self._barriers.get(name, {}).get(rank, (None,))[0] == parked:
            del self._barriers[name][rank]
        self._reply(request, OK, None)

    def _on_report(self, request: Request, *fields: Any) -> None:
        rank = self._clients[request.client]
        self._reply(
            request, OK, self._observer and self._observer(rank, Waiting.read(list(fields)))
        )

    def _store(self, key: str, value: bytes) -> None:
        if not isinstance(key, str) or not isinstance(value, bytes):
            raise TypeError("a key is text and a value is bytes")
        freed = len(self._values[key]) if key in self._values else -len(key) - _ENTRY_COST
        if self._stored + len(value) - freed > protocol.MAX_STORED:
            raise ValueError(
                f"the store is full at {protocol.MAX_STORED >> 20} MiB; "
                "reuse keys, and send bulk data with broadcast"
            )
        self._stored += len(value) - freed
        self._values[key] = value
        self._settle_getters(key)

    def _settle_getters(self, key: str) -> None:
        if key in self._values:
            for request in self._getters.pop(key, ()):
                self._reply(request, OK, self._values[key])
        elif sum(not RankId.from_number(rank).is_server for rank in self._gone) >= max(
            1, self._size - 1
        ):
            # Nobody is left to set it.
            for request in self._getters.pop(key, ()):
                self._reply(request, LOST, list(self._gone.values()))

    def _settle_barrier(self, name: str) -> None:
        arrived, due = self._barriers[name], self._parties[name]
        answer: Any
        if len(arrived) == len(due):
            status = OK
            answer = {rank: value for rank, (_, value) in arrived.items() if value is not None}
        elif answer := [
            left for rank, left in self._gone.items() if rank in due and rank not in arrived
        ]:
            status = LOST
        else:
            return
        del self._parties[name]
        for request, _ in self._barriers.pop(name).values():
            self._reply(request, status, answer)
