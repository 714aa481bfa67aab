"""Collects what a host's ranks tell the store, so that their agent can say it in one message."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from oarlock.rendezvous import protocol
from oarlock.rendezvous.store.messages import (
    NO_REPLY,
    Operation,
    RankExit,
    Reached,
    Relayed,
    Requester,
)

Timer = Callable[[Callable[[], None]], None]  # It calls its argument a moment later.


class Outbox:
    """Sends its items in order: at `flush`, or else when the timer fires."""

    def __init__(self, send: Callable[[list[Relayed | RankExit]], None], timer: Timer) -> None:
        self._send = send
        self._timer = timer
        self._items: list[Relayed | RankExit] = []
        self._steps: dict[tuple[int, str, int], int] = {}  # by generation, scope and rank
        self._awaited: dict[Hashable, set[int]] = {}  # by topic
        self._messages_sent = 0

    def add(self, requester: Requester, operation: Operation) -> None:
        self._set_timer()
        asker = requester.client, requester.id, requester.rank
        last = self._items[-1] if self._items else None
        if isinstance(last, Relayed) and _are_same(last.operation, operation):
            last.askers.append(asker)
        else:
            self._items.append(Relayed(operation, [asker]))

    def add_exit(self, exit: RankExit) -> None:
        self._set_timer()
        self._items.append(exit)

    def add_progress(self, rank: int, reached: Reached) -> None:
        """A rank may pass many steps before the next message, and only its last one matters."""
        self._set_timer()
        self._steps[reached.generation, reached.scope, rank] = reached.step

    def flush_when_all_have_come(
        self, topic: Hashable, rank: int, list_ranks: Callable[[], Iterable[int]]
    ) -> None:
        """Flush if `rank` is the last of the listed ranks to come with this topic."""
        if topic not in self._awaited:
            self._awaited[topic] = set(list_ranks())
        self._awaited[topic].discard(rank)
        if not self._awaited[topic]:
            del self._awaited[topic]
            self.flush()

    def flush(self) -> None:
        ranks_by_step = defaultdict(list)
        for (generation, scope, rank), step in self._steps.items():
            ranks_by_step[Reached(generation, scope, step)].append((b"", NO_REPLY, rank))
        items = [*(Relayed(*each) for each in ranks_by_step.items()), *self._items]
        self._items = []
        self._steps = {}
        if items:
            self._messages_sent += 1
            self._send(items)

    def _set_timer(self) -> None:
        if self._items or self._steps:
            return
        sent_before = self._messages_sent

        def flush_unless_done_since() -> None:
            if self._messages_sent == sent_before:
                self.flush()

        self._timer(flush_unless_done_since)


def _are_same(first: Operation, second: Operation) -> bool:
    # Equality alone would ignore the tuples' classes, and take True for 1.
    return first == second and protocol.encode(first) == protocol.encode(second)
