"""An elastic job in `oarlock.recover`, whose second host keeps leaving and coming back."""

import signal
from typing import ClassVar

from soak import endings, faults, starts
from soak.faults import fault
from soak.stepping import SteppingTrial
from soak.trials.recovery import RecoveryTrial


@fault(restarts=2)
def host_leaves_and_returns(trial):
    launcher = trial.launchers.pop()
    if trial.random.random() < 0.5:
        launcher.signal(signal.SIGTERM).finish(143)
    else:
        trial.agent_of(trial.size - 1).kill()
        launcher.finish(137)
    trial.has_lost_output = True
    trial.last_attempt += 2  # A change of hosts uses up no restart.

    full_size, old_pids, first = trial.size, trial.pids, trial.attempt
    trial.size = full_size // 2
    trial.await_steps(first + 1)
    trial.check_record()
    kept = trial.pids.items()
    assert kept <= old_pids.items(), "the first host's ranks were not kept"

    trial.size = full_size
    trial.launchers.append(starts.one_by_hand(trial, 1))
    trial.await_steps(first + 2)
    assert kept <= trial.pids.items(), "the first host's ranks were not kept"
    return []


class ElasticTrial(RecoveryTrial):
    starts: ClassVar = {starts.by_hand: 1}
    restart_counts = 5, 10

    def choose_options(self):
        super().choose_options()
        self.options["nnodes"] = "1:2"
        self.faults[host_leaves_and_returns] = 10
        # The job goes on without a host that is lost or stopped, so these would not do their work.
        del self.faults[faults.replace_host]
        self.endings = {endings.succeed: 1, endings.stop_command: 1}

    def begin(self):
        super().begin()
        self.last_attempt += self.attempt  # The first host may have begun without the second.

    # No unbroken job has had the same sizes, so this one is not compared with any.
    run = SteppingTrial.run
