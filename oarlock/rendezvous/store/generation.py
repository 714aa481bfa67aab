"""What the store remembers about one generation of a job's groups.

A generation lasts from when the ranks form their groups until one of them drops its groups, as
after an error or an interrupt. Barriers and progress belong to one generation, so nothing
that a rank left unfinished in one can pair with a call in the next.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from oarlock.rendezvous import protocol
from oarlock.rendezvous.protocol import Refusal
from oarlock.rendezvous.store.messages import (
    Answer,
    Barrier,
    Done,
    Entry,
    Lost,
    Passed,
    RankExit,
    Requester,
    Respond,
)
from oarlock.rendezvous.store.ranges import Ranges, RankSet, to_ranges

_STEPS_KEPT = 4  # Ranks that wait for each other are at most a step or two apart.
_MOST_LOST = 64  # Each rank that comes to a hopeless wait is told of so many exits at most.


class _Barrier:
    def __init__(self, members: RankSet) -> None:
        self.missing = members
        self.waiting: dict[int, Requester] = {}
        self.requests: dict[int, Barrier] = {}
        self.ended_processes: list[RankExit] = []  # Their entries are among the requests.

    def values(self) -> list[tuple[Any, Ranges]]:
        alike: dict[bytes, tuple[Any, list[int]]] = {}
        for rank, request in self.requests.items():
            if request.value is not None:
                _, ranks = alike.setdefault(protocol.encode(request.value), (request.value, []))
                ranks.append(rank)
        return [(value, to_ranges(ranks)) for value, ranks in alike.values()]

    def first_with_label(self) -> list[int]:
        firsts: dict[str, int] = {}
        labels = ((rank, self.requests[rank].label) for rank in sorted(self.requests))
        return [firsts.setdefault(label, rank) for rank, label in labels if label is not None]

    def entries(self) -> dict[int, Entry]:
        return {rank: request.entry for rank, request in self.requests.items() if request.entry}


class _Progress:
    """How far each member of one group has come.

    Every host that waits for a straggler asks who is behind. The answer is therefore kept up to
    date as ranks arrive, instead of being worked out from the whole group for each question.
    """

    def __init__(self) -> None:
        self._steps: dict[int, int] = {}
        self._behind: dict[int, RankSet] = {}  # by the steps that were asked about lately

    def note(self, rank: int, step: int) -> None:
        self._steps[rank] = step
        for asked, ranks in self._behind.items():
            if asked <= step:
                ranks.discard(rank)

    def behind(self, step: int, list_members: Callable[[], RankSet]) -> RankSet:
        if step not in self._behind:
            behind = list_members()
            for rank, reached in self._steps.items():
                if reached >= step:
                    behind.discard(rank)
            if len(self._behind) == _STEPS_KEPT:
                del self._behind[min(self._behind)]
            self._behind[step] = behind
        return self._behind[step]


class Generation:
    """`keep_table` is given the entries of a barrier, and returns the number of their table. It is
    also given the exits of those entries' processes that have ended while they waited.

    `gone` has the ranks that have left the job, in any generation. The store keeps it up to date.
    """

    def __init__(
        self,
        number: int,
        respond: Respond,
        gone: dict[int, RankExit],
        keep_table: Callable[[dict[int, Entry], list[RankExit]], int],
    ) -> None:
        self.number = number
        self._respond = respond
        self._gone = gone
        self._keep_table = keep_table
        self._barriers: dict[str, _Barrier] = {}
        self._progress: dict[str, _Progress] = {}

    def fail_barriers(self, exit: RankExit) -> None:
        """Fail the barriers that a rank can no longer reach."""
        for name, barrier in list(self._barriers.items()):
            if exit.rank in barrier.missing:
                self._finish(name, Lost([exit]))

    def note_ended_process(self, exit: RankExit) -> None:
        for barrier in self._barriers.values():
            request = barrier.requests.get(exit.rank)
            if request and request.entry and request.entry.pid == exit.pid:
                barrier.ended_processes.append(exit)

    def arrive(
        self, requester: Requester, rank: int, request: Barrier, list_members: Callable[[], RankSet]
    ) -> None:
        """Let a rank wait at a barrier. Only the first to arrive has its members listed."""
        name = request.name
        is_first = name not in self._barriers
        barrier = self._barriers.get(name) or _Barrier(list_members())
        if rank in barrier.waiting:
            raise Refusal(f"rank {rank} is already waiting at the barrier {name!r}")
        if rank not in barrier.missing:
            raise Refusal(f"the barrier {name!r} is for other ranks than this process")
        self._barriers[name] = barrier
        barrier.missing.discard(rank)
        barrier.waiting[rank] = requester
        barrier.requests[rank] = request
        if not barrier.missing:
            table = None
            if entries := barrier.entries():
                table = self._keep_table(entries, barrier.ended_processes)
            self._finish(name, Done(Passed(barrier.values(), barrier.first_with_label(), table)))
        elif is_first:
            lost = first_lost(exit for exit in self._gone.values() if exit.rank in barrier.missing)
            if lost.exits:
                self._finish(name, lost)

    def withdraw(self, requester: Requester, rank: int, name: str) -> None:
        """Take a rank away from a barrier, if that is where this request of its is waiting."""
        barrier = self._barriers.get(name)
        if barrier is None or barrier.waiting.get(rank) != requester:
            return
        del barrier.waiting[rank]
        del barrier.requests[rank]
        barrier.missing.put_back(rank)
        if not barrier.waiting:
            del self._barriers[name]
        elif rank in self._gone:
            self._finish(name, Lost([self._gone[rank]]))

    def missing_at(self, name: str) -> Ranges:
        if name not in self._barriers:
            return []
        return self._barriers[name].missing.first_runs()

    def progress_of(self, scope: str) -> _Progress:
        if scope not in self._progress:
            self._progress[scope] = _Progress()
        return self._progress[scope]

    def end(self, answer: Answer) -> None:
        """Give every barrier that still waits in this generation its last answer."""
        for name in list(self._barriers):
            self._finish(name, answer)

    def _finish(self, name: str, answer: Answer) -> None:
        self._respond(list(self._barriers.pop(name).waiting.values()), answer)


def first_lost(exits: Iterable[RankExit]) -> Lost:
    return Lost(list(itertools.islice(exits, _MOST_LOST)))
