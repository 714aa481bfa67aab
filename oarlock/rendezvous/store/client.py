"""A rank's side of the store, as oarlock's own code uses it. Users get the Store in api.py."""

import contextlib
import time
from collections.abc import Iterable
from typing import Any

from oarlock import interrupts
from oarlock.env.rank_id import name_ranks
from oarlock.errors import CollectiveTimeout
from oarlock.rendezvous import protocol
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.connection import ClientSocket, Connection
from oarlock.rendezvous.store.messages import Done, Lost, Outdated, Passed, RankExit
from oarlock.rendezvous.store.ranges import Ranges, from_ranges, to_ranges
from oarlock.rendezvous.store.wait import Wait, check_timeout

_TIME_TO_CANCEL = 1.0  # A store that has stalled holds up an interrupt for this many seconds.
_SOME_PID = 0  # The store does not pass on pids, which would mean nothing on other hosts.


class RendezvousClient:
    """Meets other ranks at the store, within one generation at a time."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self.timeout = check_timeout(timeout)
        self.connection = connection
        connection.socket()
        self.token = connection.joined.token
        self.generation = connection.joined.generation

    def meet(
        self,
        call: str,
        value: Any = None,
        name: str = "",
        members: Iterable[int] = (),
        label: str | None = None,
        entry: messages.Entry | None = None,
    ) -> Passed:
        """Give a value, and wait for the other `members`. `values_by_rank` reads the result.

        `call` is what errors say was waiting, and it also names the meeting unless `name` does.
        Without `members`, all of the job's ranks take part. Every member is sent every distinct
        value, so what differs by rank belongs in an `entry`.

        The members count on each other afterwards, so signals that the caller defers are postponed.
        """
        # The leading zero byte keeps our names apart from those of users' barriers.
        name = f"\0{name or call}"
        barrier = messages.Barrier(self.generation, name, value, to_ranges(members), label, entry)
        passed: Passed = protocol.convert(self.wait_for(call, barrier, self.timeout), Passed)
        interrupts.postpone()
        return passed

    def exits(self) -> "ExitFeed":
        """Begin to follow the exits of other ranks, on a socket of its own."""
        return ExitFeed(self.connection.new_socket(), self.generation)

    @interrupts.defer
    def end_generation(self, how: str) -> None:
        """End this client's generation on all ranks, and move on to the one that follows.

        Whatever other ranks wait for in that generation, now or later, raises PeerLost, with a
        message that ends in "rank N `how`". They too must then call this.
        """
        socket = self.connection.socket()
        self.generation = socket.ask(messages.EndGeneration(self.generation, how), int)
        if socket.has_agent:
            socket.ask(messages.Waiting("recovered", "", [], time.monotonic(), 0), float)

    @interrupts.defer
    def wait_for(
        self, call: str, operation: messages.Get | messages.Barrier, timeout: float
    ) -> Any:
        """Make a request that waits for other ranks, and return its value."""
        socket = self.connection.socket()
        if isinstance(operation, messages.Get):
            name = operation.key
        else:
            name = operation.name
        wait = Wait(socket, call, timeout)
        id = socket.send(operation)
        try:
            answer = _await_answer(socket, id, operation, wait)
        except BaseException as error:
            last_answer = _withdraw(socket, id, name, error)
            if not isinstance(last_answer, Done):
                raise
            # The other ranks have passed the barrier, so this one must pass it too.
            answer = last_answer
            if not isinstance(error, CollectiveTimeout):
                interrupts.put_back(error)
        finally:
            wait.done()
        if isinstance(answer, Lost):
            raise wait.lost(answer.exits)
        if isinstance(answer, Outdated):
            raise wait.lost([answer.ended_by])
        return answer.value


def values_by_rank(passed: Passed, expected: Any = Any) -> dict[int, Any]:
    values: dict[int, Any] = {}
    for value, ranks in passed.values:
        values |= dict.fromkeys(from_ranges(ranks), protocol.convert(value, expected))
    return values


def _withdraw(
    socket: ClientSocket, id: int, name: str, error: BaseException
) -> Done | Lost | Outdated | None:
    """Cancel a request after an interrupt or a timeout. Return its answer if that came first."""
    cancellation = socket.send(messages.Cancel(id, name))
    try:
        if isinstance(error, CollectiveTimeout) or interrupts.is_interrupt(error):
            with contextlib.suppress(ValueError):  # A refusal does not matter here.
                socket.receive(cancellation, _TIME_TO_CANCEL)
                return socket.receive(id, 0)
        return None
    finally:
        socket.forget(cancellation)
        socket.forget(id)


def _await_answer(
    socket: ClientSocket, id: int, operation: messages.Get | messages.Barrier, wait: Wait
) -> Done | Lost | Outdated:
    """Wait for an answer. Now and then, find out who is missing and let `wait` escalate."""
    barrier = None
    if isinstance(operation, messages.Barrier):
        barrier = operation.name
    while (answer := socket.receive(id, wait.until_delivery())) is None:
        interrupts.deliver()
        if not wait.is_due():
            continue
        missing = from_ranges(socket.ask(messages.FindMissing(barrier), Ranges))
        if (answer := socket.receive(id, 0)) is not None:
            break
        problem = ""
        if barrier is None:
            problem = "no rank has set it"
            if missing:
                problem += f", and {name_ranks(missing)} never joined"
        wait.check(missing, problem)
    return answer


class ExitFeed:
    """Follows the exits of a job's ranks.

    Groups use a feed for one generation only. It carries on into the next for the parameter server
    and its trainers, whose connections outlast the groups.

    A rank may run several processes. The feed tells of one only if it is named in `table`.
    """

    def __init__(self, socket: ClientSocket, generation: int) -> None:
        self.socket = socket
        # Once the feed's first generation is over, this says which rank ended it, and how.
        self.ended_by: RankExit | None = None
        self.table: int | None = None
        self._generation = generation
        self._seen = 0
        self._request: int | None = None

    def poll(self) -> list[RankExit]:
        """Return the exits that have become known since the last call, without waiting."""
        exits: list[RankExit] = []
        while True:
            # One request stays at the store, so a rank that does not poll is sent one answer.
            if self._request is None:
                self._request = self.socket.send(messages.WatchExits(self._generation, self._seen))
            answer = self.socket.receive(self._request, 0)
            if answer is None:
                return exits
            self._request = None
            if isinstance(answer, Outdated):
                self.ended_by = self.ended_by or answer.ended_by
                self._generation = answer.current
                self._seen = 0
            elif isinstance(answer, Done):
                new = protocol.convert(answer.value, list[messages.Exits])
                self._seen += len(new)
                for ranks, table, how, scope, failed in new:
                    if table is None:
                        exits += [RankExit(rank, None, how, scope, failed) for rank in ranks]
                    elif table == self.table:
                        exits += [RankExit(rank, _SOME_PID, how, scope, failed) for rank in ranks]
