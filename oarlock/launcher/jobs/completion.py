"""The names of jobs that the shell offers when the user presses Tab."""

import contextlib
import re

from oarlock.errors import UsageError
from oarlock.launcher.jobs import registry
from oarlock.records.jobs import all_jobs

# The shell would run or expand parts of any other id, so its job is offered by another name.
_PLAIN = re.compile(r"\w[\w.@+-]*")


def job_names(with_ended: bool) -> list[str]:
    """Return a name for each job, the latest first."""
    named = [(job.job_id, str(job.pid)) for job in registry.running().values()]
    if with_ended:
        with contextlib.suppress(UsageError):
            named[:0] = [(job.latest.job_id, job.key) for job in all_jobs()]
    names = []
    for job_id, other_name in reversed(named):
        if _PLAIN.fullmatch(job_id):
            names.append(job_id)
        else:
            names.append(other_name)
    return list(dict.fromkeys(names))
