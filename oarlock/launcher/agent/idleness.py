"""Shows the ranks' stacks when all of them are idle and silent.

That is all there is to see of a hang in a framework whose calls cannot be watched, such as JAX.
"""

from collections.abc import Callable

from oarlock.launcher.agent.stack_collector import StackCollector
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.events import EventStream
from oarlock.launcher.jobs.usage import Meter
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.launcher.requests import GetBusyTime, IsIdle, RequestRouter
from oarlock.text import duration

_CHECKS = 2  # The ranks must be found idle so many times in a row, within --warn-after.
_SHORTEST_INTERVAL = 0.5  # The kernel counts CPU time in steps of 10 ms.
_IDLE_PERCENT = 3.0  # The threads of a framework that waits use less of a core than this.


class IdleWatch:
    """`sees_calls` says whether any rank has been in a collective call within so many seconds.

    If so, the job is either getting on, however little CPU that takes, or its wait has a warning.
    """

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        peers: Peers,
        ranks: LocalRanks,
        stacks: StackCollector,
        sees_calls: Callable[[float], bool],
    ) -> None:
        self._loop = loop
        self._events = events
        self._requests = requests
        self._peers = peers
        self._ranks = ranks
        self._stacks = stacks
        self._sees_calls = sees_calls
        self._interval = max(peers.round.spec.warn_after / _CHECKS, _SHORTEST_INTERVAL)
        self._meter = Meter(has_gpus=False)
        self._idle_checks = 0
        self._shown: set[str] = set()
        requests.on_query(IsIdle, lambda _, reply: reply(self._is_idle_here()))
        if peers.is_leader and not peers.round.spec.no_watch:
            loop.after(self._interval, self._check)

    def _is_idle_here(self) -> bool:
        """Say whether this host's ranks have been idle and silent since the last check."""
        clock = self._loop.clock
        running = [rank for rank in self._ranks if rank.process.running]
        if clock.paused or clock.since(self._ranks.last_output_at()) < self._interval:
            self._meter.read([])  # Ranks that print are not worth measuring.
            return False
        readings = self._meter.read(rank.process.pid for rank in running)
        have_all_started = len(list(self._ranks)) == len(self._ranks.plans)
        if not have_all_started:  # Their modules may be being preloaded.
            return False
        if len(readings) < len(running) or any(rank.waiting_for for rank in running):
            return False
        return all(reading.cpu_percent < _IDLE_PERCENT for reading in readings.values())

    def _is_resting(self) -> bool:
        """Say whether the job is a pool that has been waiting for a call since the last check."""
        replies: list[float | None] = []
        self._requests.submit(GetBusyTime(), replies.append)
        return replies[0] is not None and replies[0] < self._interval

    def _check(self) -> None:
        if not self._peers.is_shutting_down:
            self._peers.gather(IsIdle(), bool, self._on_answers)

    def _on_answers(self, answers: list[bool]) -> None:
        self._loop.after(self._interval, self._check)
        # A host that has not answered may be too busy to.
        are_others_idle = sum(answers) >= self._peers.other_count
        is_idle = not self._is_resting() and self._is_idle_here() and are_others_idle
        if is_idle and not self._sees_calls(self._interval):
            self._idle_checks += 1
        else:
            self._idle_checks = 0
        if self._idle_checks == _CHECKS:
            self._stacks.collect(None, self._show)

    def _show(self, stacks: str) -> None:
        has_python = '  File "' in stacks
        if has_python and stacks not in self._shown and not self._peers.is_shutting_down:
            self._shown.add(stacks)
            length = duration(_CHECKS * self._interval)
            self._events.say(f"warning: all ranks have been idle and silent for {length}\n{stacks}")
