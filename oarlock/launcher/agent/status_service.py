"""Answers the requests of `oarlock ps` and `oarlock wait`, on this host and from others."""

import contextlib
import threading
from collections.abc import Callable

from oarlock.launcher.agent.attempt import Attempt
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import Event, EventStream, JobEnded
from oarlock.launcher.jobs.control import OTHER_HOSTS_WITHIN
from oarlock.launcher.jobs.status import RankStatus, StatusTracker
from oarlock.launcher.jobs.usage import Meter
from oarlock.launcher.requests import (
    AwaitEnd,
    GetBusyTime,
    GetHostStatus,
    GetStacks,
    GetStatus,
    GetWaits,
    Reply,
    RequestRouter,
    Waits,
)


class StatusService:
    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        latest_attempt: Callable[[], Attempt | None],
    ) -> None:
        self._loop = loop
        self._requests = requests
        self._latest_attempt = latest_attempt
        self._tracker = StatusTracker()
        self._meter = Meter()
        self._exit_code: int | None = None
        self._awaiting_end: list[Reply] = []
        events.subscribe(self._tracker)
        events.subscribe(self._on_event)
        requests.on_query(AwaitEnd, self._await_end)
        requests.on_query(GetStatus, self._describe_job)
        requests.on_query(GetHostStatus, self._describe_host)
        # Each attempt replaces this handler with its own.
        requests.on_query(GetStacks, lambda _, reply: reply("no rank has started yet"))

    def _await_end(self, _: AwaitEnd, reply: Reply) -> None:
        if self._exit_code is None:
            self._awaiting_end.append(reply)
        else:
            reply(self._exit_code)

    def _on_event(self, event: Event) -> None:
        if isinstance(event.change, JobEnded):
            self._exit_code = event.change.outcome.exit_code
            for reply in self._awaiting_end:
                reply(self._exit_code)

    def _describe_job(self, request: GetStatus, reply: Reply) -> None:
        attempt = self._latest_attempt()
        if attempt is None or not request.with_other_hosts:
            reply(self._tracker.job(self._own_ranks()))
            return
        # The leader alone knows of the waits in a framework's calls. It may be this agent.
        waits: list[Waits | None] = []
        self._requests.submit(GetWaits(), waits.append)
        if not attempt.peers.is_leader:
            attempt.peers.gather(GetWaits(), Waits, waits.extend, within=OTHER_HOSTS_WITHIN)

        def finish(other_hosts: list[list[RankStatus]]) -> None:
            ranks = self._own_ranks()
            for theirs in other_hosts:
                ranks += theirs
            for known in filter(None, waits):
                for rank in ranks:
                    _add_waits(rank, known)
            if attempt.peers.is_leader:  # No other agent hears of a pool's calls.
                self._requests.submit(GetBusyTime(), lambda seconds: _mark_idle(ranks, seconds))
            reply(self._tracker.job(ranks))

        # Each agent answers in order, so these replies come after that of the leader above.
        attempt.peers.gather(GetHostStatus(), list[RankStatus], finish, within=OTHER_HOSTS_WITHIN)

    def _describe_host(self, _: GetHostStatus, reply: Reply) -> None:
        """A `ps` on another host cannot look at these processes itself, so we measure them."""
        ranks = self._own_ranks()

        def measure() -> None:
            # At a limit of the machine, the ranks are listed without their figures.
            with contextlib.suppress(OSError, ImportError, MemoryError):
                self._meter.measure(ranks)
            self._loop.soon(lambda: reply(ranks))

        try:
            threading.Thread(target=measure, daemon=True).start()
        except RuntimeError:  # The ranks have used up the limit on threads.
            measure()

    def _own_ranks(self) -> list[RankStatus]:
        ranks = self._tracker.ranks()
        if attempt := self._latest_attempt():
            for rank in ranks:
                rank.last_line = attempt.ranks.last_line(rank.rank)
                if rank.last_line:
                    age = self._loop.clock.now() - attempt.ranks.last_output_at([rank.rank])
                    rank.last_line_age = round(age, 1)
        return ranks


def _add_waits(rank: RankStatus, waits: Waits) -> None:
    rank.wait_share = waits.shares.get(rank.rank)
    if rank.rank in waits.calls and rank.state == "running":
        rank.state = "waiting"
        rank.collective, rank.waiting_for = waits.calls[rank.rank]


def _mark_idle(ranks: list[RankStatus], busy_for: float | None) -> None:
    if busy_for == 0:  # This is a pool that waits for its next call.
        for rank in ranks:
            if rank.state == "running":
                rank.state = "idle"
