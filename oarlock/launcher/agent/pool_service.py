"""Answers the requests that only a pool's caller makes. Its calls go straight to the ranks."""

from collections.abc import Callable, Sequence

from oarlock.launcher.agent.attempt import Attempt
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.description import register_sources
from oarlock.launcher.events import EventStream, OutputFlushed, RankWaiting, WaitsListed
from oarlock.launcher.jobs.status import JobStatus
from oarlock.launcher.output.writer import Writer
from oarlock.launcher.requests import (
    AddSources,
    FlushOutput,
    GetBusyTime,
    GetStatus,
    ListWaits,
    LogError,
    Reply,
    Request,
    RequestRouter,
    SetBusy,
)


class PoolService:
    """`writers` are those of the console."""

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        writers: Sequence[Writer],
        latest_attempt: Callable[[], Attempt | None],
    ) -> None:
        self._loop = loop
        self._events = events
        self._writers = writers
        self._latest_attempt = latest_attempt
        self._busy_since: float | None = None
        requests.on_command(SetBusy, self._set_busy)
        requests.on_query(GetBusyTime, self._get_busy_time)
        requests.on_command(AddSources, self._add_sources)
        requests.on_query(FlushOutput, self._flush_output)
        requests.on_command(LogError, self._log_error)
        requests.on_command(ListWaits, lambda _: requests.submit(GetStatus(), self._list_waits))

    def _set_busy(self, request: SetBusy) -> None:
        self._busy_since = None
        if request.is_busy:
            self._busy_since = self._loop.clock.now()

    def _get_busy_time(self, _: GetBusyTime, reply: Reply) -> None:
        if self._busy_since is None:
            reply(0.0)
        else:
            reply(self._loop.clock.since(self._busy_since))

    def _add_sources(self, request: AddSources) -> None:
        register_sources(request.sources)
        self._ask_other_hosts(request, lambda: None)

    def _flush_output(self, request: FlushOutput, reply: Reply) -> None:
        def finish(writers: Sequence[Writer]) -> None:
            if writers:
                writers[0].when_idle(lambda: finish(writers[1:]))
            else:
                self._events.emit(OutputFlushed(request.number))
                reply(None)

        if attempt := self._latest_attempt():
            for rank in attempt.ranks:
                rank.process.drain()
                rank.process.stderr.forget_recent()
        self._ask_other_hosts(request, lambda: finish(self._writers))

    def _log_error(self, request: LogError) -> None:
        attempt = self._latest_attempt()
        if attempt and request.rank in attempt.ranks:
            text = request.traceback.encode(errors="backslashreplace")
            attempt.ranks[request.rank].process.stderr.add(text, console=False)
        else:
            self._ask_other_hosts(request, lambda: None)

    def _ask_other_hosts(self, request: Request, then: Callable[[], None]) -> None:
        attempt = self._latest_attempt()
        if attempt and attempt.peers.is_leader:
            attempt.peers.gather(request, None, lambda _: then())
        else:
            then()

    def _list_waits(self, status: JobStatus) -> None:
        waits = [RankWaiting(each.rank, each.collective, each.waiting_for) for each in status.ranks]
        self._events.emit(WaitsListed([wait for wait in waits if wait.call]))
