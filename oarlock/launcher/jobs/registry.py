"""This user's running jobs, as their agents describe them."""

from typing import Any

from oarlock.launcher.jobs import control


def running() -> dict[str, dict[str, Any]]:
    """Each job's status by the path of its control socket, the oldest first."""
    answers = ((path, control.ask(path, "status", timeout=5)) for path in control.find_agents())
    return dict(sorted((pair for pair in answers if pair[1]), key=lambda pair: pair[1]["started"]))


def stacks(name: str | None) -> str:
    """`name` is a job's id or its launcher's pid; None stands for the only job."""
    jobs = running()
    if not jobs:
        raise ValueError("you have no running jobs on this host")
    paths = [path for path, job in jobs.items() if name in (None, job["job_id"], str(job["pid"]))]
    if len({jobs[path]["instance"] for path in paths}) != 1:  # a job may have several agents here
        choices = ", ".join(
            f"{jobs[path]['job_id']} (pid {jobs[path]['pid']})" for path in paths or jobs
        )
        if paths and name:
            raise ValueError(f"several jobs are called {name}; give the pid of one of {choices}")
        problem = "several jobs are running" if paths else f"there is no job {name}"
        raise ValueError(f"{problem}; name one of {choices}")
    if not (text := control.ask(paths[0], "stacks")):
        raise ValueError("the job has just ended")
    return str(text)
