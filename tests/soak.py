"""Breaks jobs at random moments, and checks what oarlock promises after each.

A seed decides the job, the fault and its delay. The machine's timing does the rest, so a violation
may take several tries to come back: soak.py --seed N --faults 1.
"""

import argparse
import contextlib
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
from pathlib import Path

import psutil
from harness import OARLOCK, PATIENCE, ROOT, Sandbox

from oarlock import train
from oarlock.launcher.jobs import control

PROGRAM = ROOT / "tests" / "ranks" / "mixed.py"
SPAWNER = """
    import mixed, oarlock
    try:
        arguments = sys.argv[2], float(sys.argv[3])
        oarlock.spawn(mixed.under_faults, arguments, int(sys.argv[1]), log_dir="logs", grace=2)
    except oarlock.RankFailed as error:
        sys.exit(error.exit_code)
"""
IN_TIME = 25  # seconds from a fault to the job's end, on a busy machine
WAYS = "launch", "preload", "spawn", "agents", "front"


class Trial:
    """One job. Each fault's method does the harm, and returns the exit codes that are honest."""

    def __init__(self, sandbox, seed):
        self.sandbox, self.random = sandbox, random.Random(seed)
        self.way, self.fault = self.random.choice(WAYS), self.random.choice(FAULTS)
        self.backend = self.random.choice(["auto", "auto", "tcp"])
        self.hosts = 2 if self.way in ("agents", "front") else 1
        self.size = self.random.choice([1, 2]) * 2 if self.hosts > 1 else self.random.choice([2, 3])
        self.blamed = None  # the kind of failure, and the rank

    def __str__(self):
        return f"{self.fault.__name__} in {self.size} ranks on {self.backend}, by {self.way}"

    def run(self):
        self.jobs = self._start()
        self.ranks = self._await_ranks()
        self.rank = self.random.randrange(self.size)
        self.agent = self.ranks[self.rank].parent()
        self.job = self.jobs[self.rank * len(self.jobs) // self.size]
        time.sleep(self.random.choice([0.1, 1, 2]) * self.random.random())
        began, honest = time.monotonic(), self.fault(self)
        for job in self.jobs:
            job.finish()
            assert job.code in honest.get(job, honest[None]), f"exit code {job.code}"
            assert "internal error" not in job.err
        assert time.monotonic() - began < IN_TIME, "it ended late"
        assert not self.sandbox.survivors(within=10), "processes were left"
        self._check_files()

    def _start(self):
        sandbox, arguments = (
            self.sandbox,
            [self.backend, 4 if self.fault is Trial.stop_rank else 600],
        )
        sandbox.environ |= {
            "PYTHONPATH": str(PROGRAM.parent),
            "OARLOCK_TOKEN": str(sandbox.sockets),
        }
        if self.way == "spawn":
            return [sandbox.popen([sys.executable, sandbox.script(SPAWNER), self.size, *arguments])]
        ssh = sandbox.shell('exec sh -c "${@: -1}"', "ssh")
        port = sandbox.port()
        flags = {
            "launch": [[]],
            "preload": [["--preload=numpy"]],
            "agents": [
                ["--nnodes=2", f"--master=127.0.0.1:{port}", f"--node-rank={n}"] for n in (0, 1)
            ],
            "front": [["--hosts=a,b", f"--ssh=./{ssh}", "--master=127.0.0.1"]],
        }[self.way]
        usual = "-n", self.size // self.hosts, "--log-dir=logs", "--grace=2", PROGRAM, *arguments
        return [sandbox.launch(*own, *usual) for own in flags]

    def _await_ranks(self):
        """They may still be starting their interpreters."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            mine = [
                path
                for path in control.find_agents()
                if path.startswith(f"{self.sandbox.sockets}/")
            ]
            status = control.ask(mine[0], "status") if mine else None
            if status and len(pids := [r["pid"] for r in status["ranks"] if r["pid"]]) == self.size:
                return list(map(psutil.Process, pids))
            time.sleep(0.02)
        raise AssertionError("the ranks never started")

    def _check_files(self):
        folder = self.sandbox.folder
        assert not (folder / "wrong").exists(), f"a wrong value: {(folder / 'wrong').read_text()}"
        if self.blamed:
            failure = self.sandbox.outcome()["failure"]
            assert (failure["kind"], failure["rank"]) == self.blamed, failure
        if (folder / "saved").exists() or (folder / "checkpoint").exists():
            saved = train.load(folder / "checkpoint", return_numpy=True)
            assert (saved["parts"]["layer"]["weight"] == saved["values"]["step"]).all()

    def _stutter(self, process):
        for _ in range(self.random.randint(1, 6)):
            for act in process.suspend, process.resume:
                act()
                time.sleep(0.2 * self.random.random())
        return self._let_it_finish()

    def _let_it_finish(self):
        self.sandbox.open_gate("a")
        return {None: [0]}

    def kill_rank(self):
        number = self.random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
        self.ranks[self.rank].send_signal(number)
        self.blamed = "signal", self.rank
        return {None: [128 + number]}

    def stop_rank(self):
        self.ranks[self.rank].suspend()
        self.blamed = "timeout", self.rank
        return {None: [1]}

    def slow_rank(self):
        return self._stutter(self.ranks[self.rank])

    def kill_agent(self):
        self.agent.kill()
        if self.hosts == 1:
            return {None: [1 if self.way == "spawn" else 137]}
        self.blamed = "host-lost", None
        return {None: [1]} | ({self.job: [137]} if self.way == "agents" else {})

    def stop_agent(self):
        """For longer than other hosts will wait."""
        self.agent.suspend()
        if self.hosts == 1:
            time.sleep(2)
        else:
            (other,) = [job for job in self.jobs if job is not self.job] or self.jobs
            other.expect("── oarlock: job")
        with contextlib.suppress(psutil.NoSuchProcess):  # a front has ended it
            self.agent.resume()
        return self._let_it_finish() if self.hosts == 1 else {None: [1]}

    def slow_agent(self):
        return self._stutter(self.agent)

    def kill_launcher(self):
        self.job.signal(signal.SIGKILL)
        return {None: [1], self.job: [-signal.SIGKILL]}

    def interrupt_launcher(self):
        number = self.random.choice([signal.SIGTERM, signal.SIGINT])
        self.job.signal(number)
        return {None: [-number if self.way == "spawn" else 128 + number]}

    def slow_launcher(self):
        return self._stutter(psutil.Process(self.job.pid))

    def fill_log_disk(self):
        resource.prlimit(self.agent.pid, resource.RLIMIT_FSIZE, (0, 0))
        self.job.expect("the job goes on, but its logs are incomplete")
        return self._let_it_finish()

    def close_console(self):
        del self.job.pipes[self.job.process.stdout]
        self.job.process.stdout.close()
        return {None: [1 if self.way == "spawn" else 141]}


FAULTS = [method for name, method in vars(Trial).items() if "_" in name[1:] and name[0] != "_"]


def attempt(seed):
    """The trial's way, its fault, and what was violated, if anything."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    folder, sockets = (Path(tempfile.mkdtemp(prefix="soak-", dir="/tmp")) for _ in range(2))
    trial, violation = Trial(sandbox := Sandbox(folder, sockets), seed), ""
    try:
        try:
            trial.run()
        finally:
            sandbox.close()
    except Exception:
        said = "\n".join(job.err[-1500:] for job in getattr(trial, "jobs", ()))
        violation = f"seed {seed}: {trial}; see {folder}\n{traceback.format_exc(-2)}{said}"
    for each in [sockets] if violation else [sockets, folder]:
        shutil.rmtree(each)
    return trial.way, trial.fault.__name__, violation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first fault")
    parser.add_argument("--collectives", type=int, help="by default, 10,000 for each fault")
    options = parser.parse_args()
    tally, violations = Counter(), 0
    with ProcessPoolExecutor(3) as pool:
        seeds = range(options.seed, options.seed + options.faults)
        for way, fault, violation in pool.map(attempt, seeds):
            tally.update([way, fault])
            if violation:
                violations += 1
                print(violation, flush=True)
    print(
        f"{options.faults} faults, {violations} violations: {dict(sorted(tally.items()))}",
        flush=True,
    )
    count = 10_000 * options.faults if options.collectives is None else options.collectives
    for backend, share in ("shm", count), ("tcp", count // 10):
        if share:
            command = [*OARLOCK, "launch", "--standalone", "-n", "2", PROGRAM, str(share), backend]
            violations += bool(subprocess.run(command).returncode)
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
