"""What an agent tells `oarlock ps`. It is kept up to date from the agent's events."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from oarlock.launcher import events
from oarlock.launcher.events import Event


class Usage(NamedTuple):
    """What a rank and all of its children use. A field is None where there is nothing to tell."""

    cpu_percent: float | None
    memory_bytes: int | None
    gpu_memory_bytes: int | None


@dataclass(eq=False, repr=False)
class RankStatus:
    """The fields' names are the keys of `oarlock ps --json`."""

    rank: int
    host: str
    pid: int
    state: str = "running"
    returncode: int | None = None
    last_line: str = ""
    collective: str | None = None
    waiting_for: list[int] = field(default_factory=list)
    wait_share: float | None = None
    last_line_age: float | None = None
    usage: Usage | None = None  # This is None until a process on the rank's host has measured it.

    def to_dict(self) -> dict[str, Any]:
        fields = dict(vars(self))
        usage = fields.pop("usage") or Usage(None, None, None)
        return fields | usage._asdict()


class JobStatus(NamedTuple):
    """The fields' names are the keys of `oarlock ps --json`."""

    job_id: str
    instance: str
    pid: int
    host: str
    command: list[str]
    started: float
    attempt: int
    ranks: list[RankStatus]


class StatusTracker:
    """Subscribes to an agent's events, and knows from them the status of this host's ranks."""

    def __init__(self) -> None:
        self._job = JobStatus("", "", 0, "", [], 0.0, 0, [])
        self._ranks: dict[int, RankStatus] = {}  # Each `state` here is the last one announced.
        self._is_suspended = False

    def __call__(self, event: Event) -> None:
        if event.is_remote:
            return
        match event.change:
            case events.JobStarted(job_id, instance, host, pid, command):
                self._job = JobStatus(job_id, instance, pid, host, command, event.time, 0, [])
            case events.AttemptStarted(attempt, job_id, instance):
                self._job = self._job._replace(attempt=attempt, job_id=job_id, instance=instance)
                self._ranks = {}
            case events.RankStarted(_, rank, host, pid):
                self._ranks[rank] = RankStatus(rank, host, pid)
            case events.RankStateChanged(rank, state) if rank in self._ranks:
                is_ending = self._ranks[rank].state in ("stopping", "failed")
                # A victim has failed, but may then survive and wait for the next attempt.
                if state in ("failed", "waiting") or not is_ending:
                    self._ranks[rank].state = state
            case events.RankWaiting(rank, call, waiting_for) if rank in self._ranks:
                self._ranks[rank].collective = call
                self._ranks[rank].waiting_for = waiting_for
            case events.RankExited(_, rank, returncode):
                self._ranks[rank].returncode = returncode
                self._ranks[rank].collective = None
                self._ranks[rank].waiting_for = []
            case events.Suspended(is_suspended):
                self._is_suspended = is_suspended

    def ranks(self) -> list[RankStatus]:
        """Return copies, to which the caller may add what the events do not tell."""
        return [replace(rank, state=self._state_to_show(rank)) for rank in self._ranks.values()]

    def job(self, ranks: list[RankStatus]) -> JobStatus:
        return self._job._replace(ranks=sorted(ranks, key=lambda rank: rank.rank))

    def _state_to_show(self, rank: RankStatus) -> str:
        if rank.state == "failed":
            return "failed"
        if rank.returncode is not None:
            return "exited"
        if self._is_suspended:
            return "suspended"
        if rank.state == "running" and rank.collective is not None:
            return "waiting"
        return rank.state
