"""Remembers an attempt's mismatches: which are news, and which may explain a hang or a failure."""

from collections.abc import Iterable

from oarlock.launcher.base.clock import Clock
from oarlock.launcher.failure.mismatch import Mismatch
from oarlock.launcher.watching.mismatches import Disagreement, MismatchFinder, describe
from oarlock.launcher.watching.table import Call

_TIME_TO_ARRIVE = 2.0  # A mismatch waits so long for the ranks that may decide who is right.
_MOST_WARNINGS = 5
_MOST_REMEMBERED = 2000


class MismatchLog:
    def __init__(self, clock: Clock) -> None:
        self.places: dict[tuple[int, str, int], str] = {}  # These are by rank, group and number.
        self._clock = clock
        self._finder = MismatchFinder()
        self._patterns_shown: set[frozenset[tuple[str, str]]] = set()
        self._undecided_since: float | None = None
        # A rank that has skipped a call gets the later ones wrong too. So each call with a mismatch
        # has the first mismatch of its unbroken series, and so has a group that is out of step.
        self._causes: dict[tuple[str, int], Disagreement] = {}
        self._out_of_step: dict[str, Disagreement] = {}

    @property
    def is_undecided(self) -> bool:
        """Ranks differ in a call, and others that may soon arrive could tell who is right."""
        since = self._undecided_since
        return since is not None and self._clock.now() - since < _TIME_TO_ARRIVE

    def check(self, settled: Iterable[Call], open_calls: Iterable[Call]) -> list[Disagreement]:
        """Return the mismatches that the user has not heard of."""
        found = [self._finder.check(call, is_settled=True) for call in settled]
        in_open_calls = [self._finder.check(call, is_settled=False) for call in open_calls]
        if not any(in_open_calls):
            self._undecided_since = None
        elif self._undecided_since is None:
            self._undecided_since = self._clock.now()
        if not self.is_undecided:
            found += in_open_calls

        news = []
        for each in filter(None, found):
            group = each.call.group
            is_new = each.pattern not in self._patterns_shown and group not in self._out_of_step
            if is_new and len(self._patterns_shown) < _MOST_WARNINGS:
                self._patterns_shown.add(each.pattern)
                news.append(each)
            self._note_cause(each)
        return news

    def describe(self, found: Disagreement) -> Mismatch:
        return describe(found, self.places)

    def among(self, calls: Iterable[tuple[str, int]]) -> Mismatch | None:
        """Return a mismatch of one of these calls, which are given by group and number."""
        for group, number in calls:
            cause = self._out_of_step.get(group) or self._causes.get((group, number))
            if cause and cause.call.number <= number:
                return self.describe(cause)
        return None

    def _note_cause(self, found: Disagreement) -> None:
        group, number = found.call.group, found.call.number
        cause = self._causes.get((group, number - 1), found)
        self._causes[group, number] = cause
        if found.is_out_of_step:
            self._out_of_step.setdefault(group, cause)
        if len(self._causes) > _MOST_REMEMBERED:
            del self._causes[next(iter(self._causes))]
