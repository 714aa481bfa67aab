"""The faults that any job outlives, if it has restarts left.

Each is a function that does the harm, and returns the `Loss`es that oarlock must report for it.
"""

import contextlib
import shutil
import signal
from collections.abc import Callable
from typing import NamedTuple

import psutil

from soak import starts
from soak.records import Loss


class Fault(NamedTuple):
    name: str
    inject: Callable
    least_restarts: int
    most_restarts: int
    condition: Callable
    can_be_fatal: bool  # It can be a job's last fault.

    def suits(self, trial):
        return trial.attempt + self.most_restarts <= trial.last_attempt and self.condition(trial)


def fault(restarts=1, most=None, only_if=lambda trial: True, can_be_fatal=False):
    """Make a function into a `Fault` that costs a job so many `restarts`, or up to `most`."""

    def declare(function):
        name = function.__name__.replace("_", " ")
        return Fault(name, function, restarts, most or restarts, only_if, can_be_fatal)

    return declare


def is_stepping(trial):
    """Only a job that has got past its start takes orders."""
    return not trial.is_starting


@fault(can_be_fatal=True)
def kill_rank(trial):
    rank, process = trial.any_process()
    number = trial.random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
    process.send_signal(number)
    return [Loss("signal", rank, 128 + number)]


@fault(only_if=is_stepping, can_be_fatal=True)
def raise_error(trial):
    rank, _ = trial.order("raise")
    return [Loss("exception", rank)]


@fault(only_if=is_stepping, can_be_fatal=True)
def exit_with_error(trial):
    rank, _ = trial.order("exit")
    return [Loss("exit", rank, 3)]


@fault(only_if=is_stepping, can_be_fatal=True)
def leave_early(trial):
    rank, _ = trial.order("leave")
    return [Loss("early-exit", rank)]


@fault(only_if=is_stepping, can_be_fatal=True)
def hang_until_timeout(trial):
    """This is for programs that use oarlock's groups, as is the next."""
    rank, _ = trial.order(trial.random.choice(["sleep", "suspend"]))
    return [Loss("timeout", rank)]


@fault(only_if=lambda trial: is_stepping(trial) and trial.size > 2, can_be_fatal=True)
def make_wrong_call(trial):
    rank, _ = trial.order("mismatch")
    return [Loss("mismatch", rank)]


@fault(restarts=0)
def hang_until_warning(trial):
    """This is for a job with a short --warn-after."""
    rank, number = trial.order("late")
    pattern = rf"waited .* for ranks? ([-, \d]+) in .* at \S*order-{number}\.py"
    warning = trial.await_text(pattern)
    assert warning[1] == str(rank), f"rank {rank} hangs, but: {warning[0]}"
    (trial.folder / f"go-on.{number}").touch()
    return []


@fault(restarts=2)
def kill_rank_in_restart(trial):
    (first,) = kill_rank.inject(trial)
    pids = trial.await_pids(lambda pids: pids[first.rank] != trial.pids[first.rank])
    trial.pause(0.05)
    rank = trial.random.choice([rank for rank in pids if pids[rank] != trial.pids[rank]])
    psutil.Process(pids[rank]).kill()
    return [first, Loss("signal", rank, 137)]


@fault(only_if=lambda trial: trial.start is starts.by_hand)
def replace_host(trial):
    """Kill the agent of the host that is not the master, and start a launcher in its place."""
    trial.agent_of(trial.size - 1).kill()
    trial.launchers.pop().finish(137)
    trial.launchers.append(starts.one_by_hand(trial, 1))
    trial.has_lost_output = True
    return [Loss("host-lost", None)]


def _slow_down(trial, process):
    for _ in range(trial.random.randint(1, 4)):
        process.suspend()
        trial.pause(0.2)
        process.resume()
        trial.pause(0.02)
    return []


@fault(restarts=0)
def slow_rank(trial):
    return _slow_down(trial, trial.any_process()[1])


@fault(restarts=0)
def slow_agent(trial):
    return _slow_down(trial, trial.agent_of(trial.any_rank()))


@fault(restarts=0)
def slow_launcher(trial):
    return _slow_down(trial, trial.launcher_of(trial.any_rank())[1])


@fault(restarts=0, only_if=lambda trial: any(trial.sandbox.sockets.glob("oarlock-*")))
def clean_temporary_folder(trial):
    for folder in trial.sandbox.sockets.glob("oarlock-*"):
        shutil.rmtree(folder)
    return []


def kill_if_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(pid).kill()


USUAL = {
    kill_rank: 12,
    raise_error: 6,
    exit_with_error: 3,
    leave_early: 2,
    kill_rank_in_restart: 3,
    replace_host: 3,
    slow_rank: 1.5,
    slow_agent: 1.5,
    slow_launcher: 0.5,
    clean_temporary_folder: 0.5,
}
OF_OWN_GROUPS = {hang_until_timeout: 1.5, make_wrong_call: 3}
