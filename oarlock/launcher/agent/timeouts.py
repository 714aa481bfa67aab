"""The limits on a job that neither fails nor ends. The leading agent keeps them for all hosts."""

import time

from oarlock.env.rank_id import name_ranks
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.context import Context
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.ranks.local import LocalRanks
from oarlock.text import duration

_TIMED_OUT = 124  # as from timeout(1)


class Timeouts:
    def __init__(self, context: Context, crew: LocalRanks, peers: Peers) -> None:
        self._context, self._crew, self._peers = context, crew, peers
        self._heard_at = time.monotonic()  # from any other host

    @property
    def first_finish(self) -> float | None:
        return min(filter(None, (self._crew.first_finish, self._peers.first_finish)), default=None)

    def quiet_for(self) -> float:
        streams = (each for r in self._crew.ranks.values() for each in (r.stdout, r.stderr))
        return self._context.loop.clock.since(
            max([self._heard_at, *(s.active_at for s in streams)])
        )

    def time_left(self) -> float | None:
        return min(self._left().values(), default=None) if self._peers.leads else None

    def passed(self) -> Failure | None:
        """Call it when no time is left. Other hosts may turn out to have written something."""
        if self._left().get("stall", 1) <= 0:
            answers: list[list[float]] = []
            self._peers.gather(answers.append, "quiet")
            self._context.loop.run_until(lambda: answers)
            self._heard_at = max([self._heard_at, *(time.monotonic() - s for s in answers[0])])
        kind = next((kind for kind, left in self._left().items() if left <= 0), None)
        if not kind:
            return None
        spec, crew = self._context.spec, self._crew
        stuck = [rank.rank for rank in crew.evidence() if rank.returncode is None]
        if kind == "time-limit":
            summary = f"the job still ran after {duration(spec.timeout or 0)} (--timeout)"
        elif kind == "stall":
            limit = duration(spec.stall_timeout or 0)
            summary = f"no rank wrote anything for {limit} (--stall-timeout)"
        else:
            late = f"{name_ranks(stuck)} still ran {duration(spec.exit_timeout or 0)}"
            summary = f"{late} after the first had finished (--exit-timeout)"
        return Failure(kind, summary, _TIMED_OUT, detail=crew.stacks(stuck), stopped=stuck)

    def _left(self) -> dict[str, float]:
        spec, since, left = self._context.spec, self._context.loop.clock.since, {}
        if spec.timeout:
            left["time-limit"] = spec.timeout - since(self._context.started_at)
        if spec.stall_timeout:
            left["stall"] = spec.stall_timeout - self.quiet_for()
        if spec.exit_timeout and self.first_finish:
            left["exit-timeout"] = spec.exit_timeout - since(self.first_finish)
        return left
