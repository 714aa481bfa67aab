"""Stops a job, or waits for its end, from another process."""

import contextlib
import signal
import time

from oarlock import linux
from oarlock.errors import SettingError
from oarlock.launcher.base import sockets, tree
from oarlock.launcher.jobs import control, registry
from oarlock.launcher.jobs.status import JobStatus
from oarlock.launcher.requests import AwaitEnd, EndJob
from oarlock.records import jobs as records
from oarlock.records.events import Entry
from oarlock.records.jobs import RecordedJob
from oarlock.text import printable

LOST = 128 + signal.SIGKILL  # A lost job has no exit code, so `wait` gives that of a killed one.

# Neither a record nor a process that is not our child sends an event. These are in seconds.
_RECORD_INTERVAL = 0.5
_PROCESS_INTERVAL = 0.005


def stop(name: str) -> bool:
    """Stop a job as SIGTERM does, and wait until it is gone. Return False if it had ended."""
    agents = registry.agents_called(name)
    if not agents:
        job = _find_record(name)
        agents = registry.agents_of(job.latest.instance)
        if not agents and job.latest.status == "running":
            raise _out_of_reach(name, job.latest.start)
    for path, status in agents.items():
        control.ask(path, EndJob(), None)
        _await_launcher(path, status)
    return bool(agents)


def _out_of_reach(name: str, start: Entry) -> SettingError:
    agent, here = start["agent"], linux.this_machine()
    if (agent["boot"], agent["pid_namespace"]) == (here.boot, here.pid_namespace):
        return SettingError(
            f"the launcher of job {printable(name)} does not answer",
            f"if it is suspended, run kill -CONT {agent['pid']}; "
            f"to end the job at once, run kill -KILL {agent['pid']}",
        )
    return SettingError(
        f"job {printable(name)} runs on {printable(start['host'])}, where its launcher cannot be "
        "reached from here",
        "run oarlock stop there",
    )


def wait(name: str) -> tuple[int, RecordedJob | None]:
    """Wait until a job is gone. Return its exit code, and its record if it has one."""
    agents = registry.agents_called(name)
    if not agents:
        job = _await_record(_find_record(name))
        if job.latest.exit_code is None:
            return LOST, job
        return job.latest.exit_code, job
    codes = [_await_launcher(path, status) for path, status in agents.items()]
    pids = {status.pid for status in agents.values()}
    started = min(status.started for status in agents.values())
    for job in reversed(records.all_jobs()):
        if job.start["pid"] in pids and job.start["time"] == started:
            if job.latest.exit_code is not None:  # The job may have ended before it was asked.
                return job.latest.exit_code, job
            return _first_known(codes), job
    return _first_known(codes), None


def _first_known(codes: list[int | None]) -> int:
    return next((code for code in codes if code is not None), LOST)


def _find_record(name: str) -> RecordedJob:
    return records.find(name, also_known=[job.job_id for job in registry.running().values()])


def _await_record(job: RecordedJob) -> RecordedJob:
    while job.latest.status == "running":
        time.sleep(_RECORD_INTERVAL)
        job = job.reopened()
    return job


def _await_launcher(path: str, status: JobStatus) -> int | None:
    """Return once an agent and its keeper have exited, with the job's exit code if they told it."""
    agent = sockets.connect(path)
    if agent is None:
        return None
    with agent, contextlib.suppress(ConnectionError):
        keeper_started = None
        if linux.peer_of(agent)[0]:  # Otherwise its pids are those of another container.
            keeper_started = linux.start_of(status.pid)
        code: int | None = control.ask(path, AwaitEnd(), int, timeout=None)
        agent.setblocking(True)
        agent.recv(1)  # We have asked nothing on this connection, so it only ends with the agent.
    # If the agent was killed, the keeper is now ending the ranks. A suspended one never exits.
    deadline = time.monotonic() + tree.PATIENCE + 1
    while keeper_started is not None and linux.start_of(status.pid) == keeper_started:
        if time.monotonic() > deadline:
            break
        time.sleep(_PROCESS_INTERVAL)
    return code
