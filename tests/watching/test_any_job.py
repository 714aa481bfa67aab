"""Hangs of jobs that use no framework, or oarlock's own groups."""

import signal

import pytest
from harness import NEVER

LATE_RANK = """
    import oarlock
    def load_batch(): await_gate("a")
    group = oarlock.init()
    if rank == 1 and os.environ["OARLOCK_ATTEMPT"] == "0": load_batch()
    group.barrier()
"""


def test_idle_and_silent_ranks_get_their_stacks_shown_once(sandbox):
    source = """
        def wait_for_a_peer(): await_gate("a")
        if rank == 0: wait_for_a_peer()
        await_gate("a")
    """
    job = sandbox.start(source, "--warn-after=0.1", n=3).expect("in wait_for_a_peer")
    assert "warning: all ranks have been idle and silent for 1 s\nrank 0:" in job.err
    sandbox.open_gate("a")
    assert job.finish(0).err.count("in wait_for_a_peer") == 1


@pytest.mark.heavy
@pytest.mark.parametrize(
    "activity", ["sum(range(300_000)); time.sleep(0.01)", "time.sleep(0.05); print()"]
)
def test_one_rank_that_computes_or_prints_keeps_the_job_from_being_idle(sandbox, activity):
    source = f"""
        import time
        while rank == 1: {activity}
        forever()
    """
    job = sandbox.run(source, "--warn-after=3", "--timeout=7", code=124)
    assert "idle" not in job.err.replace("test_one_rank", "")


def test_warn_after_holds_for_oarlocks_own_groups(sandbox):
    job = sandbox.start(LATE_RANK, "--warn-after=0.7").expect("for rank 1 in barrier() at job.py")
    job.expect("in load_batch").signal(signal.SIGTERM).finish(143)


@pytest.mark.heavy
def test_the_collective_timeout_holds_for_oarlocks_own_groups(sandbox):
    flags = "--collective-timeout=4", f"--warn-after={NEVER}", "--max-restarts=1", "--log-dir=logs"
    sandbox.run(LATE_RANK, *flags)
    (failure,) = sandbox.outcome()["earlier_failures"]
    assert (failure["kind"], failure["rank"], failure["victims"]) == ("collective-timeout", 1, [0])


def test_a_trace_that_cannot_be_written_is_refused_at_once(sandbox):
    (sandbox.folder / "file").touch()
    for path in "file/trace.json", ".":
        assert "that file cannot be written" in sandbox.oarlock("env", "--trace", path, code=2).err
