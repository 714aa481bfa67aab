"""The timeouts on a job that neither fails nor ends. The leader keeps them for all hosts."""

from collections.abc import Callable
from typing import Literal

from oarlock.env.rank_id import name_ranks
from oarlock.env.spec import Spec
from oarlock.launcher.base.clock import Clock
from oarlock.launcher.failure.outcome import TIMED_OUT, Failure
from oarlock.text import duration

Kind = Literal["time-limit", "stall", "exit-timeout"]


class Timeouts:
    """The two functions say when a rank last wrote anything, and when the first one finished."""

    def __init__(
        self,
        spec: Spec,
        clock: Clock,
        job_started_at: float,
        last_output_at: Callable[[], float],
        first_finish: Callable[[], float | None],
    ) -> None:
        self._spec = spec
        self._clock = clock
        self._job_started_at = job_started_at
        self._last_output_at = last_output_at
        self._first_finish = first_finish
        self._other_activity_at = clock.now()

    def note_activity(self, when: float) -> None:
        """Count a sign of life that is not this host's output, such as another host's."""
        self._other_activity_at = max(self._other_activity_at, when)

    def quiet_for(self) -> float:
        return self._clock.since(max(self._other_activity_at, self._last_output_at()))

    def time_left(self) -> float | None:
        """Return the seconds until the nearest timeout, or None if there is none."""
        return min(self._left().values(), default=None)

    def expired(self) -> Kind | None:
        for kind, left in self._left().items():
            if left <= 0:
                return kind
        return None

    def describe(self, kind: Kind, stuck: list[int], stacks: str) -> Failure:
        """Describe a timeout that has expired while the `stuck` ranks still ran."""
        spec = self._spec
        if kind == "time-limit":
            summary = f"the job still ran after {duration(spec.timeout or 0)} (--timeout)"
        elif kind == "stall":
            limit = duration(spec.stall_timeout or 0)
            summary = f"no rank wrote anything for {limit} (--stall-timeout)"
        else:
            late = f"{name_ranks(stuck)} still ran {duration(spec.exit_timeout or 0)}"
            summary = f"{late} after the first had finished (--exit-timeout)"
        return Failure(kind, summary, TIMED_OUT, detail=stacks, stopped=stuck)

    def _left(self) -> dict[Kind, float]:
        spec = self._spec
        left: dict[Kind, float] = {}
        if spec.timeout:
            left["time-limit"] = spec.timeout - self._clock.since(self._job_started_at)
        if spec.stall_timeout:
            left["stall"] = spec.stall_timeout - self.quiet_for()
        first_finish = self._first_finish()
        if spec.exit_timeout and first_finish is not None:
            left["exit-timeout"] = spec.exit_timeout - self._clock.since(first_finish)
        return left
