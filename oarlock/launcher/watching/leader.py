"""Takes the looks, for the leader of an attempt, and passes on what they show.

A look has up to three steps, each of which is a question to all hosts. The first asks how far the
ranks have come. If that shows a mismatch, the second asks for the lines of its calls. If ranks are
waiting to end, the last lets them go.
"""

import time
from collections.abc import Callable
from functools import cache, partial

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.events import CallsSeen, EventStream, RankWaits, SeenCall, WaitsMeasured
from oarlock.launcher.failure.mismatch import Mismatch
from oarlock.launcher.requests import LongWait, Look, Waits
from oarlock.launcher.watching.clocks import Clocks
from oarlock.launcher.watching.hangs import HangFinder, Wait
from oarlock.launcher.watching.messages import HostAnswer, RankAnswer
from oarlock.launcher.watching.mismatch_log import MismatchLog
from oarlock.launcher.watching.mismatches import Disagreement
from oarlock.launcher.watching.pace import Pace
from oarlock.launcher.watching.table import Call, CallTable
from oarlock.launcher.watching.waits import RecentShares, WaitAccount

_UNREAD_WHEN_TRACING = 400  # PyTorch keeps 2,000 calls, and a timeline should lose none.

_Step = Callable[[list[HostAnswer]], None]


class Leader:
    """`on_long_wait` is told again and again of each wait that has lasted for a timeout or more."""

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        peers: Peers,
        on_long_wait: Callable[[LongWait, Mismatch | None], None],
    ) -> None:
        self._loop = loop
        self._events = events
        self._peers = peers
        self._spec = peers.round.spec
        self._on_long_wait = on_long_wait
        hosts = peers.round.hosts
        self._all_ranks = range(sum(host.size for host in hosts))  # This includes servers.
        trainers = sum(host.nprocs for host in hosts)

        self._clocks = Clocks()
        self._pace = Pace(loop.clock, self._spec, len(hosts), trainers)
        self._table = CallTable(trainers)
        self._mismatches = MismatchLog(loop.clock)
        self._shares = RecentShares()
        self.hangs = HangFinder(loop.clock, self._table)
        self.account = WaitAccount(self._spec.warn_after)

        self._is_looking = False
        self._is_closed = False
        self._wants_read = False
        self._looks = 0
        self._last_read_at = loop.clock.now()
        self._leaving: set[int] = set()
        self._ever_watched: set[int] = set()
        self._confirmed: set[Wait] = set()  # The calls have been read since these became long.
        self._unfinished: list[Call] = []  # The timeline is waiting for the ends of these.
        self._schedule()

    def read_now(self) -> None:
        """Read the ranks' calls as soon as possible, whatever that costs."""
        self._wants_read = True
        self._look()

    @property
    def is_settled(self) -> bool:
        """All that `read_now` has asked for is read, compared and shown."""
        is_busy = self._is_looking or self._wants_read or self._mismatches.is_undecided
        return self._is_closed or not is_busy

    def close(self) -> None:
        if not self._is_closed:
            self._emit_calls(list(self._table.open_calls), time.time())
        self._is_closed = True

    def current_mismatch(self) -> Mismatch | None:
        """Return a mismatch that some rank has not got past, and which may so explain a failure."""
        calls = [*self.hangs.unfinished.values(), *self._table.latest_calls.values()]
        return self._mismatches.among(calls)

    def describe_waits(self) -> Waits:
        """Say what each rank is waiting in, and for whom, and how much it has waited lately."""
        absent_from = cache(self._table.absent_from)  # Thousands of ranks may wait in one call.
        calls = {
            rank: (wait.title, absent_from(wait.group, wait.number))
            for rank, wait in self.hangs.waits.items()
        }
        return Waits(calls, self._shares.by_rank())

    def _schedule(self) -> None:
        looks = self._looks

        def look_unless_done_since() -> None:
            if self._looks == looks:
                self._look()

        interval = self._pace.interval(is_in_a_hurry=self._mismatches.is_undecided)
        self._loop.after(interval, look_unless_done_since)

    def _look(self) -> None:
        if self._is_looking or self._is_closed:
            return
        self._is_looking = True
        self._looks += 1
        if self._wants_read or self._mismatches.is_undecided:
            self._pace.read_in_next_look()
        self._wants_read = False
        most_calls = self._pace.most_calls()
        self._ask(Look(most_calls, [], []), partial(self._compare, has_read=most_calls > 0))

    def _ask(self, look: Look, next_step: _Step) -> None:
        sent_at = time.time()
        self._peers.ask_all(
            look,
            HostAnswer,
            lambda hosts: self._loop.soon(partial(self._go_on, next_step, hosts)),
            on_each=lambda host: self._clocks.note(host, sent_at, time.time()),
        )

    def _go_on(self, step: _Step, hosts: list[HostAnswer]) -> None:
        if self._is_closed:
            return
        try:
            step(hosts)
        except Exception as error:  # The answers come from a framework's private interface.
            self._is_closed = True
            self.hangs.keep_only([])
            self._peers.ask_all(Look(0, [], list(self._all_ranks)), HostAnswer, lambda _: None)
            self._events.say(f"warning: the job goes on unwatched, after this error: {error!r}")

    def _take(self, hosts: list[HostAnswer]) -> list[RankAnswer]:
        """Note all that the ranks have said, and return their answers."""
        for host in hosts:
            if host.is_paused:  # The leader's own clock knows only of a debugger on its own host.
                self.hangs.count_anew()
                self.account.excuse_delays()
            self._ever_watched.update(host.watched)
            clock_offset = self._clocks.offset(host.host)
            for answer in host.ranks:
                if answer.batch:
                    self._table.add(answer.rank, answer.batch, clock_offset)
                    self.account.add_batch(answer.rank, answer.batch, clock_offset)
                self.hangs.note(answer)
                for group, number, place in answer.places:
                    self._mismatches.places[answer.rank, group, number] = place
                may_lose_calls = self._spec.trace and answer.unread > _UNREAD_WHEN_TRACING
                if answer.is_leaving and answer.unread <= 0:
                    self._leaving.add(answer.rank)
                elif answer.is_leaving or may_lose_calls:
                    self._wants_read = True
        return [answer for host in hosts for answer in host.ranks]

    def _compare(self, hosts: list[HostAnswer], has_read: bool) -> None:
        began = time.thread_time()
        answers = self._take(hosts)
        # A rank that waits in a call answers. One that is silent has gone on, and holds the GIL.
        self.hangs.keep_only({answer.rank for answer in answers})
        settled = []
        if has_read:
            settled = list(self._table.take_settled())
            self._measure_waits(settled)
            self._emit_calls(settled, None)
        news = self._mismatches.check(settled, self._table.open_calls)
        if has_read:
            slowest_rank = max((answer.cost for answer in answers), default=0)
            self._pace.note_read(slowest_rank + time.thread_time() - began)
        if news:
            wanted = [(found.call.group, found.call.number) for found in news]
            self._ask(Look(0, wanted, []), partial(self._show_mismatches, news))
        else:
            self._report_long_waits(has_read)
            self._end_look([])

    def _show_mismatches(self, news: list[Disagreement], hosts: list[HostAnswer]) -> None:
        self._take(hosts)
        for found in news:
            mismatch = self._mismatches.describe(found)
            self._events.say(f"warning: {mismatch.summary}\n{mismatch.calls}")
        self._end_look([])

    def _end_look(self, hosts: list[HostAnswer]) -> None:
        self._take(hosts)
        if self._leaving and not self._mismatches.is_undecided:
            leaving, self._leaving = self._leaving, set()
            self._ask(Look(0, [], sorted(leaving)), self._end_look)
            return
        self._is_looking = False
        if self._wants_read:
            self._look()
        else:
            self._schedule()

    def _report_long_waits(self, has_read: bool) -> None:
        found = self.hangs.long_waits(self._spec.first_long_wait)
        self._confirmed &= {wait for wait, _ in found}
        calls = {(each.group, each.number): None for each in self.hangs.waits.values()}
        for wait, long_wait in found:
            # Who is absent is certain only just after a read, and only if all ranks are watched.
            if has_read:
                self._confirmed.add(wait)
            if wait not in self._confirmed:
                self._pace.read_in_next_look()
            elif self._ever_watched.issuperset(self._table.members[wait.group]):
                self._on_long_wait(long_wait, self._mismatches.among(calls))

    def _measure_waits(self, settled: list[Call]) -> None:
        now = self._loop.clock.now()
        if self._loop.clock.since(self._last_read_at) < now - self._last_read_at:
            self.account.excuse_delays()  # The job was suspended, or a rank was in a debugger.
        self._last_read_at = now
        shares = self.account.settle(settled, self.hangs.arrival_times())
        self._shares.add(shares)
        if shares:
            self._events.emit(
                WaitsMeasured([RankWaits(rank, *map(float, each)) for rank, each in shares.items()])
            )

    def _emit_calls(self, calls: list[Call], unfinished_at: float | None) -> None:
        if not self._spec.trace:
            return
        seen: list[SeenCall] = []
        calls, self._unfinished = [*self._unfinished, *calls], []
        for call in calls:
            if call.is_unfinished and unfinished_at is None:
                self._unfinished.append(call)
            else:
                seen += call.as_seen(unfinished_at)
        self._events.emit(CallsSeen(seen))
