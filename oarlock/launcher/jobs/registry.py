"""This user's running jobs, as their agents describe them."""

import functools
import os
import sys

from oarlock.errors import SettingError
from oarlock.launcher.jobs import control
from oarlock.launcher.jobs.status import JobStatus
from oarlock.launcher.requests import GetStacks, GetStatus
from oarlock.rendezvous.protocol import VersionMismatch


def running() -> dict[str, JobStatus]:
    """Return each agent's status by the path of its control socket, the oldest first."""
    jobs = {}
    for path in control.find_agents():
        try:
            status = control.ask(path, GetStatus(), JobStatus, timeout=5)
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
    matches = {path: job for path, job in jobs.items() if name in (None, job.job_id, str(job.pid))}
    # One job may have several agents on this host, and any of them can speak for it.
    if len({job.instance for job in matches.values()}) == 1:
        return next(iter(matches))
    choices = ", ".join(f"{job.job_id} (pid {job.pid})" for job in (matches or jobs).values())
    if not matches:
        raise SettingError(f"there is no job {name}", f"name one of {choices}")
    if name:
        raise SettingError(f"several jobs are called {name}", f"give the pid of one of {choices}")
    raise SettingError("several jobs are running", f"name one of {choices}")


@functools.cache  # `ps --watch` asks every second, and should warn only once.
def _warn_of_other_release(path: str) -> None:
    print(
        f"oarlock: warning: the job in {os.path.dirname(path)} is left out, because another "
        "release of oarlock started it; use that release's command to see it",
        file=sys.stderr,
    )
