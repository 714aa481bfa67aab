"""A job in `oarlock.recover`.

After each fault it must go on from at most one step back, with the processes that were not hit.
In the end, every step of every rank must have had the bits of an unbroken job. All ranks may
restart only if a fault has hit several at once.
"""

import itertools
import json

from soak import endings, faults, starts
from soak.faults import fault, kill_if_alive, kill_rank
from soak.records import Loss
from soak.stepping import PROGRAMS, SteppingTrial
from soak.trial import START_LIMIT

# When losses overlap, the timing decides how many restarts they cost.
_MOST_RESTARTS = 4


@fault(most=_MOST_RESTARTS)
def kill_two_ranks(trial):
    for rank in trial.random.sample(range(trial.size), 2):
        kill_if_alive(trial.pids[rank])
    return []


@fault(most=_MOST_RESTARTS)
def kill_survivor_in_recovery(trial):
    first, second = trial.random.sample(range(trial.size), 2)
    kill_if_alive(trial.pids[first])
    trial.pause(trial.random.choice([0.02, 0.1, 0.4]))
    kill_if_alive(trial.pids[second])
    return []


@fault(most=_MOST_RESTARTS)
def kill_rank_in_copy(trial):
    """The second rank may be the state's source or its receiver. One that is neither lives."""
    tripwire = trial.folder / f"copy.{trial.any_rank()}"
    tripwire.touch()
    losses = kill_rank.inject(trial)
    trial.await_steps(trial.attempt + 1)
    tripwire.unlink(missing_ok=True)
    return losses


@endings.ending()
def kill_rank_as_the_job_ends(trial):
    """Some ranks may have left their function by now. This needs a spare restart."""
    endings.succeed.inject(trial)
    trial.pause(0.1)
    kill_if_alive(trial.pids[trial.any_rank()])
    report = trial.record.await_report(lambda report: report["status"] != "running")
    was_in_time = len(report["attempts"]) > trial.attempt + 1
    trial.attempt = len(report["attempts"]) - 1
    return endings.Expected("succeeded", 0, was_a_fault=was_in_time)


def check_recovery(trial, fault, losses, old_pids, attempts):
    """Check who was replaced, and where the job has gone on."""
    replaced = {rank for rank, pid in old_pids.items() if trial.pids[rank] != pid}
    if fault.most_restarts == 1:
        (loss,) = losses
        lost = {loss.rank}
        if loss == Loss("host-lost", None):
            lost = {rank for rank in old_pids if trial.host_of(rank) == trial.hosts - 1}
        if loss.kind == "link-cut":
            lost = set()
        assert replaced == lost, f"ranks {replaced} were replaced: {attempts[0]['fallback']}"
        assert set(attempts[0]["kept"]) == old_pids.keys() - lost
    if len(replaced) < trial.size:
        for rank in old_pids:
            steps = trial.steps(rank)
            earlier = sum(step.attempt < attempts[0]["attempt"] for step in steps)
            for before, after in itertools.pairwise(steps[earlier:]):
                assert after.number >= before.number, f"{after} came after {before}"


class RecoveryTrial(SteppingTrial):
    program = PROGRAMS / "recovering.py"
    restart_counts = 10, 20, 40
    preloaded = "oarlock.train"

    def choose_options(self):
        super().choose_options()
        self.has("recover")
        self.faults |= {kill_two_ranks: 5, kill_survivor_in_recovery: 6, kill_rank_in_copy: 5}
        weight = self.faults.pop(faults.kill_rank_in_restart)
        self.faults[faults.kill_rank_in_restart._replace(most_restarts=_MOST_RESTARTS)] = weight
        self.has_spare_restarts = self.random.random() < 0.25
        if self.has_spare_restarts:
            self.options["max_restarts"] += _MOST_RESTARTS

    def choose_ending(self):
        if self.has_spare_restarts:
            return kill_rank_as_the_job_ends
        return super().choose_ending()

    check_restart = check_recovery

    def run(self):
        super().run()
        self.doing = "the comparison with an unbroken job"
        with self.deadline.within(START_LIMIT):
            self.compare_with_an_unbroken_job()

    def compare_with_an_unbroken_job(self):
        broken = [self.steps(rank) for rank in range(self.size)]
        last_step = max((step.number for steps in broken for step in steps), default=0)
        folder = self.folder / "unbroken"
        folder.mkdir()
        settings = self.settings | {"last_step": last_step, "daemon": False}
        (folder / "settings.json").write_text(json.dumps(settings))
        # The order of a sum depends on the hosts, so this job has as many.
        flags = []
        if self.hosts > 1:
            ssh = starts.over_ssh(self.sandbox) | {"hosts": ",".join("abc"[: self.hosts])}
            flags = [f"--{name}={value}" for name, value in ssh.items()]
        flags += ["-n", self.size // self.hosts, "--no-record", f"--preload={self.preloaded}"]
        self.sandbox.folder = folder
        self.sandbox.launch(*flags, self.program).finish(0)
        for rank, steps in enumerate(broken):
            lines = (folder / f"steps.{rank}").read_text().splitlines()
            digests = [line.split()[-1] for line in lines]
            for step in steps:
                assert step.digest == digests[step.number], f"rank {rank} went wrong at {step}"
