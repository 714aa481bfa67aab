"""Ranks that outlive their attempt: who is kept, who is replaced, and what the user is told.

The ranks' own side of `recover` is tested in tests/recovery.
"""

import json
import re
import signal
import textwrap

import pytest
from harness import ENDLESS_GRACE, ROOT
from test_evidence import PEER_LOST, error, running
from test_hosts import Cluster

from oarlock.launcher.failure import survival
from oarlock.launcher.failure.evidence import Offer

heavy = pytest.mark.heavy


@pytest.fixture(autouse=True)
def helper_modules(sandbox):
    sandbox.environ["PYTHONPATH"] = str(ROOT / "tests" / "ranks")
    sandbox.environ["OARLOCK_TOKEN"] = "a secret of the test"


def job_with(fault, before="", options=""):
    """Return a script in which `fault` runs before each step, with `attempt` and `step` set."""
    return textwrap.dedent("""
        from surviving import count, pause, place
        def fault(step):
            attempt, rank = place()
        {fault}
        print("began in attempt", place()[0])
        {before}
        print("sizes", *count(4, fault, {options}))
    """).format(
        fault=textwrap.indent(textwrap.dedent(fault), "    "), before=before, options=options
    )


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


def test_a_rank_that_always_fails_uses_up_the_restarts(sandbox):
    fault = "if (rank, step) == (1, 2): 1 / 0"
    job = sandbox.run(job_with(fault), "--max-restarts=1", code=1)
    assert beginnings(job, range(2)) == [["0"], ["0", "1"]]
    assert "rank 1 raised ZeroDivisionError" in job.report
    assert "exit code 1" in job.report


@pytest.mark.parametrize(
    "flag",
    [
        "",
        pytest.param("--collective-timeout=3", marks=heavy),
        pytest.param("--stall-timeout=5", marks=heavy),
    ],
)
def test_a_rank_that_hangs_past_a_timeout_is_replaced(sandbox, flag):
    """On a busy machine a timeout may also pass at a rank's start, which costs another restart."""
    fault = f"""
        if (rank, step) == (1, 2) and not os.path.exists("hung"):
            open("hung", "w")
            forever()
        if {not flag} and (attempt, step) == (0, 2):
            import oarlock
            oarlock.init(timeout=0.5)
    """
    job = sandbox.run(job_with(fault), "--max-restarts=20", *flag.split())
    assert re.search("of rank 1 alone; recovered in .* from step 2", job.err)


def test_the_lost_ranks_children_end_and_the_survivors_stay(sandbox):
    before = (
        "import subprocess, psutil; "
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


@pytest.mark.parametrize(
    ("before", "options", "fault", "why"),
    [
        ("", "refusal='the state is sharded'", "", "the state is sharded"),
        (
            "",
            "",
            "if (attempt, rank, step) == (0, 0, 1): open_gate('a'); forever()",
            "rank 0 was not freed within --grace",
        ),
    ],
    ids=["refused", "stuck"],
)
def test_all_ranks_restart_if_one_cannot_go_on(sandbox, before, options, fault, why):
    wait = "await_gate('a'); " if fault else ""
    fault += f"\nif (attempt, rank, step) == (0, 1, 1): {wait}os._exit(3)"
    grace = "--grace=1" if wait else ENDLESS_GRACE
    job = sandbox.run(job_with(fault, before, options), "--max-restarts=1", grace)
    assert beginnings(job, range(2)) == [["0", "1"], ["0", "1"]]
    assert f"restart 1 of 1; all ranks restart, as {why}" in job.err
    assert "Traceback" not in job.err


def test_a_stop_during_a_recovery_ends_the_survivors(sandbox):
    before = "if place()[0] == 1: forever()"
    fault = "if (attempt, rank, step) == (0, 1, 1): os._exit(3)"
    job = sandbox.start(job_with(fault, before), "--max-restarts=1").expect("began in attempt 1")
    sandbox.status(job, lambda ranks: ranks[0]["waiting_for"] == [1])
    assert "surviving.py" in sandbox.oarlock("stacks", job.pid).out
    job.signal(signal.SIGTERM).finish(143)
    assert "rank 1 exited with code 3" in job.err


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
            pause()
    """
    sandbox.script(job_with(fault))
    cluster = Cluster(sandbox)
    hub = cluster.hub()
    first, second = [job.expect("paused in 0") for job in cluster.both("--nnodes=1:2")]
    first.agent().kill()
    second.expect("[0] paused in 1")
    newcomer = cluster.node(None, "--nnodes=1:2", n=2)
    assert second.finish(0).lines(0)[-1] == "sizes 2 1 3 3"
    assert newcomer.finish(0).lines(2) == ["began in attempt 2", "sizes 2 1 3 3"]
    assert second.out.count("began") == 1
    assert "regrouping, as 1 host is joining; recovered in" in second.err
    first.finish(137)
    hub.signal(signal.SIGTERM).finish(143)
