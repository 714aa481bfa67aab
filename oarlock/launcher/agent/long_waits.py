"""Warns of ranks that keep others waiting in a collective, and keeps --collective-timeout.

The leader does this for all hosts, and for oarlock's own groups as for a framework's.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from oarlock.env.rank_id import name_ranks
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure import mismatch as mismatches
from oarlock.launcher.failure.blame import with_culprit
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.mismatch import Mismatch
from oarlock.launcher.failure.outcome import TIMED_OUT, Failure
from oarlock.launcher.jobs.status import JobStatus
from oarlock.launcher.requests import GetStatus, LongWait, RequestRouter
from oarlock.text import duration

CollectStacks = Callable[[list[int], Callable[[str], None]], None]

# A rank may have a good reason to be late at some place, as when it evaluates after each epoch.
# It is named there again only if the wait is so many times as long as any before.
_TIMES_AS_LONG = 4


class _Place(NamedTuple):
    line: str
    absent: tuple[int, ...]


class LongWaits:
    """`failure` is set once a wait has passed `timeout`."""

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        collect_stacks: CollectStacks,
        evidence: Callable[[], list[Evidence]],
        warn_after: float,
        timeout: float | None,
    ) -> None:
        self.failure: Failure | None = None
        self._loop = loop
        self._events = events
        self._requests = requests
        self._collect_stacks = collect_stacks
        self._evidence = evidence
        self._warn_after = warn_after
        self._timeout = timeout
        self._has_timed_out = False
        self._named_at: dict[int, float] = {}
        # Each place has the start of its latest wait, that wait's length so far, and the length of
        # the longest wait before it.
        self._history: dict[_Place, tuple[float, float, float]] = {}

    def note(self, wait: LongWait, mismatch: Mismatch | None = None) -> None:
        """Take word of a wait. It comes again and again for as long as the wait lasts."""
        if self._has_timed_out:
            return
        suspects = wait.absent or wait.waiters
        is_too_long = self._timeout is not None and wait.waited >= self._timeout
        if is_too_long and not wait.is_for_new_ranks:
            self._has_timed_out = True
            self._with_stacks(suspects, partial(self._find_victims, wait, mismatch))
            return
        was_explained = mismatch is not None and not wait.absent
        is_due = wait.waited >= min(self._warn_after, wait.own_limit or self._warn_after)
        if is_due and not was_explained and self._is_news(wait, suspects):
            heading = f"warning: {_describe(wait)}"
            self._with_stacks(suspects, lambda stacks: self._events.say(f"{heading}\n{stacks}"))

    def _is_news(self, wait: LongWait, suspects: list[int]) -> bool:
        now = self._loop.clock.now()
        began = now - wait.waited
        # The call's sizes may change from one epoch to the next, so they are left out.
        operation, _, rest = wait.call.partition("(")
        place = _Place(operation + rest.rpartition(")")[2], tuple(wait.absent))
        last_began, last_length, longest = self._history.get(place, (began, 0.0, 0.0))
        if began > last_began + last_length:
            last_began, last_length, longest = began, 0.0, max(longest, last_length)
        self._history[place] = last_began, max(last_length, wait.waited), longest
        if wait.waited < _TIMES_AS_LONG * longest:
            return False
        # A rank is named once for each time that it is late, however many calls it holds up.
        named_at = [self._named_at.get(rank) for rank in suspects]
        if all(at is not None and self._loop.clock.since(at) < wait.waited for at in named_at):
            return False
        self._named_at |= dict.fromkeys(suspects, now)
        return True

    def _with_stacks(self, ranks: list[int], then: Callable[[str], None]) -> None:
        # We may be inside the store's handler for the waiting rank, which must be answered first.
        self._loop.soon(lambda: self._collect_stacks(ranks, then))

    def _find_victims(self, wait: LongWait, mismatch: Mismatch | None, stacks: str) -> None:
        """In oarlock's own groups each rank reports only its own wait, so look for the others."""

        def on_status(job: JobStatus) -> None:
            in_call = {each.rank for each in job.ranks if each.collective == wait.call}
            waiters = in_call.difference(wait.absent).union(wait.waiters)
            self._fail(wait._replace(waiters=sorted(waiters)), mismatch, stacks)

        self._requests.submit(GetStatus(), on_status)

    def _fail(self, wait: LongWait, mismatch: Mismatch | None, stacks: str) -> None:
        ranks = self._evidence()
        limit = f"{duration(self._timeout or 0)} (--collective-timeout)"
        if mismatch:
            symptom = f"{name_ranks(wait.waiters)} waited for {limit}"
            self.failure = mismatches.blame(mismatch, ranks, symptom, TIMED_OUT)
            return
        summary = f"{name_ranks(wait.waiters)} had all arrived in a call, but waited for {limit}"
        if wait.absent:
            summary = f"{name_ranks(wait.absent)} kept the others waiting for {limit}"
        failure = Failure("collective-timeout", summary, TIMED_OUT, detail=stacks, call=wait.call)
        failure.victims = wait.waiters
        waiters = set(wait.waiters)
        for rank in ranks:
            if wait.absent[:1] == [rank.rank]:
                failure = with_culprit(failure, rank)
            elif rank.rank not in waiters and rank.returncode is None:
                failure.stopped.append(rank.rank)
        self.failure = failure


def _describe(wait: LongWait) -> str:
    subject = f"{name_ranks(wait.waiters)} have"
    if len(wait.waiters) == 1:
        subject = f"{name_ranks(wait.waiters)} has"
    if not wait.absent:
        return f"{subject} waited {duration(wait.waited)} in {wait.call}, with no rank absent"
    return f"{subject} waited {duration(wait.waited)} for {name_ranks(wait.absent)} in {wait.call}"
