"""Takes the looks, for the leader of an attempt, and acts on what they show."""

import time
from collections.abc import Callable

from oarlock.env.spec import Spec
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.events import CallsSeen, EventStream, RankWaits, SeenCall, WaitsMeasured
from oarlock.launcher.failure.mismatch import Mismatch
from oarlock.launcher.requests import LongWait, Look, RequestRouter, Waits
from oarlock.launcher.watching import mismatches
from oarlock.launcher.watching.clocks import Clocks
from oarlock.launcher.watching.hangs import HangFinder, Wait
from oarlock.launcher.watching.messages import HostAnswer, RankAnswer
from oarlock.launcher.watching.mismatches import Disagreement, MismatchFinder
from oarlock.launcher.watching.table import Call, CallTable
from oarlock.launcher.watching.waits import WaitAccount

_INTERVAL = 1.0  # These are the seconds between two looks, unless there is a reason for more.
_SHORTEST_INTERVAL = 0.1
_HOSTS_PER_SECOND = 100
# After reading calls, the next read waits so many times as long as the slowest rank and the leader
# have taken for it. All ranks read at the same moment, so the job loses that time only once.
_PAUSE_FACTOR = 250
_MOST_CALLS = 50_000  # The leader compares at most so many arrivals from one look.
_FEWEST_CALLS_PER_RANK = 100
_UNREAD_WHEN_TRACING = 400  # PyTorch keeps 2,000 calls, and a timeline should lose none.
_TIME_TO_ARRIVE = 2.0  # A mismatch waits so long for the ranks that may decide who is right.
_MOST_WARNINGS = 5
_RECENT_SECONDS = 30.0  # `oarlock ps` shows the share of about so much time.


class Leader:
    """`on_long_wait` is told again and again of each wait that has lasted for a timeout or more."""

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        peers: Peers,
        on_long_wait: Callable[[LongWait, Mismatch | None], None],
    ) -> None:
        self._loop = loop
        self._events = events
        self._requests = requests
        self._peers = peers
        self._spec: Spec = peers.round.spec
        self._on_long_wait = on_long_wait
        self._size = sum(host.nprocs for host in peers.round.hosts)
        self._table = CallTable(self._size)
        self._clocks = Clocks()
        self._finder = MismatchFinder()
        self.hangs = HangFinder(loop.clock, self._table)
        self.account = WaitAccount(self._spec.warn_after)
        self._shares: dict[int, tuple[float, float]] = {}  # Each has its seconds and its share.

        self.is_busy = False  # A look, or what follows from it, is under way.
        self._is_closed = False
        self._wants_read = False
        self._read_at = 0.0  # The next read is due at this time.
        self._looks = 0
        self._began = 0.0  # The agent's CPU time was this when the latest answers had come.
        self._leaving: set[int] = set()
        self._ever_watched: set[int] = set()
        self._confirmed: set[Wait] = set()

        self._places: dict[tuple[int, str, int], str] = {}
        self._patterns_shown: set[frozenset[tuple[str, str]]] = set()
        self._out_of_step: set[str] = set()
        self._undecided_since: float | None = None
        # Each group has its latest mismatch, and the number of its latest call with one.
        self._mismatches: dict[str, tuple[Disagreement, int]] = {}
        self._schedule()

    def read_now(self) -> None:
        """Read the ranks' calls as soon as possible, whatever that costs."""
        self._wants_read = True
        self._look()

    @property
    def is_settled(self) -> bool:
        return not self.is_busy and not self._wants_read

    def close(self) -> None:
        if not self._is_closed and self._spec.trace:
            self._emit_calls(list(self._table.open_calls), time.time())
        self._is_closed = True

    def current_mismatch(self) -> Mismatch | None:
        """Return a mismatch that some rank has not got past, and which may so explain a failure."""
        for group, (found, number) in self._mismatches.items():
            if any(
                self._table.latest_number(group, rank) <= number for rank in found.call.arrivals
            ):
                return mismatches.describe(found, self._places)
        return None

    def describe_waits(self) -> Waits:
        """Say what each rank is waiting in, and for whom, and how much it has waited lately."""
        calls = {
            rank: (wait.title, self.hangs.absent_for(rank))
            for rank, wait in self.hangs.waits.items()
        }
        return Waits(calls, {rank: round(share, 3) for rank, (_, share) in self._shares.items()})

    def _schedule(self) -> None:
        interval = min(_INTERVAL, self._spec.first_long_wait / 4)
        if self._spec.trace or self._undecided_since is not None:
            interval = min(interval, _INTERVAL / 4)
        interval = max(
            interval, _SHORTEST_INTERVAL, len(self._peers.round.hosts) / _HOSTS_PER_SECOND
        )
        looks = self._looks

        def look_unless_done_since() -> None:
            if self._looks == looks:
                self._look()

        self._loop.after(interval, look_unless_done_since)

    def _look(self) -> None:
        if self.is_busy or self._is_closed:
            return
        self.is_busy = True
        self._looks += 1
        most_calls = 0
        if self._wants_read or self._loop.clock.now() >= self._read_at:
            most_calls = max(_MOST_CALLS // self._size, _FEWEST_CALLS_PER_RANK)
        self._wants_read = False
        self._ask(Look(most_calls, [], []), lambda answers: self._on_look(answers, most_calls > 0))

    def _ask(self, look: Look, done: Callable[[list[HostAnswer]], None]) -> None:
        """Ask this host and all others. `done` is called once their answers are in the table."""
        answers: list[HostAnswer] = []
        awaited = {"this host", "other hosts"}
        sent_at = time.time()

        def add(source: str, parts: list[HostAnswer | None]) -> None:
            answers.extend(filter(None, parts))
            awaited.remove(source)
            if not awaited:
                self._loop.soon(finish)

        def finish() -> None:
            if not self._is_closed:
                self._began = time.thread_time()
                for host in answers:
                    self._ever_watched.update(host.watched)
                    for answer in host.ranks:
                        self._take(answer, self._clocks.offset(host.host))
                done(answers)

        self._peers.gather(
            look,
            HostAnswer,
            lambda parts: add("other hosts", parts),
            on_each=lambda answer: self._clocks.note(answer, sent_at, time.time()),
        )
        self._requests.submit(look, lambda answer: add("this host", [answer]))

    def _take(self, answer: RankAnswer, clock_offset: float) -> None:
        rank = answer.rank
        if answer.batch:
            self._table.add(rank, answer.batch, clock_offset)
            self.account.add_batch(rank, answer.batch, clock_offset)
        self.hangs.note(answer)
        for group, number, place in answer.places:
            self._places[rank, group, number] = place
        if answer.is_leaving and answer.unread <= 0:
            self._leaving.add(rank)
        elif answer.is_leaving or (self._spec.trace and answer.unread > _UNREAD_WHEN_TRACING):
            self._wants_read = True

    def _on_look(self, answers: list[HostAnswer], has_read: bool) -> None:
        # A rank that waits in a call answers. One that is silent has gone on, and holds the GIL.
        self.hangs.keep_only({answer.rank for host in answers for answer in host.ranks})
        settled = []
        if has_read:
            settled = list(self._table.take_settled())
            self._measure_waits(settled)
            self._emit_calls(settled, None)
        to_show = self._find_mismatches(settled)
        if has_read:
            costs = [answer.cost for host in answers for answer in host.ranks]
            cost = max(costs, default=0) + time.thread_time() - self._began
            self._read_at = self._loop.clock.now() + _PAUSE_FACTOR * cost
        if to_show:
            wanted = [(found.call.group, found.call.number) for found in to_show]
            self._ask(Look(0, wanted, []), lambda _: self._show_mismatches(to_show))
        else:
            self._end_look(has_read)

    def _find_mismatches(self, settled: list[Call]) -> list[Disagreement]:
        """Return the mismatches that the user has not heard of."""
        found = [self._finder.check(call, is_settled=True) for call in settled]
        undecided = [self._finder.check(call, is_settled=False) for call in self._table.open_calls]
        if not any(undecided):
            self._undecided_since = None
        elif self._undecided_since is None:
            self._undecided_since = self._loop.clock.now()
        if self._is_undecided():
            self._read_at = 0.0
        else:
            found += undecided

        to_show = []
        for each in filter(None, found):
            group, number = each.call.group, each.call.number
            first, last_number = self._mismatches.get(group, (each, -2))
            # A rank that has skipped a call gets all later ones wrong, and the first is the cause.
            follows = group in self._out_of_step or number == last_number + 1
            if not follows or first.call is each.call:
                first = each
            self._mismatches[group] = first, max(number, last_number)
            is_new = each.pattern not in self._patterns_shown and group not in self._out_of_step
            if is_new and len(self._patterns_shown) < _MOST_WARNINGS:
                self._patterns_shown.add(each.pattern)
                to_show.append(each)
            if each.is_out_of_step:
                self._out_of_step.add(group)
        return to_show

    def _is_undecided(self) -> bool:
        since = self._undecided_since
        return since is not None and self._loop.clock.now() - since < _TIME_TO_ARRIVE

    def _show_mismatches(self, to_show: list[Disagreement]) -> None:
        for found in to_show:
            mismatch = mismatches.describe(found, self._places)
            self._events.say(f"warning: {mismatch.summary}\n{mismatch.calls}")
        self._end_look(has_read=False)

    def _end_look(self, has_read: bool) -> None:
        self._report_long_waits(has_read)
        if self._leaving and not self._is_undecided():
            leaving, self._leaving = self._leaving, set()
            self._ask(Look(0, [], sorted(leaving)), lambda _: self._end_look(has_read=False))
            return
        self.is_busy = False
        if self._wants_read:
            self._look()
        else:
            self._schedule()

    def _report_long_waits(self, has_read: bool) -> None:
        found = self.hangs.long_waits(self._spec.first_long_wait)
        self._confirmed &= {wait for wait, _ in found}
        for wait, long_wait in found:
            # Who is absent is certain only just after a read, and only if all ranks are watched.
            if has_read:
                self._confirmed.add(wait)
            if wait not in self._confirmed:
                self._read_at = 0.0
            elif self._ever_watched.issuperset(self._table.members[wait.group]):
                self._on_long_wait(long_wait, self.current_mismatch())

    def _measure_waits(self, settled: list[Call]) -> None:
        waiting_since = {}
        for call in self._table.open_calls:
            for rank, arrival in call.arrivals.items():
                if rank in self.hangs.waits and self.hangs.waits[rank][:2] == (
                    call.group,
                    call.number,
                ):
                    waiting_since[rank] = arrival.start
        shares = self.account.settle(settled, waiting_since)
        for rank, (seconds, share) in shares.items():
            earlier_seconds, earlier_share = self._shares.get(rank, (0.0, 0.0))
            earlier_seconds = max(min(earlier_seconds, _RECENT_SECONDS - seconds), 0)
            total = earlier_seconds + seconds
            self._shares[rank] = total, (earlier_seconds * earlier_share + seconds * share) / total
        if shares:
            self._events.emit(
                WaitsMeasured([RankWaits(rank, *map(float, each)) for rank, each in shares.items()])
            )

    def _emit_calls(self, calls: list[Call], unfinished_at: float | None) -> None:
        if not self._spec.trace:
            return
        seen = []
        for call in calls:
            last = unfinished_at or max(arrival.start for arrival in call.arrivals.values())
            for rank, arrival in call.arrivals.items():
                end = arrival.end or max(min(last, arrival.next_start), arrival.start)
                name, text = arrival.kind.operation, str(arrival.kind)
                seen.append(SeenCall(rank, call.group, call.number, name, text, arrival.start, end))
        self._events.emit(CallsSeen(seen))
