"""Puts a job's attempts and ranks together from the events in its records."""

from dataclasses import dataclass, field
from typing import Any

from oarlock.records.events import Entry


@dataclass
class RankRun:
    """One rank's process in one attempt. The fields' names are keys of `oarlock report --json`."""

    rank: int
    host: str
    pid: int
    started: float
    ended: float | None = None
    returncode: int | None = None
    is_kept: bool = False  # The process has survived the attempt before.


@dataclass
class Attempt:
    """The fields' names are keys of `oarlock report --json`."""

    attempt: int
    started: float
    ended: float | None = None
    hosts: list[str] = field(default_factory=list)
    size: int = 0  # This counts the ranks of all hosts, whether or not they were recorded.
    failure: dict[str, Any] | None = None  # This is as in outcome.json.
    regroup: str = ""  # Without a failure, this says why the hosts changed.
    kept: list[int] = field(default_factory=list)  # These ranks went on in the next attempt.
    fallback: str = ""  # This says why none did, if the job used `recover`.
    # If ranks have survived the attempt before, this has the recovery's `step` and `seconds`.
    recovery: dict[str, Any] | None = None
    ranks: dict[int, RankRun] = field(default_factory=dict)


class History:
    """Takes events in any order, from one record or from those of several hosts."""

    def __init__(self) -> None:
        self._attempts: dict[int, Attempt] = {}

    @property
    def attempts(self) -> list[Attempt]:
        return [self._attempts[number] for number in sorted(self._attempts)]

    def add(self, entry: Entry) -> None:
        if "attempt" not in entry:
            return
        number = entry["attempt"]
        when = entry["time"]
        if number not in self._attempts:
            self._attempts[number] = Attempt(number, when)
        attempt = self._attempts[number]
        attempt.started = min(attempt.started, when)
        match entry["event"]:
            case "attempt":
                attempt.hosts = entry["hosts"]
                attempt.size = entry["size"]
            case "rank_started":
                run = RankRun(entry["rank"], entry["host"], entry["pid"], when)
                run.is_kept = entry["is_kept"]
                attempt.ranks[run.rank] = run
            case "recovered":
                attempt.recovery = {"step": entry["step"], "seconds": entry["seconds"]}
            case "rank_exited" if entry["rank"] in attempt.ranks:
                attempt.ranks[entry["rank"]].ended = when
                attempt.ranks[entry["rank"]].returncode = entry["returncode"]
            case "restart" | "end":
                attempt.ended = max(attempt.ended or when, when)
                attempt.failure = attempt.failure or entry["failure"]
                if entry["event"] == "restart":
                    attempt.regroup = attempt.regroup or entry["regroup"]
                    attempt.kept = attempt.kept or entry["kept"]
                    attempt.fallback = attempt.fallback or entry["fallback"]
