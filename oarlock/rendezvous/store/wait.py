"""How any wait for other ranks escalates: a report to the agent, a warning, and then an error."""

import sys
import time
from collections.abc import Sequence

from oarlock import interrupts
from oarlock.env.rank_id import name_rank, name_ranks
from oarlock.errors import CollectiveTimeout, PeerLost
from oarlock.rendezvous.store.connection import ClientSocket
from oarlock.rendezvous.store.messages import WARN_AFTER, RankExit, Waiting, WaitState
from oarlock.text import duration

DEFAULT_TIMEOUT = 1800.0
_REPORT_AFTER = 0.5
_LONGEST_PAUSE = 5.0  # The agent acts on its own limits only when a rank reports.


class Wait:
    """One call's wait for other ranks.

    The agent keeps the time and prints the warning, because it knows when the job was suspended
    or in a debugger. Without an agent, the wait does both itself.
    """

    # This is the latest timeout or mismatch in this process. A pool reads whose fault it was.
    last_error: Waiting | None = None

    def __init__(self, socket: ClientSocket | None, call: str, timeout: float) -> None:
        self._agent = None
        if socket is not None and socket.has_agent:
            self._agent = socket
        self._call = call
        self._timeout = timeout
        self._warn_after = min(WARN_AFTER, timeout / 2)
        self._since = time.monotonic()
        self._next_check = self._since + min(_REPORT_AFTER, self._warn_after)
        self._reported_as_slow = False
        self._warned = False

    def until_check(self) -> float:
        """Return how many seconds the caller may wait before it must call `check`."""
        return max(0.0, self._next_check - time.monotonic())

    def until_delivery(self) -> float:
        """Do what `until_check` does, for a caller that must also deliver deferred signals."""
        return min(self.until_check(), interrupts.DELIVERY_INTERVAL)

    def is_due(self) -> bool:
        """Say whether the caller must call `check` now."""
        return time.monotonic() >= self._next_check

    def check(self, missing: Sequence[int], problem: str = "") -> None:
        """Report the ranks that are missing, and raise CollectiveTimeout at the deadline."""
        waited = self.report("slow", missing)
        if waited >= self._timeout:
            self.report("timeout", missing)
            problem = problem or f"{name_ranks(missing)} did not arrive"
            error = CollectiveTimeout(f"{self._call} timed out after {duration(waited)}: {problem}")
            error._absent = tuple(missing)
            raise error
        if missing and waited >= self._warn_after and not self._agent and not self._warned:
            self._warned = True
            late = f"waited {duration(waited)} for {name_ranks(missing)}"
            print(f"oarlock: warning: {self._call} has {late}", file=sys.stderr, flush=True)
        if waited < self._warn_after:
            until_next_stage = self._warn_after - waited
        else:
            until_next_stage = self._timeout - waited
        # Who is missing can change, so the wait also looks again now and then, ever less often.
        pause = min(max(until_next_stage, 0.05), max(1, waited / 4), _LONGEST_PAUSE)
        self._next_check = time.monotonic() + pause

    def lost(self, exits: Sequence[RankExit]) -> PeerLost:
        """Report that the call cannot finish without these ranks, and return the error to raise."""
        self.report("lost", [exit.rank for exit in exits])
        first, *others = exits
        message = f"{self._call} cannot finish: {name_rank(first.rank)} {first.how}"
        if others:
            message += f" (also gone: {name_ranks(exit.rank for exit in others)})"
        return PeerLost(message)

    def done(self) -> None:
        """Report that the wait is over. This often follows an error, so it awaits no answer."""
        if self._agent is not None and self._reported_as_slow:
            self._reported_as_slow = False
            self._agent.notify(Waiting("done", self._call, [], self._since, self._warn_after))

    def report(self, state: WaitState, ranks: Sequence[int]) -> float:
        """Tell the agent how the wait stands, and return for how many seconds it has lasted."""
        if self._agent is None:
            return time.monotonic() - self._since
        self._reported_as_slow = state == "slow"
        report = Waiting(state, self._call, list(ranks), self._since, self._warn_after)
        if state in ("timeout", "mismatch"):
            Wait.last_error = report
        return float(self._agent.ask(report, float))


def check_timeout(timeout: float) -> float:
    """Return a timeout in seconds, from a number or a timedelta."""
    seconds = timeout
    if hasattr(timeout, "total_seconds"):
        seconds = timeout.total_seconds()
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return float(seconds)
