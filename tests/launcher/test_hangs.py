"""Jobs that neither fail nor end: ranks that are late for a collective, and the job's timeouts.

Every timeout here must fire. test_timeouts.py checks with a fake clock when each one is due.
"""

import re
import signal
import time

import pytest
from harness import FIRST_LINE, set_constant

# Rank 0 enters its last barrier only once rank 1 is inside `load_data`, where it waits at gate "a".
LATE_RANK = """
    import oarlock
    group = oarlock.init()
    group.barrier()
    def load_data():
        open_gate("b")
        await_gate("a")
    if rank == 1:
        load_data()
    await_gate("b")
    {before_the_barrier}
    group.barrier()
"""


def test_an_absent_rank_is_named_with_its_stack_and_the_job_goes_on(sandbox):
    warn_soon = set_constant("oarlock.rendezvous.store.wait.WARN_AFTER", 0.1).strip()
    source = LATE_RANK.format(before_the_barrier=f"if rank == 0: {warn_soon}")
    job = sandbox.start(source).expect("in load_data")
    sandbox.open_gate("a")
    job.finish(0)
    assert job.err.count("warning") == 1
    assert "another thread" not in job.err
    warning = rf"has waited .* for rank 1 in barrier\(\) at job.py:{FIRST_LINE + 10}\nrank 1:"
    assert re.search(warning, job.err)


def test_a_timeout_blames_the_absent_rank(sandbox):
    source = LATE_RANK.format(before_the_barrier="oarlock.init(timeout=0.2)")
    job = sandbox.run(source, "--log-dir=logs", code=1)
    assert "rank 1 kept the others waiting until they timed out" in job.report
    assert "in load_data" in job.report
    log = sandbox.folder / "logs" / "workerlog.0"
    assert "oarlock.CollectiveTimeout: barrier()" in log.read_text()


def test_a_mismatch_blames_the_odd_one_out(sandbox):
    source = """
        import numpy as np, oarlock
        sizes = [4, 3, 3]
        oarlock.init().all_reduce(np.ones(sizes[rank]))
    """
    job = sandbox.run(source, n=3, code=1)
    assert "rank 0 made a different collective call than the others" in job.report
    assert "ranks 1, 2: all_reduce(float64[3], op='sum')" in job.report


@pytest.mark.heavy
def test_a_script_may_handle_a_lost_peer(sandbox):
    source = """
        import oarlock
        group = oarlock.init()
        if rank == 0:
            for _ in range(2):
                try:
                    group.barrier()
                except oarlock.PeerLost as error:
                    print(error)
    """
    first, second = sandbox.run(source).lines(0)
    assert first.endswith("cannot finish: rank 1 exited with code 0")
    assert second.startswith("an earlier call on this group failed")


@pytest.mark.heavy
def test_a_rank_that_is_done_may_exit_while_others_finish_the_last_call(sandbox):
    source = """
        import numpy as np, oarlock
        total = oarlock.init().all_reduce(np.ones(10**6))
        assert total.min() == 5
        os._exit(0)
    """
    assert sandbox.run(source, n=5).err == ""


def test_a_silent_job_stalls_and_its_ranks_are_asked_for_their_stacks(sandbox):
    job = sandbox.launch("-n", 2, "--stall-timeout=0.2", "sleep", 600).finish(124)
    assert "no rank wrote anything for 0.20 s" in job.report
    assert "ranks 0, 1: no stack" in job.report


@pytest.mark.heavy
def test_a_job_stalls_only_after_a_silence(sandbox):
    """The rank writes for twice the timeout, without ever finishing a line.

    On a busy machine it may be held up, and stall early. So the test does not count the writes. It
    checks that the rank really was silent for the whole timeout at some point.
    """
    source = """
        import time
        for _ in range(40):
            print(time.monotonic(), end=" ")
            time.sleep(0.05)
        forever()
    """
    started = time.monotonic()
    job = sandbox.run(source, "--stall-timeout=1", n=1, code=124)
    ended = time.monotonic()
    printed = [float(word) for word in "".join(job.lines(0)).split()]
    times = [started, started, *printed, ended]
    # The rank reads each time before it writes it, so a silence may span two of the intervals.
    longest_silence = max(times[index + 2] - times[index] for index in range(len(times) - 2))
    assert longest_silence >= 1


def test_exit_timeout_shows_where_each_rank_is_stuck(sandbox):
    # Each rank says "ready" on the very line where it gets stuck, so its stack is settled by then.
    source = """
        import threading
        def usual():
            print("ready"); select.select([], [], [])
        def hold_the_gil():
            print("ready"); sum(range(10**15))
        def outlive_the_script():
            print("ready"); select.select([], [], [])
        if rank in (0, 1):
            usual()
        elif rank == 2:
            await_gate("b")
            hold_the_gil()
        elif rank == 3:
            threading.Thread(target=outlive_the_script).start()
        else:
            await_gate("a")
    """
    job = sandbox.start(source, "--exit-timeout=0.1", n=5).expect("ready", 3)
    sandbox.open_gate("b")  # Rank 2 starts last, because it keeps a core busy.
    job.expect("ready", 4)
    sandbox.open_gate("a")
    report = job.finish(124).report
    assert "ranks 0-3 still ran 0.10 s after the first had finished" in report
    # Equal stacks are shown once, and after the stacks that fewer ranks have.
    assert report.index("rank 2:") < report.index("sum(range") < report.index("ranks 0, 1:")
    assert report.count("in usual") == 1
    assert report.index("rank 3, another thread:") < report.index("in outlive_the_script")


@pytest.mark.heavy
def test_a_wrappers_helper_does_not_hide_the_scripts_stack(sandbox):
    helper = """
        def helper():
            open_gate("b")
            forever()
        await_gate("a")
        helper()
    """
    source = """
        def train():
            print("ready")
            forever()
        open_gate("a")
        await_gate("b")
        train()
    """
    sandbox.script(helper, "helper.py")
    job = sandbox.start(source, wrapper="$PY helper.py & exec $PY job.py", n=1).expect("ready")
    stacks = sandbox.oarlock("stacks", job.pid).out
    job.signal(signal.SIGTERM).finish(143)
    assert "in train" in stacks
    assert "in helper" in stacks
