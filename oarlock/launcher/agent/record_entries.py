"""Translates an agent's events into the entries of a record, which docs/records.md lists."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from oarlock import paths
from oarlock.env.settings import FLAGS
from oarlock.launcher import events
from oarlock.launcher.description import JobDescription
from oarlock.launcher.events import Event
from oarlock.launcher.failure.outcome import Failure, Outcome
from oarlock.launcher.jobs import control
from oarlock.records import liveness
from oarlock.records.events import FORMAT, Entry
from oarlock.text import shortened

_KILLED = 137  # This is the exit code of a job whose launcher has died.
_LONGEST_TEXT = 200_000  # A traceback or a notice is cut to about so many characters.


class Translator:
    """Must be given all of a job's events, in order."""

    def __init__(self, job: JobDescription) -> None:
        self._job = job
        self._numbers = itertools.count()
        self._instance = ""
        self._attempt = -1
        self._ranks: dict[int, list[Any]] = {}  # These are the latest attempt's.

    def translate(self, event: Event) -> Entry | None:
        """Return None for an event that records do not keep."""
        match event.change:
            case events.JobStarted() as started:
                self._instance = started.instance
                kind, fields = "start", self._describe_start(started)
            case events.AttemptStarted() as started:
                self._instance = started.instance
                self._enter(started.attempt)
                kind, fields = "attempt", started._asdict()
                del fields["is_leader"]
            case events.RankStarted(attempt, rank, host, pid) as started:
                self._enter(attempt)
                if attempt == self._attempt:
                    self._ranks[rank] = [rank, host, pid, None]
                kind, fields = "rank_started", started._asdict()
            case events.RankExited(attempt, rank, returncode) as exited:
                if attempt == self._attempt and rank in self._ranks:
                    self._ranks[rank][-1] = returncode
                kind, fields = "rank_exited", exited._asdict()
            case events.Notice(text, is_job_wide):
                kind, fields = "notice", {"text": _shortened(text), "is_job_wide": is_job_wide}
            case events.Restarting() as restarting:
                failure = _describe_failure(restarting.failure)
                kind = "restart"
                fields = restarting._asdict() | {"attempt": self._attempt, "failure": failure}
                del fields["shares_state"]
            case events.Recovered() as recovered:
                kind, fields = "recovered", recovered._asdict()
            case events.JobEnded(outcome):
                kind, fields = "end", self._describe_end(outcome)
            case _:
                return None
        return {"event": kind, "number": next(self._numbers), "time": event.time, **fields}

    def _enter(self, attempt: int) -> None:
        """News of a rank on another host may come before its attempt's, or after the next one's."""
        if attempt > self._attempt:
            self._attempt = attempt
            self._ranks = {}

    def _describe_start(self, started: events.JobStarted) -> Entry:
        return {
            "format": FORMAT,
            **started._asdict(),
            "command": without_variables(started.command),
            "options": [[name, _without_secrets(name, text)] for name, text in self._job.flags],
            "folder": paths.working_folder(),
            "agent": liveness.describe_this_agent(control.socket_path(self._job.folder)),
        }

    def _describe_end(self, outcome: Outcome) -> Entry:
        fields = {
            "job_id": outcome.job_id,
            "instance": self._instance,
            "status": outcome.status,
            "exit_code": outcome.exit_code,
            "attempts": outcome.attempts,
            "failure": _describe_failure(outcome.failure),
            "stragglers": outcome.stragglers,
            "ranks": sorted(self._ranks.values()),
        }
        if outcome.status == "stopped" and outcome.exit_code == _KILLED:
            fields |= {"status": "lost", "exit_code": None}
        if self._attempt >= 0:
            fields["attempt"] = self._attempt
        return fields


def without_variables(command: Sequence[str]) -> list[str]:
    """Take the values out of a command such as `env KEY=secret python train.py`."""
    words = list(command)
    if words and os.path.basename(words[0]) == "env":
        return list(map(_without_value, words))
    return words


def _without_secrets(name: str, text: str) -> str:
    """Return what a record keeps of an option's text."""
    setting = FLAGS[name].setting
    if setting == "env":  # That is also mpirun's -x.
        return _without_value(text)
    if setting == "ssh" and len(words := text.split()) > 1:  # It may be `sshpass -p secret ssh`.
        return f"{_without_value(words[0])} ..."
    return text


def _without_value(word: str) -> str:
    name, equals, _ = word.partition("=")
    if equals and name.isidentifier():
        return f"{name}=..."
    return word


def _describe_failure(failure: Failure | None) -> dict[str, Any] | None:
    if failure is None:
        return None
    texts = {"summary": _shortened(failure.summary), "detail": _shortened(failure.detail)}
    return vars(failure) | texts


def _shortened(text: str) -> str:
    return shortened(text, _LONGEST_TEXT)
