"""A job of collectives and messages, all of whose ranks restart from a checkpoint after a loss."""

import itertools

from oarlock import train
from soak import faults
from soak.stepping import PROGRAMS, SteppingTrial


class RestartTrial(SteppingTrial):
    program = PROGRAMS / "collectives.py"
    preloaded = "oarlock.train"

    def choose_options(self):
        super().choose_options()
        if self.has("watching", 0.3):
            self.options["warn_after"] = 2
            self.faults[faults.hang_until_warning] = 3
        if self.has("trace", 0.1):
            self.options["trace"] = "trace.json"

    def check_files(self):
        check_no_saved_step_is_lost(self)
        if self.steps(0)[1:] or (self.folder / "checkpoint").exists():
            # The program fills its weights with the step's number, so a torn save would show.
            saved = train.load(self.folder / "checkpoint", return_numpy=True)
            assert (saved["parts"]["layer"]["weight"] == saved["values"]["step"]).all()


def check_no_saved_step_is_lost(trial):
    """The program saves in each odd step, so only an even one that has finished is made again."""
    for before, after in itertools.pairwise(trial.steps(0)):
        first_unsaved = before.number + before.number % 2
        assert after.number >= first_unsaved, f"{after} came after {before}"
