"""How a rank's state changes, and which rank the evidence blames. No process is started."""

import random
import signal

import pytest

from oarlock.launcher.failure import blame, causes
from oarlock.launcher.failure.evidence import Evidence, ExitCall, Raised
from oarlock.rendezvous.store.messages import Waiting

PID, SCRIPT_PID = 100, 200
PEER_LOST = "oarlock.PeerLost: barrier() cannot finish"
GLOO_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc] Connection closed by peer"
GLOO_TIMEOUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc] Timed out waiting 9ms"
SEGFAULT = (
    "Fatal Python error: Segmentation fault\n\n"
    'Current thread 0x1 (most recent call first):\n  File "job.py", line 7 in step\n'
)


def error(summary, origin=None):
    return Raised(summary, origin or summary, f"Traceback ...\n{summary}\n", printed=False)


def running(rank=0, wrapped=False):
    evidence = Evidence(rank)
    evidence.process_started(PID)
    if wrapped:
        evidence.script_started(SCRIPT_PID)
    return evidence


def raised(rank, summary, at=1.0, waiting_for=None, state="lost"):
    evidence = running(rank)
    if waiting_for is not None:
        evidence.collective_failed(Waiting(state, "barrier()", [waiting_for], 0, 0))
    evidence.script_failed(PID, at, [], error(summary))
    return evidence


def exited(rank, returncode, at=1.0, stderr=()):
    evidence = running(rank)
    evidence.process_exited(returncode, at, list(stderr))
    return evidence


def test_a_script_fails_its_rank_before_the_process_exits():
    evidence = raised(0, "KeyError: 'k'")
    assert (evidence.state, evidence.returncode) == ("failed", None)
    evidence.script_started(SCRIPT_PID)
    assert (evidence.state, evidence.raised.summary) == ("failed", "KeyError: 'k'")


def test_a_rank_that_was_told_to_stop_cannot_fail():
    evidence = running()
    evidence.was_told_to_stop()
    evidence.script_failed(PID, 1.0, [], error("OSError: disk full"))
    evidence.process_exited(1, 2.0, [])
    assert (evidence.state, evidence.left_cleanly) == ("running", False)


def test_a_finished_rank_can_still_fail_in_an_exit_hook():
    evidence = running()
    evidence.script_finished(PID)
    assert evidence.state == "finished"
    evidence.process_exited(3, 1.0, [])
    assert evidence.state == "failed"


def test_a_wrapper_may_forgive_its_script_and_start_another():
    evidence = running(wrapped=True)
    evidence.script_failed(SCRIPT_PID, 1.0, [], error("ImportError: optional"))
    assert evidence.state == "in trouble"
    evidence.script_started(SCRIPT_PID + 1)
    assert evidence.state == "running"
    evidence.process_exited(0, 2.0, [])
    assert evidence.left_cleanly


def test_a_wrapper_may_not_forgive_a_lost_peer():
    evidence = running(wrapped=True)
    evidence.script_failed(SCRIPT_PID, 1.0, [], error(PEER_LOST))
    evidence.process_exited(0, 2.0, [])
    assert evidence.failed


@pytest.mark.parametrize(
    ("returncode", "wrote_more", "summary"),
    [
        (1, False, "rank 0 raised KeyError: 'k'"),
        (1, True, "rank 0 exited with code 1, after an earlier KeyError: 'k'"),
        (7, False, "rank 0 exited with code 7, after an earlier KeyError: 'k'"),
    ],
)
def test_a_wrapper_either_passes_a_failure_on_or_has_its_own(returncode, wrote_more, summary):
    evidence = running(wrapped=True)
    evidence.script_failed(SCRIPT_PID, 1.0, [], error("KeyError: 'k'"))
    evidence.process_exited(returncode, 2.0, [], wrote_more)
    assert blame.explain([evidence]).summary == summary


def test_a_rank_that_has_regrouped_is_no_longer_taken_for_a_victim():
    recovered = running(0)
    recovered.collective_failed(Waiting("lost", "barrier()", [1], 0, 0))
    recovered.collectives_recovered()
    recovered.process_exited(3, 1.0, [])
    assert blame.explain([recovered, running(1)]).summary == "rank 0 exited with code 3"


@pytest.mark.parametrize(
    ("returncode", "saw_oom_kill", "kind", "code"),
    [
        (-9, True, "out-of-memory", 137),
        (137, True, "out-of-memory", 137),
        (-9, False, "signal", 137),
        (137, False, "exit", 137),
        (-11, True, "signal", 139),
        (1, True, "exit", 1),
    ],
)
def test_out_of_memory_is_claimed_only_on_evidence(returncode, saw_oom_kill, kind, code):
    evidence = exited(0, returncode)
    evidence.attempt_ended([], saw_oom_kill)
    failure = blame.explain([evidence])
    assert (failure.kind, failure.exit_code) == (kind, code)
    assert ("memory" in failure.summary) == (kind == "out-of-memory")


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_crash_is_named_with_its_line(wrapped):
    evidence = running(wrapped=wrapped)
    evidence.script_crashed(evidence.script_pid, SEGFAULT, 1.0, [])
    evidence.process_exited({False: -11, True: 139}[wrapped], 2.0, [])
    failure = blame.explain([evidence])
    assert failure.summary == "rank 0 was killed by SIGSEGV (Segmentation fault) at job.py:7"
    assert failure.exit_code == 139


def test_a_lingering_rank_keeps_the_code_that_it_asked_for():
    evidence = running()
    evidence.script_failed(PID, 1.0, [], error("OSError: no data"), ExitCall(3, "job.py:9"))
    evidence.was_told_to_stop()
    evidence.process_exited(-signal.SIGKILL, 9.0, [])
    failure = blame.explain([evidence])
    assert failure.summary == "rank 0 called exit(3) at job.py:9 while handling OSError: no data"
    assert failure.exit_code == 3


def test_a_forwarded_signal_is_told_from_a_strangers():
    evidence = running()
    evidence.was_forwarded(signal.SIGUSR1)
    evidence.process_exited(-signal.SIGUSR1, 1.0, [])
    assert blame.explain([evidence]).kind == "forwarded-signal"
    assert causes.how_it_left(exited(0, -signal.SIGUSR1)).endswith("which oarlock did not send")


def test_a_cause_is_blamed_however_late_it_shows_among_its_victims():
    chance = random.Random(0)
    for _ in range(300):
        size = chance.randint(2, 9)
        culprit = chance.randrange(size)
        ranks = []
        for rank in range(size):
            at = chance.uniform(1, 9)
            if rank == culprit:
                forms = [raised(rank, "KeyError: 'k'", at), exited(rank, -9, at)]
            else:
                forms = [
                    raised(rank, PEER_LOST, at, waiting_for=chance.randrange(size)),
                    raised(rank, GLOO_CLOSED, at),
                    exited(rank, 1, at, [GLOO_CLOSED]),
                ]
            ranks.append(chance.choice(forms))
        failure = blame.explain(ranks)
        assert failure.rank == culprit
        assert failure.victims == [rank for rank in range(size) if rank != culprit]


def test_of_two_causes_the_earlier_is_blamed():
    stopped = running(2)
    stopped.was_told_to_stop()
    failure = blame.explain([raised(0, "KeyError", at=5), raised(1, "OSError", at=4), stopped])
    assert (failure.rank, failure.also_failed, failure.stopped) == (1, [0], [2])


def test_a_collective_in_a_finally_block_does_not_hide_the_error_under_it():
    evidence = running()
    evidence.script_failed(PID, 1.0, [], error(PEER_LOST, origin="ValueError: the cause"))
    assert blame.explain([evidence]).summary == "rank 0 raised ValueError: the cause"


def test_victims_are_followed_to_the_rank_that_left():
    ranks = [raised(0, PEER_LOST, 1, waiting_for=1), raised(1, PEER_LOST, 2, waiting_for=2)]
    assert not blame.find_culprit([*ranks, running(2)]).certain
    failure = blame.explain([*ranks, exited(2, 0)])
    assert failure.summary == "rank 2 exited with code 0 while others still needed it"
    assert failure.call == "barrier()"


def test_victims_that_name_each_other_still_give_an_answer():
    ranks = [raised(0, PEER_LOST, 1, waiting_for=1), raised(1, PEER_LOST, 2, waiting_for=0)]
    assert blame.explain(ranks).rank == 0


@pytest.mark.parametrize(
    "victim",
    [
        raised(0, "oarlock.CollectiveTimeout", waiting_for=1, state="timeout"),
        raised(0, GLOO_TIMEOUT),
    ],
)
def test_a_timeout_blames_the_rank_that_is_silent(victim):
    assert blame.find_culprit([victim, running(1)]).certain
    failure = blame.explain([victim, running(1)])
    assert (failure.rank, failure.kind) == (1, "timeout")


def test_a_mismatch_blames_the_odd_one_out():
    mismatch = "oarlock.CollectiveMismatch"
    ranks = [raised(rank, mismatch, rank + 1, waiting_for=2, state="mismatch") for rank in range(3)]
    failure = blame.explain(ranks)
    assert (failure.rank, failure.kind, failure.call) == (2, "mismatch", None)


def test_a_rank_that_has_finished_but_lingers_is_the_last_suspect():
    finished = running(2)
    finished.script_finished(PID)
    suspicion = blame.find_culprit([raised(0, GLOO_CLOSED), running(1), finished])
    assert (suspicion.culprit.rank, suspicion.certain) == (2, False)
