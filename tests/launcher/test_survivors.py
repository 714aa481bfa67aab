"""Ranks that outlive their attempt: who is kept, who is replaced, and what the user is told.

The ranks' own side of `recover` is tested in tests/recovery.
"""

import json
import os
import re
import signal
import textwrap

import pytest
from harness import ENDLESS_GRACE, set_constant
from test_evidence import PEER_LOST, error, running
from test_hosts import TALKATIVE, Cluster, states

from oarlock.launcher.failure import policy, survival
from oarlock.launcher.failure.evidence import Offer

heavy = pytest.mark.heavy


JOB = """
import time, numpy as np, oarlock
def place():
    return int(os.environ["OARLOCK_ATTEMPT"]), int(os.environ["RANK"])
def pause(state):  # Only an assignment of the step frees a rank that makes no collective call.
    while True:
        time.sleep(0.01)
        state.step = state.step
def train(state):
    group = oarlock.init(timeout=600)
    while (step := state.step) < {steps}:
        attempt, rank = place()
{fault}
        state.sizes = [*state.sizes, int(group.all_reduce(np.ones(1))[0])]
        state.step += 1
    return state.sizes
def main():
    print("began in attempt", place()[0])
    {before}
    try:
        sizes = oarlock.recover(train, step=0, sizes=[])
    except KeyboardInterrupt:
        print("saving")
        raise
    print("sizes", *sizes)
    return sizes
{start}
"""
RANK_1_EXITS = "if (attempt, rank, step) == (0, 1, 1): os._exit(3)"


@pytest.fixture(autouse=True)
def token(sandbox):
    sandbox.environ["OARLOCK_TOKEN"] = "a secret of the test"


def job_with(fault, before="", steps=4, start="main()"):
    """Return a script that notes the group's size at each step, after it has run `fault`."""
    fault = textwrap.indent(textwrap.dedent(fault), " " * 8)
    return JOB.format(fault=fault, before=before, steps=steps, start=start)


def beginnings(job, ranks):
    return [re.findall(r"began in attempt (\d)", "\n".join(job.lines(each))) for each in ranks]


def offering(number, state, step=1, **fields):
    evidence = running(number)
    evidence.offer_changed(Offer(True, state=state, step=step)._replace(**fields))
    return evidence


def crashed(number):
    evidence = offering(number, "inside")
    evidence.process_exited(-11, 0, [])
    return evidence


def victim_outside(number):
    evidence = running(number)
    evidence.script_failed(evidence.process_pid, 0, [], error(PEER_LOST))
    return evidence


@pytest.mark.parametrize(
    ("others", "kept", "fallback"),
    [
        ([offering(1, "ready"), offering(2, "ready", None)], [1, 2], ""),
        ([offering(1, "ready"), crashed(2)], [1], ""),
        ([offering(1, "ready"), offering(2, "raised")], [1], ""),
        ([offering(1, "ready", has_survived=True), running(2)], [1], ""),
        ([offering(1, "ready"), running(2)], [], "rank 2 was outside oarlock.recover"),
        ([offering(1, "ready"), victim_outside(2)], [], "rank 2 was outside oarlock.recover"),
        ([offering(1, "left"), offering(2, "left")], [], "were outside oarlock.recover"),
        ([offering(1, "ready"), offering(2, "stuck")], [], "rank 2 was not freed within --grace"),
        ([offering(1, "ready", None)], [], "no survivor has the state"),
        ([], [], "no survivor has the state"),
        ([offering(1, "ready"), offering(2, "ready", refusal="it is so")], [], "it is so"),
    ],
)
def test_who_survives_the_loss_of_rank_0(others, kept, fallback):
    chosen = survival.choose([offering(0, "ready"), *others], lost=[0])
    assert list(chosen.kept) == kept
    assert sorted([*chosen.kept, *chosen.replaced]) == list(range(len(others) + 1))
    assert chosen.fallback.endswith(fallback)
    assert bool(chosen.fallback) == bool(fallback)


@pytest.mark.parametrize(("allowed", "is_advised"), [(0, True), (1, False)])
def test_the_report_says_if_recover_was_allowed_no_restart(allowed, is_advised):
    ranks = [crashed(0), offering(1, "inside")]
    situation = policy.Situation(ranks, 0, allowed, allowed, rank_failed=True)
    decision = policy.decide(situation)
    assert decision.action == "stop"
    assert ("needs --max-restarts" in decision.failure.detail) == is_advised


def test_a_pool_keeps_whoever_is_ready_and_other_jobs_have_nothing_to_say():
    ranks = [offering(0, "ready", None, shares_state=False), running(1)]
    assert survival.choose(ranks, lost=[]) == ([0], [1], "", False)
    assert survival.choose([running(0), running(1)], lost=[0]) == survival.NO_SURVIVORS


def test_only_lost_ranks_start_again_and_each_recovery_is_reported_and_recorded(sandbox):
    fault = """
        if (attempt, rank, step) == (0, 0, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        if (attempt, rank, step) == (1, 2, 3):
            raise KeyError("a bad batch")
    """
    job = sandbox.run(job_with(fault), "--max-restarts=2", n=3)
    assert beginnings(job, range(3)) == [["0", "1"], ["0"], ["0", "2"]]
    assert job.out.count("sizes 3 3 3 3") == 3
    _, first, second = job.err.split("── oarlock: job")
    assert " recovered ─" in first
    assert "rank 0 was killed by SIGKILL" in first
    assert re.search(r"restart 1 of 2, of rank 0 alone; recovered in .* from step 1\n", first)
    assert 'raise KeyError("a bad batch")' in second
    assert "from step 3" in second
    assert "PeerLost" not in job.err

    attempts = json.loads(sandbox.oarlock("report", "--json").out)["attempts"]
    assert [each["kept"] for each in attempts] == [[1, 2], [0, 1], []]
    assert [each["recovery"] and each["recovery"]["step"] for each in attempts] == [None, 1, 3]
    assert len({each["ranks"][1]["pid"] for each in attempts}) == 1
    page = sandbox.oarlock("report", "--html=-").out
    assert "went on from step 3" in page
    assert "rank 1: survived" in page
    assert "going on from step 3" in sandbox.oarlock("logs").err


@heavy
def test_a_rank_that_always_fails_uses_up_the_restarts(sandbox):
    fault = "if (rank, step) == (1, 2): 1 / 0"
    job = sandbox.run(job_with(fault), "--max-restarts=1", code=1)
    assert beginnings(job, range(2)) == [["0"], ["0", "1"]]
    assert "rank 1 raised ZeroDivisionError" in job.report
    assert "exit code 1" in job.report


@pytest.mark.parametrize(
    "flag",
    ["", "--collective-timeout=3", "--stall-timeout=5"],
)
@heavy
@pytest.mark.slow_after(2)
def test_a_rank_that_hangs_past_a_timeout_is_replaced(sandbox, flag):
    """On a busy machine a timeout may also pass at a rank's start, which costs another restart."""
    fault = f"""
        if (rank, step) == (1, 2) and not os.path.exists("hung"):
            open("hung", "w")
            forever()
        if {not flag} and (attempt, step) == (0, 2):
            oarlock.init(timeout=0.5)
    """
    job = sandbox.run(job_with(fault), "--max-restarts=20", *flag.split())
    assert re.search("of rank 1 alone; recovered in .* from step 2", job.err)


@heavy
def test_a_stack_goes_on_into_the_function_that_recover_has_called(sandbox):
    job = sandbox.start(job_with('open_gate("a"); forever()'), n=1)
    sandbox.await_gate("a")
    assert ", in train" in sandbox.oarlock("stacks", job.pid).out
    job.signal(signal.SIGTERM).finish(143)


@heavy
def test_the_lost_ranks_children_end_and_the_survivors_stay(sandbox):
    before = (
        "global psutil; import subprocess, psutil; "
        "child = subprocess.Popen(['sleep', '999'], start_new_session=True); "
        "open(f'child{rank}', 'a').write(f'{child.pid} ')"
    )
    fault = """
        if (attempt, rank, step) == (0, 1, 1):
            os._exit(0)
        if (attempt, rank, step) == (1, 0, 1):
            pids = [int(open(f"child{each}").read().split()[0]) for each in range(2)]
            print("alive", *map(psutil.pid_exists, pids))
    """
    job = sandbox.run(job_with(fault, before), "--max-restarts=1", wrapper="$PY job.py")
    assert "alive True False" in job.lines(0)


@heavy
@pytest.mark.parametrize("flag", ["", "--preload=numpy"])
@pytest.mark.slow_after(1)
def test_a_daemon_lives_as_long_as_the_rank_that_started_it(sandbox, flag):
    fault = """
        import psutil, subprocess
        if (attempt, step) in [(0, 0), (1, 2)]:
            subprocess.run("setsid sh -c 'sleep 999 & echo $!' >> daemons$RANK", shell=True)
        if (attempt, rank, step) == (0, 1, 0):
            if not (child := os.fork()):
                os.setsid()
                forever()
            open("daemons1", "a").write(str(child) + "\\n")
        if (attempt, rank, step) in [(0, 1, 1), (1, 1, 3)]:
            os._exit(3)
        if (attempt, rank, step) == (2, 0, 3):
            for name in "daemons0", "daemons1":
                print("alive", *(psutil.pid_exists(int(pid)) for pid in open(name)))
    """
    job = sandbox.run(job_with(fault), "--max-restarts=2", *flag.split())
    assert job.lines(0)[1:3] == ["alive True True", "alive False False False"]


# Rank 0 is in a step that never ends when rank 1 is lost.
RANK_0_IS_BUSY = """
    if (attempt, rank, step) == (0, 0, 1): open_gate("a"); forever()
    if (attempt, rank, step) == (0, 1, 1): await_gate("a"); os._exit(3)
"""


@heavy
def test_all_ranks_restart_if_one_cannot_be_freed(sandbox):
    job = sandbox.run(job_with(RANK_0_IS_BUSY), "--max-restarts=1", "--grace=1")
    assert beginnings(job, range(2)) == [["0", "1"], ["0", "1"]]
    assert "restart 1 of 1; all ranks restart, as rank 0 was not freed within --grace" in job.err
    assert "Traceback" not in job.err


@heavy
def test_a_survivor_gets_more_than_the_grace_if_its_steps_are_long(sandbox):
    fault = """
        if step == 0:  # To the rank, this step seems to take ten hours.
            from oarlock.recovery import survivor
            survivor.time = type("Later", (), {"monotonic": lambda: time.monotonic() + 36000})
        if (attempt, rank, step) == (0, 0, 2): open_gate("a"); await_gate("b")
        if (attempt, rank, step) == (0, 1, 2): await_gate("a"); os._exit(3)
    """
    job = sandbox.start(job_with(fault), "--max-restarts=1", "--grace=1")
    job.expect("recovering; waiting for rank 0")  # This comes after two seconds.
    sandbox.open_gate("b")
    assert beginnings(job.finish(0), range(2)) == [["0"], ["0", "1"]]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@heavy
@pytest.mark.slow_after(1)
def test_survivors_can_save_when_the_job_is_stopped_before_the_next_attempt(sandbox, number):
    before = "signal.signal(signal.SIGTERM, signal.default_int_handler)"
    setup = set_constant("oarlock.launcher.agent.survivors._SAY_WHY_AFTER", 0.2)
    flags = "--max-restarts=1", ENDLESS_GRACE
    job = sandbox.start(job_with(RANK_0_IS_BUSY, before), *flags, n=3, setup=setup)
    job.expect("recovering; waiting for rank")
    sandbox.status(job, lambda ranks: states(ranks) == ["running", "failed", "waiting"])
    job.signal(number).finish(3)
    assert [job.lines(each)[-1] for each in (0, 2)] == ["saving", "saving"]


@heavy
def test_a_stop_while_the_new_rank_starts_ends_the_survivors(sandbox):
    source = job_with(RANK_1_EXITS, before="if place()[0] == 1: forever()")
    job = sandbox.start(source, "--max-restarts=1").expect("began in attempt 1")
    sandbox.status(job, lambda ranks: ranks[0]["waiting_for"] == [1])
    stacks = sandbox.oarlock("stacks", job.pid).out
    assert "sizes = oarlock.recover(" in stacks
    assert "/recovery/" not in stacks
    assert "another thread" not in stacks
    job.signal(signal.SIGTERM).finish(143)
    assert "rank 1 exited with code 3" in job.report
    assert "the job ended before it had recovered" in job.report


SECOND_SCRIPT = """
    import oarlock
    group = oarlock.init()
    group.barrier()
    print("evaluated as", group.rank, "of", group.size)
"""
TWO_SCRIPTS = "$PY job.py && $PY evaluate.py"


@heavy
def test_the_next_script_of_a_surviving_wrapper_meets_that_of_a_new_one(sandbox):
    sandbox.script(SECOND_SCRIPT, "evaluate.py")
    job = sandbox.run(job_with(RANK_1_EXITS), "--max-restarts=1", wrapper=TWO_SCRIPTS)
    assert [job.lines(each)[-1] for each in (0, 1)] == [f"evaluated as {n} of 2" for n in (0, 1)]


@heavy
def test_spawn_gets_the_results_of_survivors(sandbox):
    start = "print('results', oarlock.spawn(main, nprocs=2, max_restarts=1).results)"
    job = sandbox.python(job_with(RANK_1_EXITS, start=start)).finish(0)
    assert "results [[2, 2, 2, 2], [2, 2, 2, 2]]" in job.out


@heavy
def test_neither_a_survivor_nor_its_agent_gathers_descriptors(sandbox):
    fault = """
        if rank == 0 and step == attempt:
            print("open", *(len(os.listdir(f"/proc/{pid}/fd")) for pid in ("self", os.getppid())))
        if rank == 1 and step == attempt + 1:
            os._exit(3)
    """
    source = job_with(fault, before="import gc; gc.disable()", steps=14)
    job = sandbox.run(source, "--max-restarts=13", "--preload=numpy")
    counts = [line.split()[1:] for line in job.lines(0) if line.startswith("open")]
    for early, late in zip(counts[3], counts[-1], strict=True):
        assert int(late) < int(early) + 10  # A few sockets are open only for a moment.


@heavy
def test_a_rank_is_replaced_on_another_host(sandbox):
    sandbox.script(job_with("if (attempt, rank, step) == (0, 3, 2): os._exit(3)"))
    first, second = [job.finish(0) for job in Cluster(sandbox).both("--max-restarts=1", n=2)]
    assert beginnings(first, [0, 1]) + beginnings(second, [2, 3]) == [["0"]] * 3 + [["0", "1"]]
    for job in first, second:
        assert "of rank 3 alone; recovered in" in job.err


@heavy
def test_an_elastic_job_keeps_its_state_while_hosts_come_and_go(sandbox):
    fault = """
        if step == attempt + 1 < 3:
            print("paused in", attempt)
            pause(state)
    """
    sandbox.script(job_with(fault))
    sandbox.script(SECOND_SCRIPT, "evaluate.py")
    wrapper = sandbox.shell(TWO_SCRIPTS)
    cluster = Cluster(sandbox)
    hub = cluster.hub()
    jobs = cluster.both("--nnodes=1:2", script=wrapper)
    first, second = [job.expect("paused in 0") for job in jobs]
    first.agent().kill()
    second.expect("[0] paused in 1")
    newcomer = cluster.node(None, "--nnodes=1:2", n=2, script=wrapper)
    assert second.finish(0).lines(0)[-2:] == ["sizes 2 1 3 3", "evaluated as 0 of 3"]
    assert newcomer.finish(0).lines(2)[:2] == ["began in attempt 2", "sizes 2 1 3 3"]
    assert second.out.count("began") == 1
    assert "regrouping, as 1 host is joining; recovered in" in second.err
    first.finish(137)
    hub.signal(signal.SIGTERM).finish(143)


@heavy
def test_a_survivor_that_dies_while_its_host_waits_for_others_is_named(sandbox):
    sandbox.script(job_with("if (attempt, step) == (0, 1): print('as', os.getpid()); pause(state)"))
    cluster = Cluster(sandbox)
    hub = cluster.hub()
    jobs = cluster.both("--nnodes=2:3", n=2, setup=TALKATIVE)
    first, second = [job.expect("] as ", 2) for job in jobs]
    alone = "(1 of 2 to 3 hosts are here)"
    earlier = second.err.count(alone)
    first.agent().kill()
    second.expect(alone, earlier + 1)
    os.kill(int(second.lines(2)[-1].split()[1]), signal.SIGKILL)
    sandbox.status(second, lambda ranks: ranks[0]["returncode"] is not None)
    cluster.node(None, "--nnodes=2:3").finish(0)
    assert re.search("rank 2 was killed by SIGKILL.* between two attempts", second.finish(0).err)
    assert second.out.count("sizes 4 3 3 3") == 2
    first.finish(137)
    hub.signal(signal.SIGTERM).finish(143)
