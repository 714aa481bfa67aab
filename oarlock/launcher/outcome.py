"""How a job ended. This is also the layout of outcome.json."""

from dataclasses import dataclass, field
from typing import NamedTuple

FORMAT = 1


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


class Outcome(NamedTuple):
    job_id: str
    status: str  # succeeded, failed or stopped
    exit_code: int
    attempts: int
    returncodes: list[int | None]  # by rank, in the last attempt; minus the number of a signal
    failure: Failure | None
    earlier_failures: list[Failure]

    def to_json(self) -> str:
        import json

        return json.dumps({"format": FORMAT, **self._asdict()}, indent=2, default=vars) + "\n"
