"""What the store remembers about one generation of a job's groups.

A generation lasts from when the ranks form their groups until one of them drops its groups, as
after an error or an interrupt. Barriers, progress and exits all belong to one generation, so
nothing that a rank left unfinished in one can pair with a call in the next.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from oarlock.rendezvous.protocol import Refusal
from oarlock.rendezvous.store.messages import Answer, Done, Lost, RankExit, Requester

# This sends one answer to several requests at once, which lets the hub send it once to each host.
Respond = Callable[[Sequence[Requester], Answer], None]

_STEPS_KEPT = 4  # Ranks that wait for each other are at most a step or two apart.


class _Barrier:
    def __init__(self, members: Iterable[int]) -> None:
        self.missing = set(members)
        self.waiting: dict[int, Requester] = {}
        self.values: dict[int, Any] = {}


class _Progress:
    """How far each member of one group has come.

    Every rank that waits for a straggler asks who is behind. The answer is therefore kept up to
    date as ranks arrive, instead of being worked out from the whole group for each question.
    """

    def __init__(self) -> None:
        self._steps: dict[int, int] = {}
        self._behind: dict[int, set[int]] = {}  # by the steps that were asked about lately

    def note(self, rank: int, step: int) -> None:
        self._steps[rank] = step
        for asked, ranks in self._behind.items():
            if asked <= step:
                ranks.discard(rank)

    def behind(self, step: int, list_members: Callable[[], list[int]]) -> set[int]:
        if step not in self._behind:
            if len(self._behind) == _STEPS_KEPT:
                del self._behind[min(self._behind)]
            members = list_members()
            self._behind[step] = {rank for rank in members if self._steps.get(rank, 0) < step}
        return self._behind[step]


class Generation:
    """`gone` are the ranks that left the job earlier, and that nobody should wait for."""

    def __init__(self, number: int, respond: Respond, gone: Iterable[RankExit] = ()) -> None:
        self.number = number
        self._respond = respond
        self._exits = list(gone)
        self.gone = {exit.rank: exit for exit in self._exits}
        self._watchers: list[Requester] = []
        self._barriers: dict[str, _Barrier] = {}
        self._progress: dict[str, _Progress] = {}

    def add_exit(self, exit: RankExit) -> None:
        """Tell the watchers, and fail the barriers that the rank can no longer reach."""
        self._exits.append(exit)
        watchers = self._watchers
        self._watchers = []
        self._respond(watchers, Done([exit]))
        if exit.pid is None:
            self.gone[exit.rank] = exit
            for name in list(self._barriers):
                self._settle(name)

    def watch_exits(self, requester: Requester, seen: int) -> None:
        if seen < len(self._exits):
            self._respond([requester], Done(self._exits[seen:]))
        else:
            self._watchers.append(requester)

    def arrive(
        self,
        requester: Requester,
        rank: int,
        name: str,
        value: Any,
        list_members: Callable[[], Iterable[int]],
    ) -> None:
        """Let a rank wait at a barrier. Only the first to arrive has its members listed."""
        barrier = self._barriers.get(name) or _Barrier(list_members())
        if rank in barrier.waiting:
            raise Refusal(f"rank {rank} is already waiting at the barrier {name!r}")
        if rank not in barrier.missing:
            raise Refusal(f"the barrier {name!r} is for other ranks than this process")
        self._barriers[name] = barrier
        barrier.missing.remove(rank)
        barrier.waiting[rank] = requester
        if value is not None:
            barrier.values[rank] = value
        self._settle(name)

    def withdraw(self, requester: Requester, rank: int, name: str) -> None:
        """Take a rank away from a barrier, if that is where this request of its is waiting."""
        barrier = self._barriers.get(name)
        if barrier is None or barrier.waiting.get(rank) != requester:
            return
        del barrier.waiting[rank]
        barrier.values.pop(rank, None)
        barrier.missing.add(rank)
        if not barrier.waiting:
            del self._barriers[name]

    def missing_at(self, name: str) -> set[int]:
        if name not in self._barriers:
            return set()
        return self._barriers[name].missing

    def progress_of(self, scope: str) -> _Progress:
        if scope not in self._progress:
            self._progress[scope] = _Progress()
        return self._progress[scope]

    def end(self, answer: Answer) -> None:
        """Give every request that still waits in this generation its last answer."""
        waiting = list(self._watchers)
        for barrier in self._barriers.values():
            waiting.extend(barrier.waiting.values())
        self._respond(waiting, answer)

    def _settle(self, name: str) -> None:
        barrier = self._barriers[name]
        lost = [exit for rank, exit in self.gone.items() if rank in barrier.missing]
        if barrier.missing and not lost:
            return
        del self._barriers[name]
        waiting = list(barrier.waiting.values())
        if lost:
            self._respond(waiting, Lost(lost))
        else:
            self._respond(waiting, Done(barrier.values))
