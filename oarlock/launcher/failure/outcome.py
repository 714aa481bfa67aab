"""How a job ended. These classes are also the layout of outcome.json."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FORMAT = 1
# These kinds of failure are the job's timeouts. timeout(1) exits with the same code.
HANGS = ("time-limit", "stall", "exit-timeout", "collective-timeout")
TIMED_OUT = 124


@dataclass(eq=False, repr=False)
class Failure:
    """What went wrong in one attempt."""

    kind: str  # docs/failures.md lists the kinds.
    summary: str  # This is one sentence.
    exit_code: int
    attempt: int = 0
    rank: int | None = None  # This is the culprit, or None where no one rank is at fault.
    host: str | None = None
    pid: int | None = None
    log: str | None = None
    detail: str = ""  # This holds a traceback, stacks, or the last lines of stderr.
    call: str | None = None  # This is the collective that other ranks were waiting in.
    victims: list[int] = field(default_factory=list)  # They failed only because of the culprit.
    also_failed: list[int] = field(default_factory=list)  # They had reasons of their own.
    stopped: list[int] = field(default_factory=list)  # oarlock stopped these.


class Straggler(NamedTuple):
    """A rank that has kept the others waiting again and again."""

    rank: int
    cost: float  # The job has lost so many seconds by that.
    seconds: float  # Its calls were watched for so long.


Status = Literal["succeeded", "failed", "stopped"]


class Outcome(NamedTuple):
    job_id: str
    status: Status
    exit_code: int
    attempts: int
    returncodes: list[int | None]  # These are the last attempt's: its ranks', then its servers'.
    failure: Failure | None
    earlier_failures: list[Failure]
    stragglers: list[int]

    def to_json(self, about_job: dict[str, object]) -> str:
        """`about_job` has the further keys of outcome.json, such as the command."""
        fields: dict[str, Any] = {"format": FORMAT, **self._asdict(), **about_job}
        return json.dumps(fields, indent=2, default=vars) + "\n"
