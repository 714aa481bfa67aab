"""The faults that end a job. Each is a function that does the harm, and returns an `Expected`."""

import contextlib
import resource
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from soak import starts
from soak.faults import is_stepping
from soak.records import JOB_ID, Loss


@dataclass
class Expected:
    status: str | None  # This is the record's, or None if the record only has to open.
    code: int  # The record and the launchers have this exit code.
    loss: Loss | None = None
    special_codes: dict = field(default_factory=dict)  # These are for launchers that differ.
    was_a_fault: bool = True


class Ending(NamedTuple):
    name: str
    inject: Callable
    suits: Callable


def ending(only_if=lambda trial: True):
    def declare(function):
        return Ending(function.__name__.replace("_", " "), function, only_if)

    return declare


def with_no_restart_left(fault):
    def inject(trial):
        (loss,) = fault.inject(trial)
        return Expected("failed", loss.exit_code, loss)

    return Ending(fault.name, inject, fault.condition)


@ending()
def succeed(trial):
    (trial.folder / "enough").touch()
    return Expected("succeeded", 0, was_a_fault=False)


@ending()
def interrupt_launcher(trial):
    launcher, process = trial.launcher_of(trial.any_rank())
    if trial.start is starts.spawn:
        process.send_signal(signal.SIGINT)
        return Expected("stopped", 130, special_codes={launcher: -signal.SIGINT})
    number = trial.random.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
    process.send_signal(number)
    return Expected("stopped", 128 + number)


@ending(only_if=lambda trial: trial.start is not starts.spawn)
def stop_command(trial):
    trial.record.command("stop", JOB_ID)
    return Expected("stopped", 143)


@ending()
def kill_launcher(trial):
    """The agent outlives this, and stops the ranks."""
    launcher, process = trial.launcher_of(trial.any_rank())
    process.kill()
    trial.has_lost_output = True
    expected = Expected("lost", 137, special_codes={launcher: -signal.SIGKILL})
    if len(trial.launchers) > 1:  # To the others, this is a lost host.
        expected.status, expected.code = None, 1
    return expected


@ending()
def kill_agent(trial):
    rank = trial.any_rank()
    launcher, _ = trial.launcher_of(rank)
    trial.agent_of(rank).kill()
    trial.has_lost_output = True
    if trial.hosts == 1 and trial.start is starts.spawn:
        return Expected("lost", 1)
    if trial.hosts == 1:
        return Expected("lost", 137)
    expected = Expected("failed", 1, Loss("host-lost", None))
    if not trial.is_remote:
        expected.special_codes[launcher] = 137
    return expected


@ending(only_if=lambda trial: trial.hosts > 1 and is_stepping(trial))
def freeze_host(trial):
    """Suspend an agent until the other hosts have given up on it."""
    agent = trial.agent_of(trial.size - 1)
    agent.suspend()
    trial.wait_for((trial.folder / "logs" / "outcome.json").exists)
    with contextlib.suppress(psutil.NoSuchProcess):  # A remote launcher may have ended it.
        agent.resume()
    trial.has_lost_output = True
    return Expected("failed", 1, Loss("host-lost", None))


@ending(only_if=lambda trial: trial.launchers and is_stepping(trial))
def fill_disk(trial):
    """Make every write to a file fail in an agent. The job must still succeed."""
    rank = trial.any_rank()
    resource.prlimit(trial.agent_of(rank).pid, resource.RLIMIT_FSIZE, (0, 0))
    trial.launcher_of(rank)[0].expect("the job goes on, but its logs are incomplete")
    trial.await_steps()
    succeed.inject(trial)
    return Expected(None, 0)


@ending(only_if=lambda trial: trial.start in (starts.launch, starts.by_hand))
def close_console(trial):
    """Stop reading the launcher's output, as `head` does at the end of a pipeline."""
    launcher, _ = trial.launcher_of(trial.any_rank())
    del launcher.pipes[launcher.process.stdout]
    launcher.process.stdout.close()
    return Expected("stopped", 128 + signal.SIGPIPE)


USUAL = {
    succeed: 1,
    interrupt_launcher: 3,
    stop_command: 2,
    kill_launcher: 3,
    kill_agent: 3,
    freeze_host: 2,
    fill_disk: 2,
    close_console: 2,
}
