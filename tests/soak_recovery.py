"""This soak breaks jobs that use `oarlock.recover`, each of them many times.

After each fault the job must go on in time, from at most one step back, with the processes that
were not hit. In the end, every step of every rank must have had the bits of an unbroken job, and
nothing may be left. All ranks may restart only if a fault has hit several at once.
"""

import argparse
import contextlib
import itertools
import random
import signal
import sys
import time
from typing import NamedTuple

import psutil
import soak
from harness import ROOT, wait_until

FAULTS_PER_JOB = 10
_HANG_TIMEOUT = 4


class Line(NamedTuple):
    """This is a line of a rank's log. One without a digest marks a call of `train`."""

    step: int
    pid: int
    digest: str = ""


class RecoveryTrial(soak.Trial):
    """Each fault is a method in `FAULTS`. It returns the ranks that it has hit."""

    program = ROOT / "tests" / "ranks" / "digests.py"
    function = "main"

    def __init__(self, sandbox, seed):
        super().__init__(sandbox, seed)
        if self.hosts == 1:
            self.size = self.random.choice([2, 3, 4])
        self.faults = random.Random(seed).choices(FAULTS, WEIGHTS, k=FAULTS_PER_JOB)
        self.fault = self.faults[0]
        self.options = {"max_restarts": 1000}
        self.timeout = 600
        if RecoveryTrial.hang in self.faults:
            self.timeout = _HANG_TIMEOUT
        else:
            self.options["grace"] = 30  # A busy machine must not make a rank look stuck.

    def run(self):
        self.launchers = self._start()
        self._await_steps([0] * self.size)
        for fault in self.faults:
            self.fault = fault
            time.sleep(0.05 * self.random.random())
            self._break_and_check()
        (self.sandbox.folder / "enough").touch()
        if self.random.random() < 0.5:  # Some ranks may have left `train` by now.
            time.sleep(0.02 * self.random.random())
            self._signal(self._any_rank(), signal.SIGKILL)
        for launcher in self.launchers:
            launcher.finish(0)
        assert not self.sandbox.survivors(within=10), "processes were left"
        self._compare_with_an_unbroken_job()

    def _break_and_check(self):
        before = [self._log(rank) for rank in range(self.size)]
        began = time.monotonic()
        hit = self.fault(self)
        # Each rank that was hit must have made a step as a new process.
        for rank in hit:
            old = before[rank][-1].pid
            self._await(lambda rank=rank, old=old: self._log(rank)[-1].pid != old)
        self._await_steps([len(self._log(rank)) for rank in range(self.size)])
        for path in self.sandbox.folder.glob("copy.*"):  # The rank had no part in the copy.
            path.unlink()
        assert time.monotonic() - began < soak.TIME_LIMIT, "it went on late"

        after = [self._log(rank) for rank in range(self.size)]
        new = {rank for rank in range(self.size) if before[rank][-1].pid != after[rank][-1].pid}
        is_single = self.fault in SINGLE_FAULTS
        # On a busy machine, a short timeout may also pass for a rank that is only slow.
        if is_single and self.timeout != _HANG_TIMEOUT:
            assert new == set(hit), f"ranks {new} were replaced for {hit}"
        if len(new) < self.size:
            for log, earlier in zip(after, before, strict=True):
                steps = [line.step for line in log[len(earlier) - 1 :]]
                for previous, step in itertools.pairwise(steps):
                    assert step >= previous - 1, f"step {step} came after {previous}"

    def _log(self, rank):
        with contextlib.suppress(FileNotFoundError):
            text = (self.sandbox.folder / f"steps.{rank}").read_text()
            rows = [line.split() for line in text.split("\n")[:-1]]
            return [Line(int(step), int(pid), *digest) for step, pid, *digest in rows]
        return []

    def _await(self, condition):
        def is_true():
            for launcher in self.launchers:
                launcher.read_waiting()
                assert launcher.process.poll() is None, "the job has ended"
            return condition()

        wait_until(is_true, "the job goes on")

    def _await_steps(self, lengths):
        """Wait until each rank has made three steps in a row, after so many lines of its log."""

        def has_gone_on(rank):
            latest = self._log(rank)[lengths[rank] :][-3:]
            return len(latest) == 3 and all(line.digest for line in latest)

        self._await(lambda: all(map(has_gone_on, range(self.size))))

    def _compare_with_an_unbroken_job(self):
        logs = [self._log(rank) for rank in range(self.size)]
        for path in [*self.sandbox.folder.glob("steps.*"), self.sandbox.folder / "enough"]:
            path.rename(path.with_name(f"broken-{path.name}"))
        steps = max(line.step for log in logs for line in log) + 1
        # The order of a sum depends on the hosts, so the unbroken job starts in the same way.
        self.further_arguments = [steps]
        self.timeout = 600
        for launcher in self._start():
            launcher.finish(0)
        for rank, log in enumerate(logs):
            right = {line.step: line.digest for line in self._log(rank) if line.digest}
            for line in log:
                if line.digest:
                    assert line.digest == right[line.step], f"rank {rank} went wrong at {line}"

    def _any_rank(self):
        return self.random.randrange(self.size)

    def _signal(self, rank, number):
        """Signal a rank's present process, even one that has yet to reach `train`."""
        pids = self._rank_pids()
        if len(pids) < self.size:
            pids = [self._log(each)[-1].pid for each in range(self.size)]
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pids[rank]).send_signal(number)

    def kill(self):
        rank = self._any_rank()
        self._signal(rank, self.random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV]))
        return [rank]

    def raise_error(self):
        rank = self._any_rank()
        (self.sandbox.folder / f"raise.{rank}").touch()
        return [rank]

    def hang(self):
        rank = self._any_rank()
        self._signal(rank, signal.SIGSTOP)
        return [rank]

    def two_at_once(self):
        ranks = self.random.sample(range(self.size), 2)
        pids = [self._log(rank)[-1].pid for rank in ranks]
        for pid in pids:
            psutil.Process(pid).kill()
        return ranks

    def during_recovery(self):
        """The second rank may be a survivor, or the first one's replacement."""
        (first,) = self.kill()
        time.sleep(self.random.choice([0.02, 0.1, 0.4]) * self.random.random())
        self._signal(self._any_rank(), signal.SIGKILL)
        return [first]

    def during_copy(self):
        """The second rank may be the state's source, its receiver, or neither."""
        (self.sandbox.folder / f"copy.{self._any_rank()}").touch()
        return self.kill()


SINGLE_FAULTS = [RecoveryTrial.kill, RecoveryTrial.raise_error, RecoveryTrial.hang]
FAULTS = [
    *SINGLE_FAULTS,
    RecoveryTrial.two_at_once,
    RecoveryTrial.during_recovery,
    RecoveryTrial.during_copy,
]
WEIGHTS = [5, 3, 1, 4, 5, 4]  # A hang takes long.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="the number of faults")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first job")
    options = parser.parse_args()
    jobs = -(-options.faults // FAULTS_PER_JOB)
    if soak.run_trials(RecoveryTrial, range(options.seed, options.seed + jobs)):
        sys.exit(1)


if __name__ == "__main__":
    main()
