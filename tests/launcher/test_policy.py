"""What `decide` makes of each way in which an attempt can end."""

import copy
import signal

import pytest
from test_evidence import GLOO_CLOSED, exited, raised, running

from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import HostLoss, Situation, decide
from oarlock.rendezvous import protocol

LOSS = HostLoss("b", "has died", [1], at=10.0)


def failing(**more):
    return Situation([raised(0, "KeyError: 'k'"), running(1)], rank_failed=True, **more)


def test_success_stops_the_job():
    decision = decide(Situation([exited(0, 0), exited(1, 0)], max_restarts=3))
    assert decision[:6] == ("stop", None, 0, "", [0, 0], [])


def test_a_decision_is_made_while_the_other_ranks_still_run():
    decision = decide(failing(attempt=4, max_restarts=1))
    assert (decision.action, decision.restarts_used) == ("restart", 1)
    assert (decision.failure.rank, decision.failure.attempt) == (0, 4)
    assert decision.returncodes == [None, None]


def test_deciding_changes_nothing_that_it_is_given():
    situation = failing(job_failure=Failure("stall", "quiet", 124), attempt=2, losses=[LOSS])
    before = protocol.encode(copy.deepcopy(situation))
    assert protocol.encode(decide(situation)) == protocol.encode(decide(situation))
    assert protocol.encode(situation) == before


def test_restarts_run_out():
    decision = decide(failing(restarts_used=2, max_restarts=2))
    assert (decision.action, decision.restarts_used) == ("stop", 2)


@pytest.mark.parametrize(
    ("kind", "action"),
    [
        ("stall", "restart"),
        ("exit-timeout", "restart"),
        ("time-limit", "stop"),
        ("start", "stop"),
        ("debugger", "stop"),
        ("forwarded-signal", "stop"),
    ],
)
def test_only_some_failures_are_worth_a_restart(kind, action):
    situation = Situation([running(0)], max_restarts=9, job_failure=Failure(kind, "", 1))
    assert decide(situation).action == action


@pytest.mark.parametrize("field", ["stop_signal", "leaving_signal"])
def test_the_first_rank_to_die_of_a_schedulers_signal_is_no_culprit(field):
    situation = Situation([exited(0, -signal.SIGTERM), running(1)], rank_failed=True)
    assert decide(situation).failure.kind == "signal"
    assert decide(situation._replace(**{field: signal.SIGTERM})).failure is None


@pytest.mark.parametrize("field", ["stop_signal", "leaving_signal"])
def test_a_rank_that_loses_a_peer_to_the_signal_is_no_culprit(field):
    """A signal reaches one host first, whose ranks may be missed before the news has spread."""
    victim = raised(0, GLOO_CLOSED)
    stopped = running(1)
    stopped.was_told_to_stop()
    stopped.process_exited(-signal.SIGTERM, 1.0, [])
    situation = Situation([victim, stopped], rank_failed=True)
    assert decide(situation).failure.rank == 0
    assert decide(situation._replace(**{field: signal.SIGTERM})).failure is None


def test_a_real_failure_counts_although_a_signal_follows():
    assert decide(failing(stop_signal=signal.SIGTERM)).failure.kind == "exception"


def test_a_change_of_hosts_restarts_the_ranks_for_free():
    decision = decide(Situation([running(0)], regroup="1 host is joining", is_elastic=True))
    assert (decision.action, decision.failure, decision.restarts_used) == ("restart", None, 0)


@pytest.mark.parametrize(("is_elastic", "restarts_used"), [(True, 0), (False, 1)])
def test_a_lost_host_costs_a_restart_unless_the_job_is_elastic(is_elastic, restarts_used):
    ranks = [raised(0, GLOO_CLOSED, at=2), running(1)]
    situation = Situation(ranks, max_restarts=1, is_elastic=is_elastic, rank_failed=True)
    decision = decide(situation._replace(losses=[LOSS]))
    assert (decision.failure.summary, decision.failure.victims) == ("b has died", [0])
    assert (decision.action, decision.restarts_used) == ("restart", restarts_used)


@pytest.mark.parametrize(("at", "kind"), [(8.9, "exception"), (9.1, "host-lost")])
def test_an_error_just_before_a_loss_is_taken_for_its_effect(at, kind):
    ranks = [raised(0, "OSError: reset", at), running(1)]
    assert decide(Situation(ranks, rank_failed=True, losses=[LOSS])).failure.kind == kind


def test_a_host_that_is_cut_off_cannot_restart():
    situation = Situation([running(0)], is_elastic=True, losses=[LOSS], cut_off=True)
    assert decide(situation).action == "stop"


def test_hosts_that_go_after_a_signal_are_not_lost():
    situation = Situation([running(0)], losses=[LOSS], stop_signal=signal.SIGTERM)
    assert decide(situation).failure is None


def test_without_a_traceback_the_detail_has_stacks_or_else_stderr():
    culprit = exited(0, 7)
    culprit.attempt_ended(["no such dataset"], saw_out_of_memory_kill=False)
    situation = Situation([culprit], rank_failed=True)
    assert decide(situation).failure.detail == "Its last lines on stderr:\n  no such dataset"
    with_stacks = situation._replace(suspects_stacks="rank 1: ...")
    assert decide(with_stacks).failure.detail == "Still running:\nrank 1: ..."


def test_a_rank_that_hung_on_another_host_gets_its_pid_and_log_from_the_last_evidence():
    late = running(1)
    late.host, late.log = "b", "workerlog.1"
    timeout = Failure("collective-timeout", "", 124, rank=1, host="b", pid=0)
    failure = decide(Situation([running(0), late], job_failure=timeout)).failure
    assert (failure.pid, failure.log) == (late.script_pid, "workerlog.1")
    assert failure.pid
