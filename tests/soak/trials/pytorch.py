"""A job of real PyTorch, in which oarlock must name a rank that hangs or makes the wrong call."""

import importlib.util

import pytest

from soak import faults
from soak.faults import fault
from soak.records import Loss
from soak.stepping import PROGRAMS, SteppingTrial
from soak.trial import TIME_LIMIT
from soak.trials.recovery import check_recovery


@fault(can_be_fatal=True)
def hang_until_collective_timeout(trial):
    rank, _ = trial.order(trial.random.choice(["sleep", "suspend"]))
    return [Loss("collective-timeout", rank, 124)]


# An attempt gets only a few such warnings, so the trial has one in each.
@fault(restarts=0, only_if=lambda trial: trial.size > 2 and trial.warned_in != trial.attempt)
def make_wrong_call_on_gloo(trial):
    """Gloo does not notice a call with another dtype of the same size, so the job goes on."""
    trial.warned_in = trial.attempt
    rank, number = trial.order("mismatch")
    pattern = (
        r"warning: (.*) made a different collective call than the others\n"
        rf"\s*(.*): all_reduce\(int32\[4\]\) at \S*order-{number}\.py"
    )
    warning = trial.await_text(pattern)
    assert warning[1] == warning[2] == f"rank {rank}", f"it was rank {rank}, but: {warning[0]}"
    return []


class PyTorchTrial(SteppingTrial):
    program = PROGRAMS / "torch_ddp.py"
    sizes = 2, 3, 3, 3
    restart_counts = 6, 12
    preloaded = "torch,torch._dynamo"
    preload_chance = 1  # Without that, each restart would cost as much as twenty other faults.
    time_limit = 2 * TIME_LIMIT
    uses_own_groups = False
    warned_in = None

    def choose_options(self):
        if not importlib.util.find_spec("torch"):
            pytest.skip("needs PyTorch")
        super().choose_options()
        self.has("watching")
        self.options["warn_after"] = 2
        self.faults[faults.hang_until_warning] = 15
        if self.has("collective-timeout", 0.3):
            self.options["collective_timeout"] = 8
            self.faults[hang_until_collective_timeout] = 10
            del self.faults[faults.hang_until_warning]
        if self.has("replace-gloo", 0.25):
            self.options["replace_gloo"] = True
            self.faults[faults.make_wrong_call] = 8
        else:
            self.faults[make_wrong_call_on_gloo] = 8
        self.settings["recover"] = self.has("recover", 0.5)
        if self.settings["recover"]:
            del self.faults[faults.kill_rank_in_restart]

    def check_restart(self, *args):
        if self.settings["recover"]:
            check_recovery(self, *args)
        else:
            super().check_restart(*args)
