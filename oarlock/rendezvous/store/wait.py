"""How any wait for other ranks escalates: a note to the agent, a warning, then an error."""

import sys
import time
from collections.abc import Sequence

from oarlock.env.rank_id import name_rank, name_ranks
from oarlock.errors import CollectiveTimeout, PeerLost
from oarlock.rendezvous.protocol import RankExit, Waiting
from oarlock.rendezvous.store.connection import ClientSocket
from oarlock.text import duration

DEFAULT_TIMEOUT = 1800.0
_NOTE_AFTER = 0.5
_WARN_AFTER = 60.0


class Wait:
    """The agent keeps the time, as it knows when the job was suspended or in a debugger.

    Without an agent, the wait keeps its own.
    """

    def __init__(self, line: ClientSocket | None, call: str, timeout: float) -> None:
        self._line = line
        self._call = call
        self._timeout = timeout
        self._warn_after = min(_WARN_AFTER, timeout / 2)
        self._since = time.monotonic()
        self._due = self._since + min(_NOTE_AFTER, self._warn_after)
        self._noted = self._warned = False

    def until_check(self) -> float:
        return max(0.0, self._due - time.monotonic())

    def check(self, missing: Sequence[int], problem: str = "") -> None:
        """Call this when `until_check` reaches 0. Raises CollectiveTimeout at the deadline."""
        waited = self.report("slow", missing)
        if waited >= self._timeout:
            self.report("timeout", missing)
            problem = problem or f"{name_ranks(missing)} did not arrive"
            raise CollectiveTimeout(f"{self._call} timed out after {duration(waited)}: {problem}")
        has_agent = self._line and self._line.has_agent
        if missing and waited >= self._warn_after and not (has_agent or self._warned):
            self._warned = True
            late = f"waited {duration(waited)} for {name_ranks(missing)}"
            print(f"oarlock: warning: {self._call} has {late}", file=sys.stderr, flush=True)
        step = self._warn_after if waited < self._warn_after else self._timeout
        # Look again now and then, because who is missing can change.
        self._due = time.monotonic() + min(max(step - waited, 0.05), max(1, waited / 4))

    def lost(self, departures: Sequence[RankExit]) -> PeerLost:
        self.report("lost", [left.rank for left in departures])
        first, *others = departures
        also = f" (also gone: {name_ranks(left.rank for left in others)})" if others else ""
        return PeerLost(f"{self._call} cannot finish: {name_rank(first.rank)} {first.how}{also}")

    def done(self) -> None:
        if self._noted:
            self.report("done", [])

    def report(self, state: str, ranks: Sequence[int]) -> float:
        if not (self._line and self._line.has_agent):
            return time.monotonic() - self._since
        self._noted = state == "slow"
        note = Waiting(state, self._call, list(ranks), self._since, self._warn_after)
        return float(self._line.ask("report", *note))


def check_timeout(timeout: float) -> float:
    """A timeout in seconds, from a number or a timedelta."""
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return float(seconds)
