"""How a job ended. This is also the layout of outcome.json."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FORMAT = 1
HANGS = ("time-limit", "stall", "exit-timeout")  # kinds of failure


@dataclass(eq=False, repr=False)
class Failure:
    kind: str  # docs/failures.md lists them
    summary: str  # one sentence
    exit_code: int
    attempt: int = 0
    rank: int | None = None  # None where no one rank is at fault
    host: str | None = None
    pid: int | None = None
    log: str | None = None
    detail: str = ""  # a traceback, stacks, or the last lines of stderr
    call: str | None = None  # the collective that others were waiting in
    victims: list[int] = field(default_factory=list)  # failed only because of it
    also_failed: list[int] = field(default_factory=list)  # for reasons of their own
    stopped: list[int] = field(default_factory=list)  # by oarlock


class Decision(NamedTuple):
    """On one attempt."""

    failure: Failure | None
    again: bool
    restarts: int  # of the job's budget, with the one that may follow
    regroup: str  # why it was stopped without a failure, if it was
    returncodes: list[int | None]

    def to_plain(self) -> list[Any]:
        return [self.failure and vars(self.failure), *self[1:]]

    @classmethod
    def from_plain(cls, fields: list[Any]) -> "Decision":
        return cls(fields[0] and Failure(**fields[0]), *fields[1:])


class Outcome(NamedTuple):
    job_id: str
    status: str  # succeeded, failed or stopped
    exit_code: int
    attempts: int
    returncodes: list[int | None]  # in the last attempt: the ranks', then the servers'
    failure: Failure | None
    earlier_failures: list[Failure]

    def to_plain(self) -> dict[str, Any]:
        return self._asdict() | {
            "failure": self.failure and vars(self.failure),
            "earlier_failures": list(map(vars, self.earlier_failures)),
        }

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **self.to_plain()}, indent=2) + "\n"
