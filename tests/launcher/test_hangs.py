import re
import signal

import pytest
from harness import FIRST_LINE

STRAGGLER = """
    import oarlock
    group = oarlock.init()
    group.barrier()
    oarlock.init(timeout={timeout})
    def load_data():
        await_gate("a")
    if rank == 1:
        load_data()
    group.barrier()
"""


def test_an_absent_rank_is_named_with_its_stack_before_the_timeout(sandbox):
    job = sandbox.start(STRAGGLER.format(timeout=6), n=3).expect("in load_data")
    sandbox.open_gate("a")
    job.finish(0)
    assert job.err.count("warning") == 1
    assert "another thread" not in job.err
    assert re.search(
        rf"has waited .* for rank 1 in barrier\(\) at job.py:{FIRST_LINE + 8}\nrank 1:", job.err
    )


def test_a_timeout_blames_the_absent_rank(sandbox):
    job = sandbox.run(STRAGGLER.format(timeout=0.5), "--log-dir", "logs", n=3, code=1)
    assert "rank 1 kept the others waiting until they timed out" in job.report
    assert "in load_data" in job.report
    assert "oarlock.CollectiveTimeout: barrier()" in "".join(
        p.read_text() for p in sandbox.folder.glob("logs/worker*")
    )


def test_a_mismatch_blames_the_odd_one_out(sandbox):
    job = sandbox.run(
        "import numpy, oarlock; oarlock.init().all_reduce(numpy.ones(3 + (rank == 0)))", n=3, code=1
    )
    assert "rank 0 made a different collective call than the others" in job.report
    assert "ranks 1, 2: all_reduce(float64[3], op='sum')" in job.report


def test_a_script_may_handle_a_lost_peer(sandbox):
    source = """
        import oarlock
        group = oarlock.init()
        for _ in range(2 * (rank == 0)):
            try:
                group.barrier()
            except oarlock.PeerLost as error:
                print(error)
    """
    first, second = sandbox.run(source).lines(0)
    assert first.endswith("cannot finish: rank 1 exited with code 0")
    assert second.startswith("an earlier call on this group failed")


def test_a_rank_that_is_done_may_exit_while_others_finish_the_last_call(sandbox):
    source = "import numpy as np, oarlock\nx = oarlock.init().all_reduce(np.ones(10**6))\nassert x.min() == 5\nos._exit(0)"
    assert sandbox.run(source, n=5).err == ""


def test_stall_timeout_shows_merged_stacks(sandbox):
    source = """
        import oarlock
        def usual(): forever()
        def odd(): forever()
        oarlock.Store().barrier()
        (odd if rank == 2 else usual)()
    """
    report = sandbox.run(source, "--stall-timeout", "4", n=3, code=124).report
    assert "no rank wrote anything for 4 s" in report
    assert report.index("rank 2:") < report.index("in odd") < report.index("ranks 0, 1:")
    assert report.count("in usual") == 1


def test_output_keeps_a_job_from_stalling(sandbox):
    job = sandbox.oarlock(
        "launch",
        "--stall-timeout",
        "1.5",
        "sh",
        "-c",
        "for i in $(seq 25); do printf .; sleep 0.1; done",
    )
    assert job.lines(0) == ["." * 25]


@pytest.mark.parametrize(
    ("hang", "shown"),
    [
        ("sum(range(10**15))", "sum(range"),
        ("import threading; threading.Thread(target=forever).start()", "another thread"),
    ],
    ids=["holding-the-gil", "joining-a-thread"],
)
def test_exit_timeout_shows_where_a_rank_is_stuck(sandbox, hang, shown):
    source = f"""
        if rank == 1:
            open_gate("a")
            {hang}
        await_gate("a")
    """
    report = sandbox.run(source, "--exit-timeout", "1", code=124).report
    assert "rank 1 still ran 1 s after the first had finished" in report
    assert shown in report


def test_a_wrappers_helper_does_not_hide_the_scripts_stack(sandbox):
    sandbox.script(
        "def helper(): open_gate('b'); forever()\nawait_gate('a'); helper()", "helper.py"
    )
    source = "def train(): forever()\nopen_gate('a'); await_gate('b'); print('ready'); train()"
    job = sandbox.start(source, wrapper="$PY helper.py & exec $PY job.py", n=1).expect("ready")
    stacks = sandbox.oarlock("stacks", job.pid).out
    job.signal(signal.SIGTERM).finish(143)
    assert "in train" in stacks
    assert "in helper" in stacks
