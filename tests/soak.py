"""The soak breaks jobs at random moments, and checks that oarlock keeps its promises each time.

Each trial starts a job and injects one fault. The job must then end in time, blame the right rank,
exit with the right code, leave no process or socket, compute no wrong value, and have a checkpoint
that loads. As root, further trials run a job on three hosts and harm the network between them.
After the trials, one long job on each backend checks for leaks.

A seed decides the job, the fault and its delay. The machine's timing decides the rest, so it may
take several tries to reproduce a violation with `soak.py --seed N --faults 1`.
"""

import argparse
import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import networks
import psutil
from harness import OARLOCK, PATIENCE, ROOT, Sandbox, wait_until
from namespaces import NODES, PATH

from oarlock import train
from oarlock.launcher.jobs import control
from oarlock.launcher.jobs.status import JobStatus
from oarlock.launcher.requests import GetStatus

# The ranks run this program. It repeats collectives and saves checkpoints until gate "a" opens.
PROGRAM = ROOT / "tests" / "ranks" / "mixed.py"

# This script starts a program's function with `oarlock.spawn`.
SPAWNER = """
    import {module}, oarlock
    try:
        oarlock.spawn({module}.{function}, {arguments}, {size}, log_dir="logs", **{options})
    except oarlock.RankFailed as error:
        sys.exit(error.exit_code)
"""

# A job must end within this many seconds of its fault, even on a busy machine.
TIME_LIMIT = 25

# These are the ways to start a job. The last two simulate two hosts: "agents" runs a launcher for
# each host, and "remote launcher" runs one launcher that starts both agents through a fake ssh.
START_METHODS = "launch", "preload", "spawn", "agents", "remote launcher"


class ExitCodes(NamedTuple):
    """These are the exit codes that a job's launchers must have after a fault."""

    usual: int
    target: int | None = None  # the code of the targeted launcher, if it differs from `usual`


class Blame(NamedTuple):
    """This is the failure that `outcome.json` must record."""

    kind: str
    rank: int | None


class Result(NamedTuple):
    start_method: str
    faults: list[str]
    violation: str  # empty if oarlock kept every promise


class Trial:
    """A Trial is one job and one fault.

    The fault's target is a random rank, that rank's agent, or the launcher of that agent. Each
    fault is a method that is listed in `FAULTS`. It does the damage, sets `blame` if the report
    must name a cause, and returns the `ExitCodes` to expect.
    """

    program = PROGRAM
    function = "under_faults"
    further_arguments = ()
    time_limit = TIME_LIMIT

    def __init__(self, sandbox, seed):
        self.sandbox = sandbox
        self.random = random.Random(seed)
        self.start_method = self.random.choice(START_METHODS)
        self.fault = self.random.choice(FAULTS)
        self.backend = self.random.choice(["auto", "auto", "tcp"])
        if self.start_method in ("agents", "remote launcher"):
            self.hosts = 2
            self.size = self.random.choice([2, 4])
        else:
            self.hosts = 1
            self.size = self.random.choice([2, 3])
        self.faults = [self.fault]
        self.options = {}
        # The collectives' timeout must fire when a rank is stopped, and must never fire otherwise.
        self.timeout = 600
        if self.fault is Trial.stop_rank:
            self.timeout = 4
        self.launchers = []
        self.blame = None

    def __str__(self):
        job = f"{self.size} ranks on {self.backend}, by {self.start_method}"
        return f"{self.fault.__name__} in {job}"

    def run(self):
        """Start the job, inject the fault, and raise AssertionError if a promise is broken."""
        self.launchers = self._start()
        self._choose_target(self._await_ranks())
        longest_delay = self.random.choice([0.1, 1, 2])
        time.sleep(longest_delay * self.random.random())

        began = time.monotonic()
        codes = self.fault(self)
        for launcher in self.launchers:
            expected = codes.usual
            if launcher is self.launcher and codes.target is not None:
                expected = codes.target
            launcher.finish()
            assert launcher.code == expected, f"exit code {launcher.code}"
            assert "internal error" not in launcher.err
        assert time.monotonic() - began < self.time_limit, "it ended late"
        assert not self.sandbox.survivors(within=10), "processes were left"
        self._check_files()

    def _start(self):
        """Start the job, and return the harness's `Job` for each of its launchers."""
        sandbox = self.sandbox
        sandbox.environ["PYTHONPATH"] = str(PROGRAM.parent)
        sandbox.environ["OARLOCK_TOKEN"] = str(sandbox.sockets)
        arguments = self.backend, self.timeout, *self.further_arguments
        options = {"grace": 2} | self.options

        if self.start_method == "spawn":
            call = {"module": self.program.stem, "function": self.function, "arguments": arguments}
            return [sandbox.python(SPAWNER.format(**call, size=self.size, options=options))]
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        common = "-n", self.size // self.hosts, "--log-dir=logs", *flags, self.program, *arguments
        if self.start_method == "launch":
            return [sandbox.launch(*common)]
        if self.start_method == "preload":
            return [sandbox.launch("--preload=numpy", *common)]
        if self.start_method == "agents":
            cluster = "--nnodes=2", f"--master=127.0.0.1:{sandbox.port()}"
            return [sandbox.launch(*cluster, f"--node-rank={node}", *common) for node in (0, 1)]
        # The fake ssh runs its last argument, which is the remote command, on this machine.
        ssh = sandbox.shell('exec sh -c "${@: -1}"', "ssh")
        return [sandbox.launch("--hosts=a,b", f"--ssh=./{ssh}", "--master=127.0.0.1", *common)]

    def _await_ranks(self):
        """Return the ranks' processes as soon as they all exist, even if Python is still starting.

        This polls much faster than `Sandbox.status`, so that faults also hit during start-up.
        """
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            pids = self._rank_pids()
            if len(pids) == self.size:
                return [psutil.Process(pid) for pid in pids]
            time.sleep(0.02)
        raise AssertionError("the ranks never started")

    def _rank_pids(self):
        """Return the pids of the ranks that have started so far."""
        paths = self.sandbox.control_sockets()
        if not paths:
            return []
        status = control.ask(paths[0], GetStatus(), JobStatus)
        if not status:
            return []
        return [rank.pid for rank in status.ranks]

    def _choose_target(self, rank_processes):
        self.rank = self.random.randrange(self.size)
        self.rank_process = rank_processes[self.rank]
        self.agent = self.rank_process.parent()
        ranks_per_launcher = self.size // len(self.launchers)
        self.launcher = self.launchers[self.rank // ranks_per_launcher]

    def _check_files(self):
        """Check the computed values, the blame and the checkpoint, from the files the job left."""
        folder = self.sandbox.folder
        assert not (folder / "wrong").exists(), f"a wrong value: {(folder / 'wrong').read_text()}"
        if self.blame:
            failure = self.sandbox.outcome()["failure"]
            assert Blame(failure["kind"], failure["rank"]) == self.blame, failure
        if (folder / "saved").exists() or (folder / "checkpoint").exists():
            # The program fills its weights with the step's number, so a torn save would show.
            saved = train.load(folder / "checkpoint", return_numpy=True)
            assert (saved["parts"]["layer"]["weight"] == saved["values"]["step"]).all()

    def _slow_down(self, process):
        """Suspend and resume the process a few times, which must not harm the job."""
        for _ in range(self.random.randint(1, 6)):
            process.suspend()
            time.sleep(0.2 * self.random.random())
            process.resume()
            time.sleep(0.2 * self.random.random())
        return self._let_the_job_succeed()

    def _let_the_job_succeed(self):
        self.sandbox.open_gate("a")
        return ExitCodes(0)

    def kill_rank(self):
        number = self.random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
        self.rank_process.send_signal(number)
        self.blame = Blame("signal", self.rank)
        return ExitCodes(128 + number)

    def stop_rank(self):
        """Suspend the rank for good, so that the other ranks time out."""
        self.rank_process.suspend()
        self.blame = Blame("timeout", self.rank)
        return ExitCodes(1)

    def slow_rank(self):
        return self._slow_down(self.rank_process)

    def kill_agent(self):
        """Kill the agent. Its own `oarlock launch` exits with 137, and other launchers with 1."""
        self.agent.kill()
        if self.start_method == "spawn":
            return ExitCodes(1)
        if self.hosts == 1:
            return ExitCodes(128 + signal.SIGKILL)
        self.blame = Blame("host-lost", None)
        if self.start_method == "agents":
            return ExitCodes(1, target=128 + signal.SIGKILL)
        return ExitCodes(1)

    def stop_agent(self):
        """Suspend the agent. A job on one host survives that, but another host gives up on it."""
        self.agent.suspend()
        if self.hosts == 1:
            time.sleep(2)
            self.agent.resume()
            return self._let_the_job_succeed()

        # The failure is reported by the other host's launcher, or else by the remote launcher.
        others = [launcher for launcher in self.launchers if launcher is not self.launcher]
        (reporter,) = others or self.launchers
        reporter.expect("── oarlock: job")
        # A remote launcher may have ended the agent already.
        with contextlib.suppress(psutil.NoSuchProcess):
            self.agent.resume()
        return ExitCodes(1)

    def slow_agent(self):
        return self._slow_down(self.agent)

    def kill_launcher(self):
        self.launcher.signal(signal.SIGKILL)
        return ExitCodes(1, target=-signal.SIGKILL)

    def interrupt_launcher(self):
        number = self.random.choice([signal.SIGTERM, signal.SIGINT])
        self.launcher.signal(number)
        if self.start_method == "spawn":
            return ExitCodes(-number)  # The script that called `spawn` dies of the signal.
        return ExitCodes(128 + number)

    def slow_launcher(self):
        return self._slow_down(psutil.Process(self.launcher.pid))

    def fill_log_disk(self):
        """Make every write to a file fail in the agent, as it would on a full disk."""
        resource.prlimit(self.agent.pid, resource.RLIMIT_FSIZE, (0, 0))
        self.launcher.expect("the job goes on, but its logs are incomplete")
        return self._let_the_job_succeed()

    def close_console(self):
        """Stop reading the launcher's output, as `head` does at the end of a pipeline."""
        stdout = self.launcher.process.stdout
        del self.launcher.pipes[stdout]
        stdout.close()
        if self.start_method == "spawn":
            return ExitCodes(1)
        return ExitCodes(128 + signal.SIGPIPE)


# A seed chooses a fault by its position, so changing this list changes what each seed does.
FAULTS = [
    Trial.kill_rank,
    Trial.stop_rank,
    Trial.slow_rank,
    Trial.kill_agent,
    Trial.stop_agent,
    Trial.slow_agent,
    Trial.kill_launcher,
    Trial.interrupt_launcher,
    Trial.slow_launcher,
    Trial.fill_log_disk,
    Trial.close_console,
]


class NetworkTrial(Trial):
    """Its job has three hosts, each in namespaces of its own. Its faults are `NETWORK_FAULTS`."""

    time_limit = 120  # A fault here includes the job's start, and its work on a slow link.

    def __init__(self, sandbox, seed):
        super().__init__(sandbox, seed)
        self.start_method = "agents"
        self.fault = self.random.choice(NETWORK_FAULTS)
        self.faults = [self.fault]
        self.hosts = 3
        self.size = self.random.choice([3, 6])
        self.timeout = 600
        self.way_to_cut = self.random.choice(list(networks.CUTS))

    def run(self):
        with networks.opened(self.sandbox) as self.network:
            super().run()

    def _start(self):
        flags = "-n", self.size // self.hosts, "--log-dir=logs", "--grace=2"
        return self.network.launch_on(self.hosts, *flags, self.program, self.backend, self.timeout)

    def _await_ranks(self):
        """Wait for the ranks' logs, as the agents cannot be asked from outside their namespaces."""
        logs = self.sandbox.folder / "logs"
        wait_until(lambda: len(list(logs.glob("workerlog.*"))) == self.size, "the ranks started")

    def _choose_target(self, rank_processes):
        """These faults hit no process."""
        self.launcher = None

    def slow_link(self):
        """Slow down some hosts' links, and let the job end on them."""
        self.launchers[0].expect("step 5")  # The step before moves too much for such a link.
        for name in self.random.sample(NODES, self.random.randint(1, 3)):
            rate = f"{self.random.choice([4, 8, 20])}mbit"
            self.network.slow_down(name, rate, queue=self.random.choice(["20ms", "100ms", "1s"]))
        time.sleep(8 * self.random.random())
        return self._let_the_job_succeed()

    def short_outage(self):
        """Cut any two hosts apart for a moment. Half of the time, the job is ending meanwhile."""
        sender, receiver = self.random.sample(NODES, 2)
        meanwhile = self.random.choice(["true", f"echo > {self.sandbox.folder}/gate-a"])
        seconds = round(2.5 * self.random.random(), 2)
        self.network.interrupt(sender, receiver, seconds, self.way_to_cut, meanwhile)
        return self._let_the_job_succeed()

    def partial_cut(self):
        """Cut the two workers apart for good, in one direction or both. They keep the master."""
        workers = self.random.sample(NODES[1:], 2)
        self.network.cut(*workers, self.way_to_cut)
        if self.random.random() < 0.5:
            self.network.cut(*reversed(workers), self.way_to_cut)
        for launcher in self.launchers:
            launcher.expect("the link between node2 and node3 is cut")
        self.blame = Blame("link-cut", None)
        return ExitCodes(1)


NETWORK_FAULTS = [NetworkTrial.slow_link, NetworkTrial.short_outage, NetworkTrial.partial_cut]


def run_trial(kind, seed):
    """Run one trial in a new sandbox, and return its `Result`. A failed trial keeps its folder."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # SIGSEGV must not write core files.
    folder = Path(tempfile.mkdtemp(prefix="soak-", dir="/tmp"))
    sockets = Path(tempfile.mkdtemp(prefix="soak-", dir="/tmp"))
    sandbox = Sandbox(folder, sockets)
    trial = kind(sandbox, seed)
    violation = ""
    try:
        with contextlib.closing(sandbox):
            trial.run()
    except Exception:
        stderr = "\n".join(launcher.err[-1500:] for launcher in trial.launchers)
        violation = f"seed {seed}: {trial}; see {folder}\n{traceback.format_exc(-2)}{stderr}"
    shutil.rmtree(sockets)
    if not violation:
        shutil.rmtree(folder)
        shutil.rmtree(sandbox.state, ignore_errors=True)
    return Result(trial.start_method, [fault.__name__ for fault in trial.faults], violation)


def run_trials(kind, seeds):
    """Run a trial for each seed, three at a time, and return the number of violations."""
    tally = Counter()
    faults = violations = 0
    with ProcessPoolExecutor(3) as pool:
        for result in pool.map(partial(run_trial, kind), seeds):
            tally.update([result.start_method, *result.faults])
            faults += len(result.faults)
            if result.violation:
                violations += 1
                print(result.violation, flush=True)
    counts = dict(sorted(tally.items()))
    print(f"{faults} faults, {violations} violations: {counts}", flush=True)
    return violations


def run_long_job(backend, collectives):
    """Return whether so many collectives give the right values, and leak no memory or file."""
    command = [*OARLOCK, "launch", "--standalone", "-n", "2", PROGRAM, str(collectives), backend]
    return subprocess.run(command).returncode == 0


def can_make_networks():
    command = ["unshare", "--net", "--mount", "sh", "-c", "ip link && tc qdisc"]
    if os.geteuid() != 0 or not shutil.which("unshare", path=PATH):
        return False
    return subprocess.run(command, env={"PATH": PATH}, capture_output=True).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="the number of trials")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first trial")
    parser.add_argument("--collectives", type=int, help="by default, 10,000 for each fault")
    parser.add_argument("--network-faults", type=int, help="by default, one for each ten faults")
    options = parser.parse_args()

    violations = run_trials(Trial, range(options.seed, options.seed + options.faults))

    network_faults = options.network_faults
    if network_faults is None:
        network_faults = options.faults // 10
    if network_faults and can_make_networks():
        violations += run_trials(NetworkTrial, range(options.seed, options.seed + network_faults))
    elif network_faults:
        print("no faults of the network, as those need root, ip, tc and network namespaces")

    collectives = options.collectives
    if collectives is None:
        collectives = 10_000 * options.faults
    # TCP is slower, so it does a tenth as many.
    for backend, count in ("shm", collectives), ("tcp", collectives // 10):
        if count and not run_long_job(backend, count):
            violations += 1
    if violations:
        sys.exit(1)


if __name__ == "__main__":
    main()
