"""This user's running jobs, as their agents describe them."""

import functools
import os
import sys

from oarlock.errors import SettingError
from oarlock.launcher.jobs import control
from oarlock.launcher.jobs.status import JobStatus
from oarlock.launcher.requests import GetStacks, GetStatus
from oarlock.rendezvous.protocol import VersionMismatch
from oarlock.text import printable


def running(with_other_hosts: bool = False) -> dict[str, JobStatus]:
    """Return each agent's status by the path of its control socket, the oldest first."""
    jobs = {}
    for path in control.find_agents():
        try:
            # An agent that is not suspended answers this at once, however slow its links are.
            status = control.ask(path, GetStatus(with_other_hosts=False), JobStatus, timeout=5)
            if status is not None and with_other_hosts:
                status = control.ask(path, GetStatus(), JobStatus)
        except VersionMismatch:
            _warn_of_other_release(path)
            continue
        if status is not None:
            jobs[path] = status
    return dict(sorted(jobs.items(), key=lambda item: item[1].started))


def stacks(name: str | None) -> str:
    """Return the merged stacks of a job's ranks."""
    text = control.ask(find(name), GetStacks(), str)
    if not text:
        raise SettingError("the job has just ended")
    return str(text)


def find(name: str | None) -> str:
    """Return the control socket of the job with this id or pid; by default, of the only job."""
    jobs = running()
    if not jobs:
        raise SettingError("you have no running jobs on this host")
    # One job may have several agents on this host, and any of them can speak for it.
    for path in _choose(jobs, name):
        return path
    raise SettingError(f"there is no job {printable(str(name))}", f"name one of {_list(jobs)}")


def agents_called(name: str) -> dict[str, JobStatus]:
    """Return this host's agents of the job with this id or pid, as `running` does."""
    return _choose(running(), name)


def agents_of(instance: str) -> dict[str, JobStatus]:
    return {path: job for path, job in running().items() if job.instance == instance}


def _choose(jobs: dict[str, JobStatus], name: str | None) -> dict[str, JobStatus]:
    """Raises SettingError if more than one job has the name."""
    matches = {path: job for path, job in jobs.items() if name in (None, job.job_id)}
    if not matches:  # An id may be a number, as SLURM's are, and then it comes before a pid.
        matches = {path: job for path, job in jobs.items() if name == str(job.pid)}
    if len({job.instance for job in matches.values()}) <= 1:
        return matches
    if name:
        problem = f"several jobs are called {printable(name)}"
        raise SettingError(problem, f"give the pid of one of {_list(matches)}")
    raise SettingError("several jobs are running", f"name one of {_list(matches)}")


def _list(jobs: dict[str, JobStatus]) -> str:
    return ", ".join(f"{printable(job.job_id)} (pid {job.pid})" for job in jobs.values())


@functools.cache  # `ps --watch` asks every second, and should warn only once.
def _warn_of_other_release(path: str) -> None:
    print(
        f"oarlock: warning: the job in {os.path.dirname(path)} is left out, because another "
        "release of oarlock started it; use that release's command to see it",
        file=sys.stderr,
    )
