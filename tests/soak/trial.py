"""What every trial does: it has a sandbox, counts its faults, and leaves nothing behind."""

import contextlib
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil
import pytest
from harness import NEVER, Sandbox, usual_signals

from oarlock.launcher.base import sockets
from soak import results
from soak.deadline import Deadline, Late
from soak.records import Record

# These are the seconds of a quiet machine in which a fault must be over, and a job have started.
TIME_LIMIT = 30
START_LIMIT = 60


class Trial:
    """A subclass has a method `run`, which raises AssertionError if a promise is broken."""

    def __init__(self, sandbox, result, most_losses):
        self.sandbox = sandbox
        self.folder = sandbox.folder
        self.result = result
        self.most_losses = most_losses
        self.random = random.Random(result.seed)
        self.deadline = Deadline()
        self.record = Record(self)
        self.launchers = []  # These are the harness's `Job`s.
        self.doing = "start"

    def choose(self, weights):
        """Return a random key of a dict of weights."""
        (key,) = self.random.choices(list(weights), list(weights.values()))
        return key

    def has(self, feature, chance=1):
        """Decide whether the trial has a feature, which the summary then counts."""
        if chance < 1 and self.random.random() >= chance:
            return False
        self.result.features.append(feature)
        return True

    def pause(self, longest):
        time.sleep(longest * self.random.random())

    @contextlib.contextmanager
    def fault(self, name, limit=TIME_LIMIT):
        """The block injects a fault and checks its effects. The fault counts if the block ends."""
        self.doing = name
        print(f"{time.time():.3f} {name}", flush=True)
        began = time.monotonic()
        with self.deadline.within(limit):
            yield
        self.result.faults.append((name, round(time.monotonic() - began, 2)))

    def wait_for(self, condition, interval=0.04):
        """Return the condition's first true value. The deadline ends a wait that is in vain."""
        while not (value := condition()):
            self.read_output()
            time.sleep(interval)
        return value

    def read_output(self):
        for launcher in self.launchers:
            launcher.read_waiting()

    def check_nothing_is_left(self):
        self.wait_for(lambda: not self.sandbox.processes(), interval=0.1)
        assert not list(self.sandbox.sockets.glob("oarlock-*")), "socket files were left"


def run(kind, result, most_losses, path):
    """Run one trial in this process, and append its result to a file unless it is stopped."""
    console = os.dup(1)
    began = time.monotonic()
    home = Path(tempfile.mkdtemp(prefix="soak-", dir="/tmp"))
    trial = kind(_move_into_sandbox(home), result, most_losses)
    try:
        trial.run()
    except pytest.skip.Exception as skip:  # This comes from the helpers that tests use too.
        result.skipped = skip.msg
    except (Exception, Late) as error:
        result.violation = _describe(trial, error)
        _keep_files(trial, home, path.with_name(f"seed-{result.seed}"))
        os.write(console, f"seed {result.seed}: {result.violation}\n".encode())
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_all(trial.sandbox)
        shutil.rmtree(home, ignore_errors=True)
    result.seconds = round(time.monotonic() - began, 1)
    results.append(path, result)
    os._exit(0)  # A pool that is stuck must not keep the process.


def _move_into_sandbox(home):
    """Give this process the folder and the variables of a new sandbox, as its jobs have them."""
    os.setsid()  # Ctrl-C must reach the driver only.
    usual_signals()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name in "job", "tmp":
        (home / name).mkdir()
    sandbox = Sandbox(home / "job", home / "tmp", patience=NEVER)
    sandbox.environ["OARLOCK_TOKEN"] = os.urandom(16).hex()
    os.environ.clear()
    os.environ.update(sandbox.environ)
    _hide_other_jobs(sandbox)
    sys.path[:] = map(os.path.abspath, sys.path)
    os.chdir(sandbox.folder)
    log = os.open(home / "trial.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in 1, 2:
        os.dup2(log, stream)
    return sandbox


def _hide_other_jobs(sandbox):
    """Another trial may have suspended its agent, which would hold up this one's commands."""
    find = sockets.find

    def find_own(name):
        return {path for path in find(name) if path.startswith(f"{sandbox.sockets}/")}

    sockets.find = find_own


def _describe(trial, error):
    features = ", ".join(trial.result.features)
    headline = "".join(f"{type(error).__name__}: {error}".splitlines()[:1])[:200]
    text = f"{trial.doing} in {trial.result.kind} ({features}): {headline}\n"
    if trial.deadline.longest_stall > 1:
        text += f"The machine has stalled for {trial.deadline.longest_stall:.1f} s.\n"
    return text + traceback.format_exc()[-3000:]


def _keep_files(trial, home, destination):
    trial.read_output()
    for number, launcher in enumerate(trial.launchers):
        (home / f"launcher-{number}.out").write_text(launcher.out)
        (home / f"launcher-{number}.err").write_text(launcher.err)
    with open(home / "processes", "w") as file:
        for process in trial.sandbox.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                print(process.as_dict(["pid", "ppid", "status", "cmdline"]), file=file)
    # The job may still be changing its files.
    with contextlib.suppress(shutil.Error):
        ignore = shutil.ignore_patterns("tmp", "gate-*")
        shutil.copytree(home, destination, ignore=ignore, dirs_exist_ok=True)


def _kill_all(sandbox):
    while processes := sandbox.processes():
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
