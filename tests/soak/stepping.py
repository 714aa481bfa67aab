"""A trial whose job runs one of the programs, which make steps until they are told to stop.

The job gets faults until it has used up its restarts. Then it gets an ending, or one more loss.
"""

import json
import re
from pathlib import Path
from typing import ClassVar, NamedTuple

import psutil

from oarlock.launcher.jobs import control
from oarlock.launcher.jobs.status import JobStatus
from oarlock.launcher.requests import GetStatus
from soak import endings, faults, starts
from soak.records import JOB_ID
from soak.trial import START_LIMIT, TIME_LIMIT, Trial

PROGRAMS = Path(__file__).with_name("programs")


class Step(NamedTuple):
    """This is a line of a rank's file of steps. See programs/steps.py."""

    attempt: int
    pid: int
    number: int
    digest: str


class SteppingTrial(Trial):
    """A subclass names its program, and may change the weights and the checks."""

    program: Path
    starts: ClassVar = {starts.launch: 4, starts.detach: 2, starts.spawn: 2, starts.by_hand: 2}
    sizes = 2, 3, 3, 4  # These are for a job on one host.
    restart_counts = 0, 0, 3, 10, 20
    preloaded = "numpy"
    preload_chance = 0.75
    start_fault_chance = 0.3  # So often, a job without restarts gets its fault while it starts.
    time_limit = TIME_LIMIT
    uses_own_groups = True

    def __init__(self, *args):
        super().__init__(*args)
        self.faults = dict(faults.USUAL)
        self.endings = dict(endings.USUAL)
        self.settings = {"growth": 100}  # These are for the program.
        self.options = {"job_id": JOB_ID, "log_dir": "logs", "grace": 15}
        self.other_ranks = []  # These make no steps.
        self.attempt = 0
        self.is_starting = False
        self.has_lost_output = False
        self._steps = {}
        self._offsets = {}
        self._orders = 0

    def choose_job(self):
        self.start = self.choose(self.starts)
        self.has(self.start.__name__)
        self.hosts, self.size = 1, self.random.choice(self.sizes)
        self.is_remote = self.start is not starts.by_hand and self.has("ssh", 0.2)
        if self.is_remote:
            self.options |= starts.over_ssh(self.sandbox)
        if self.is_remote or self.start is starts.by_hand:
            self.hosts, self.size = 2, 2 * ((self.size + 1) // 2)
        self.choose_options()

    def choose_options(self):
        self.last_attempt = min(self.random.choice(self.restart_counts), self.most_losses)
        self.options["max_restarts"] = self.last_attempt
        if self.last_attempt:
            self.has("restarts")
        if self.has("preload", self.preload_chance):
            self.options["preload"] = self.preloaded
        self.settings["daemon"] = self.has("daemon", 0.15)
        self.settings["backend"] = "auto"
        if self.uses_own_groups:
            self.faults |= faults.OF_OWN_GROUPS
        if self.uses_own_groups and self.has("tcp", 0.25):
            self.settings["backend"] = "tcp"

    def run(self):
        self.choose_job()
        self.begin()
        while self.attempt < self.last_attempt:
            self.survive(self._choose_fault(self.faults))
        self.end(self.choose_ending())

    def begin(self):
        self.sandbox.environ["PYTHONPATH"] = ":".join([str(PROGRAMS), *self.search_path()])
        (self.folder / "settings.json").write_text(json.dumps(self.settings))
        with self.deadline.within(START_LIMIT):
            self.launchers = self.start(self)
            if not self.last_attempt:
                self.is_starting = self.has("at the start", self.start_fault_chance)
            if self.is_starting:
                self.pids = self.await_pids()
            else:
                self.await_steps()
                self.check_record()

    def search_path(self):
        return []

    def _choose_fault(self, weights):
        return self.choose({fault: n for fault, n in weights.items() if fault.suits(self)})

    def survive(self, fault):
        """Inject a fault, after which the job must go on."""
        self.pause(0.08)
        with self.fault(fault.name, self.time_limit):
            first, pids = self.attempt, self.pids
            losses = fault.inject(self)
            self.await_steps(first + fault.least_restarts)
            attempts = self.check_record()
            assert self.attempt <= first + fault.most_restarts, "it has restarted too often"
            for loss, attempt in zip(losses, attempts[first:], strict=False):
                loss.check(attempt["failure"])
            if self.attempt == first:
                assert self.pids == pids
            else:
                self.check_restart(fault, losses, pids, attempts[first:])

    def check_restart(self, fault, losses, old_pids, attempts):
        """`attempts` are those of the record, from the one that the fault has hit."""
        assert not any(map(_is_running, old_pids.values())), "an old rank is still running"

    def choose_ending(self):
        weights = self.endings
        if self.random.random() < 0.4:
            fatal = [fault for fault in self.faults if fault.can_be_fatal]
            weights = {endings.with_no_restart_left(fault): self.faults[fault] for fault in fatal}
        return self._choose_fault(weights)

    def end(self, ending):
        """Inject a fault that ends the job."""
        self.pause(0.2)
        with self.fault(f"last: {ending.name}", self.time_limit):
            expected = ending.inject(self)
            self.wait_for(lambda: not self._any_launcher_runs())
            self.check_nothing_is_left()
            self._check_launchers(expected)
            self._check_no_wrong_value()
            self._check_last_record(expected)
            self.check_files()
        if not expected.was_a_fault:
            self.result.faults.pop()

    def check_files(self):
        """Check what the program has left."""

    def _any_launcher_runs(self):
        return any(launcher.process.poll() is None for launcher in self.launchers)

    def _check_launchers(self, expected):
        for launcher in self.launchers:
            launcher.finish(expected.special_codes.get(launcher, expected.code))
            assert "internal error" not in launcher.err
        if expected.loss:
            expected.loss.check(self.sandbox.outcome()["failure"])

    def _check_no_wrong_value(self):
        wrong = self.folder / "wrong"
        assert not wrong.exists(), f"a wrong value: {wrong.read_text()}"

    def check_record(self):
        line = f"[{self.any_rank()}] began attempt {self.attempt} "
        (self.folder / "rest").touch()
        attempts = self.record.check_running(self.attempt, self.pids, line)
        (self.folder / "rest").unlink()
        return attempts

    def _check_last_record(self, expected):
        if expected.status is None:
            self.record.check_opens()
            return
        code = expected.code
        if expected.status == "lost":
            code = None
        if expected.status == "lost" and self.is_starting and not self.record.report():
            return  # The agent was killed before it had written anything.
        report = self.record.check_ended(expected.status, code, expected.loss)
        if expected.status == "lost" or self.has_lost_output:
            return
        assert len(report["attempts"]) == self.attempt + 1, "it has restarted without a cause"
        # A rank prints the number of each step before it notes that step in its file.
        for rank in range(self.size):
            logs = self.record.command("logs", "--rank", rank, JOB_ID)
            printed = set(re.findall(r"^step (\d+) of attempt (\d+)$", logs, re.MULTILINE))
            made = {(str(step.number), str(step.attempt)) for step in self.steps(rank)}
            assert made <= printed, f"the logs of rank {rank} lack {sorted(made - printed)[:5]}"

    def steps(self, rank):
        """Return all steps that a rank has made, in any attempt."""
        steps = self._steps.setdefault(rank, [])
        with open(self.folder / f"steps.{rank}", "a+") as file:
            file.seek(self._offsets.get(rank, 0))
            for line in file:
                if line.endswith("\n"):
                    *numbers, digest = line.split()
                    steps.append(Step(*map(int, numbers), digest))
                    self._offsets[rank] = self._offsets.get(rank, 0) + len(line)
        return steps

    def await_steps(self, least_attempt=0):
        """Wait until all ranks have made three further steps in one attempt, and note that."""
        marks = [len(self.steps(rank)) for rank in range(self.size)]

        def has_gone_on():
            self.check_is_running()
            latest = []
            for rank, mark in enumerate(marks):
                latest += self.steps(rank)[mark:][-3:]
            attempts = {step.attempt for step in latest}
            is_whole = len(latest) == 3 * self.size and len(attempts) == 1
            return is_whole and min(attempts) >= least_attempt

        self.wait_for(has_gone_on)
        self.attempt = self.steps(0)[-1].attempt
        self.pids = {rank: self.steps(rank)[-1].pid for rank in range(self.size)}
        if self.other_ranks:
            self.pids = self.await_pids() | self.pids

    def check_is_running(self):
        self._check_no_wrong_value()
        for launcher in self.launchers:
            assert launcher.process.poll() is None, f"the job has ended: {launcher.finish().report}"

    def await_pids(self, condition=bool):
        """Return the pids by rank as soon as all exist, even before their scripts run."""

        def all_pids():
            self.check_is_running()
            for path in self.sandbox.control_sockets()[:1]:
                if status := control.ask(path, GetStatus(), JobStatus):
                    pids = {rank.rank: rank.pid for rank in status.ranks}
                    if len(pids) == self.size + len(self.other_ranks) and condition(pids):
                        return pids
            return None

        return self.wait_for(all_pids, interval=0.02)

    def await_text(self, pattern):
        """Wait until oarlock has said something, and return the match."""

        def find():
            self.check_is_running()
            return re.search(pattern, self.record.messages())

        return self.wait_for(find, interval=0.2)

    def any_rank(self):
        return self.random.randrange(self.size)

    def any_process(self):
        """Return the number and the process of any rank, which may be a server."""
        rank = self.random.choice(sorted(self.pids))
        return rank, psutil.Process(self.pids[rank])

    def host_of(self, rank):
        return rank // (self.size // self.hosts)

    def agent_of(self, rank):
        return psutil.Process(self.pids[rank]).parent()

    def launcher_of(self, rank):
        """Return the launcher's `Job`, which is None for a detached job, and its process."""
        if not self.launchers:
            return None, psutil.Process(self.record.await_report(bool)["pid"])
        launcher = self.launchers[self.host_of(rank) % len(self.launchers)]
        return launcher, psutil.Process(launcher.pid)

    def order(self, name):
        """Have any rank do something wrong in its next step. Return it, and the order's number."""
        rank = self.any_rank()
        self._orders += 1
        (self.folder / "order.new").write_text(json.dumps([name, rank, self._orders]))
        (self.folder / "order.new").rename(self.folder / "order")
        return rank, self._orders


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
