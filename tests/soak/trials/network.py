"""A job on three hosts in network namespaces, whose links are harmed too. It needs root."""

import networks
from namespaces import NODES

from soak import endings, faults, starts
from soak.endings import ending
from soak.faults import fault
from soak.records import Loss
from soak.trial import TIME_LIMIT
from soak.trials.recovery import RecoveryTrial
from soak.trials.restarts import RestartTrial


def in_namespaces(trial):
    return trial.network.launch_on(trial.hosts, *starts.arguments(trial))


@fault(restarts=0)
def slow_link(trial):
    names = trial.random.sample(NODES, trial.random.randint(1, 3))
    for name in names:
        rate = f"{trial.random.choice([8, 20, 50])}mbit"
        trial.network.slow_down(name, rate, queue=trial.random.choice(["20ms", "100ms", "1s"]))
    trial.pause(2)
    trial.await_steps()
    for name in names:
        trial.network.run("login", f"tc qdisc del dev {name} root")
        trial.network.run(name, "tc qdisc del dev eth0 root")
    return []


def _interrupt_a_link(trial, meanwhile="true"):
    sender, receiver = trial.random.sample(NODES, 2)
    longest = 2.5 if NODES[0] in (sender, receiver) else 8  # The master gives up on a host sooner.
    seconds = round(longest * trial.random.random(), 2)
    how = trial.random.choice(list(networks.CUTS))
    trial.network.interrupt(sender, receiver, seconds, how, meanwhile)


@fault(restarts=0)
def short_outage(trial):
    _interrupt_a_link(trial)
    return []


@ending()
def short_outage_at_the_end(trial):
    _interrupt_a_link(trial, meanwhile=f"touch {trial.folder}/enough")
    return endings.Expected("succeeded", 0)


@fault(can_be_fatal=True)
def cut_link(trial):
    """Cut the two workers apart until oarlock has noticed. They keep the master."""
    sender, receiver = trial.random.sample(NODES[1:], 2)
    how = trial.random.choice(list(networks.CUTS))
    trial.network.cut(sender, receiver, how)
    trial.record.await_report(lambda report: report["attempts"][trial.attempt]["failure"])
    trial.network.mend(sender, receiver, how)
    return [Loss("link-cut", None)]


class _OnNetwork:
    """This moves a kind of trial to the three hosts."""

    restart_counts = 2, 5
    start_fault_chance = 0
    time_limit = 2 * TIME_LIMIT

    def choose_job(self):
        self.start, self.is_remote = in_namespaces, False
        self.hosts, self.size = 3, self.random.choice([3, 3, 6])
        self.has("network")
        self.choose_options()
        self.settings["growth"] = 1  # The largest calls would take minutes on a slow link.
        self.faults |= {slow_link: 20, short_outage: 30, cut_link: 10}
        self.endings[short_outage_at_the_end] = 8
        # These would have to ask an agent, which cannot be done from outside its namespaces.
        del self.endings[endings.stop_command]
        for each in list(self.faults):
            if each.inject is faults.kill_rank_in_restart.inject:
                del self.faults[each]

    def run(self):
        with networks.opened(self.sandbox) as self.network:
            super().run()


class NetworkRestartTrial(_OnNetwork, RestartTrial):
    pass


class NetworkRecoveryTrial(_OnNetwork, RecoveryTrial):
    pass
