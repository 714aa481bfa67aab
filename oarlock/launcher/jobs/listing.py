"""Lists this user's jobs in the form that `oarlock ps --json` prints."""

import time
from typing import Any

from oarlock.launcher.jobs import registry
from oarlock.launcher.jobs.status import RankStatus
from oarlock.launcher.jobs.usage import Meter
from oarlock.records.jobs import RecordedJob, all_jobs

_FIRST_INTERVAL = 0.2

# docs/watching.md lists the keys.
Listed = dict[str, Any]


class Lister:
    """Keep one for repeated lists, because CPU use is measured from one list to the next."""

    def __init__(self) -> None:
        self._meter = Meter()
        self._has_measured = False

    def running(self) -> list[Listed]:
        """Return the jobs that have a launcher on this host, as those launchers describe them."""
        if not self._has_measured and self._ask_agents():
            time.sleep(_FIRST_INTERVAL)
        return self._ask_agents()

    def all(self) -> list[Listed]:
        """Return those jobs and all recorded ones, the oldest first."""
        unknown = {"record": None, "folder": None, "ended": None, "cause": ""}
        running = {job["instance"]: job | unknown for job in self.running()}
        others = []
        for recorded in all_jobs():
            job = running.get(recorded.latest.instance)
            if job and recorded.latest.status == "running":
                job |= {"record": recorded.key, "folder": recorded.start["folder"]}
            else:
                running.pop(recorded.latest.instance, None)  # It has ended since it was asked.
                others.append(_describe(recorded))
        return sorted([*others, *running.values()], key=lambda job: job["started"])

    def _ask_agents(self) -> list[Listed]:
        # A job may have several agents on this host. It is listed once, with all their pids.
        jobs = {}
        pids: dict[str, list[int]] = {}
        for job in registry.running(with_other_hosts=True).values():
            if job.instance not in jobs:
                jobs[job.instance] = job
                pids[job.instance] = []
            pids[job.instance].append(job.pid)
        # The agents on other hosts have measured their own ranks.
        ranks = [rank for job in jobs.values() for rank in job.ranks if rank.usage is None]
        self._meter.measure(ranks)
        self._has_measured = bool(ranks)
        listed = []
        for job in jobs.values():
            fields = job._asdict()
            fields["ranks"] = [rank.to_dict() for rank in job.ranks]
            fields["pids"] = pids[job.instance]
            listed.append(fields | {"status": "running", "exit_code": None})
        return listed


def _describe(job: RecordedJob) -> Listed:
    start, latest = job.start, job.latest
    ranks = []
    for record in job.records:
        if record.attempts == latest.attempts:
            ranks += record.ranks
    return {
        "job_id": latest.job_id,
        "instance": latest.instance,
        "pid": start["pid"],
        "host": start["host"],
        "command": start["command"],
        "started": start["time"],
        "attempt": max(latest.attempts - 1, 0),
        "ranks": [_describe_rank(job, *rank) for rank in sorted(ranks)],
        "pids": [],
        "status": latest.status,
        "exit_code": latest.exit_code,
        "ended": latest.ended,
        "cause": job.cause,
        "record": job.key,
        "folder": start["folder"],
    }


def _describe_rank(
    job: RecordedJob, rank: int, host: str, pid: int, returncode: int | None
) -> Listed:
    failure = job.latest.failure
    if failure and failure["rank"] == rank:
        state = "failed"
    elif returncode is None and job.latest.status == "running":
        state = "running"
    else:
        state = "exited"
    return RankStatus(rank, host, pid, state, returncode).to_dict()
