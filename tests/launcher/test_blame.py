"""A failed job's report names the rank that caused the failure, and says what happened to it.

These tests run real jobs, to check that the evidence reaches the agent. test_evidence.py and
test_policy.py check in-process how the evidence is weighed.

After a failure, the agent soon sends SIGTERM to every rank. Where a test needs a rank to get to
its own end, that rank ignores SIGTERM and the job has `ENDLESS_GRACE`.
"""

import ctypes
import os
import re
import signal

import pytest
from harness import ENDLESS_GRACE, FIRST_LINE, NO_HURRY

heavy = pytest.mark.heavy

WRAPPER = "$PY job.py; code=$?; echo wrapped up; exit $code"

# The thread keeps its process alive after the script has ended, until gate "b" opens.
LIVE_THREAD = "threading.Thread(target=await_gate, args=['b']).start()"


def test_the_report_has_the_traceback_of_a_rank_that_is_not_shown(sandbox):
    source = """
        print("pid", os.getpid())
        if rank == 3:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            import no_such_module
        forever()
    """
    flags = ENDLESS_GRACE, "--show-ranks=0", "--log-dir=logs"
    job = sandbox.run(source, *flags, n=4, code=1, env={"API_KEY": "hunter2"})
    log = sandbox.folder / "logs" / "workerlog.3"
    pid = int(log.read_text().split()[1])
    assert "rank 3 raised ModuleNotFoundError: No module named 'no_such_module'" in job.report
    assert f'job.py", line {FIRST_LINE + 3}, in <module>' in job.report
    assert f"pid {pid} on {os.uname().nodename}" in job.report
    assert str(log) in job.report
    assert re.search(r"stopped +ranks 0-2", job.report)
    assert job.err.count("Traceback") == log.read_text().count("Traceback") == 1

    outcome = sandbox.outcome()
    failure = outcome["failure"]
    assert (outcome["status"], outcome["exit_code"]) == ("failed", 1)
    assert outcome["returncodes"] == [-15, -15, -15, 1]
    assert (failure["kind"], failure["rank"], failure["pid"]) == ("exception", 3, pid)
    assert not any("hunter2" in path.read_text() for path in log.parent.iterdir())


# Each fault has the code that rank 1 runs, the job's exit code, and words from the report.
FAULTS = {
    "raises": ("raise KeyError('k')", 1, "raised KeyError: 'k'"),
    "raises-with-thread": (f"{LIVE_THREAD}; raise KeyError('k')", 1, "raised KeyError: 'k'"),
    "exits-with-thread": (f"{LIVE_THREAD}; sys.exit(3)", 3, "called exit(3) at"),
    "raises-exit-with-thread": (f"{LIVE_THREAD}; raise SystemExit(4)", 4, "called exit(4)"),
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", 137, "SIGKILL"),
    "leaves": ("sys.exit(0)", 1, "exited with code 0 while others still needed it"),
}


@pytest.mark.parametrize(
    ("fault", "how"),
    [
        ("raises-with-thread", "direct"),
        ("killed", "wrapped"),
        ("exits-with-thread", "wrapped"),
        ("raises-exit-with-thread", "direct"),
        ("raises", "wrapped"),
        ("leaves", "direct"),
        ("raises", "direct"),
        ("raises-with-thread", "wrapped"),
        ("exits-with-thread", "direct"),
        ("raises-exit-with-thread", "wrapped"),
        ("killed", "direct"),
        ("leaves", "wrapped"),
    ],
)
@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(6)
def test_a_rank_that_never_reaches_a_barrier_is_named(sandbox, fault, how):
    statement, code, summary = FAULTS[fault]
    # Rank 1's thread lives until rank 0 exits, so the failure must be noticed before rank 1's exit.
    source = f"""
        import atexit, oarlock, threading
        group = oarlock.init()
        if rank == 1:
            await_gate("a")
            {statement}
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        atexit.register(open_gate, "b")
        open_gate("a")
        group.barrier()
    """
    wrapper = None
    if how == "wrapped":
        wrapper = f"trap '' TERM; {WRAPPER}"
    job = sandbox.run(source, ENDLESS_GRACE, wrapper=wrapper, code=code, setup=NO_HURRY)
    assert summary in re.search(r"^rank 1 .*", job.report, re.MULTILINE)[0]
    assert f"rank 0, waiting in barrier() at job.py:{FIRST_LINE + 8}" in job.report
    assert "PeerLost" not in job.err


def test_the_order_of_exits_does_not_decide(sandbox):
    source = """
        import atexit, numpy as np, oarlock
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        def wait_for_a_victims_exit():
            await_gate("a")
            print("hook finished")
        group = oarlock.init()
        for step in range(100):
            if rank == 2 and step == 50:
                atexit.register(wait_for_a_victims_exit)
                raise ValueError("the cause")
            try:
                group.all_reduce(np.ones(3))
            except oarlock.PeerLost as error:
                print(error)
                atexit.register(open_gate, "a")
                raise
    """
    job = sandbox.run(source, ENDLESS_GRACE, n=3, code=1)
    assert "rank 2 raised ValueError: the cause" in job.report
    assert "hook finished" in job.out
    assert "cannot finish: rank 2 raised ValueError: the cause" in job.out
    assert job.err.count("Traceback") == 1


@pytest.mark.parametrize("wrapper", [None, WRAPPER], ids=["direct", "wrapped"])
@pytest.mark.parametrize(
    "linger",
    ["atexit.register(forever)", "threading.Thread(target=forever).start()"],
    ids=["hook", "thread"],
)
@pytest.mark.heavy_after(2)
def test_an_endless_exit_hook_or_thread_does_not_keep_the_job_alive(sandbox, linger, wrapper):
    source = f"import atexit, threading; {linger}; 1 / 0"
    job = sandbox.run(source, "--grace=0.4", wrapper=wrapper, n=1, code=1)
    assert "rank 0 raised ZeroDivisionError" in job.report


@heavy
def test_a_barrier_in_a_finally_block_does_not_hide_the_cause(sandbox):
    source = """
        import numpy as np, oarlock
        group = oarlock.init()
        try:
            if rank == 0:
                raise ValueError("the cause")
            group.all_reduce(np.ones(1))
        finally:
            group.barrier()
    """
    job = sandbox.run(source, ENDLESS_GRACE, code=1, setup=NO_HURRY)
    assert "\nrank 0 raised ValueError: the cause" in job.report


def test_a_rank_that_ignores_sigterm_is_killed_after_the_grace(sandbox):
    # Rank 1 fails by exiting at once, so it is gone before the grace period begins.
    source = """
        if rank == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            open_gate("a")
            forever()
        await_gate("a")
        os._exit(3)
    """
    job = sandbox.run(source, "--grace=0.2", code=3)
    assert "killing rank 0, still running after --grace 0.2" in job.err
    assert "rank 1 exited with code 3" in job.report


@pytest.mark.parametrize(
    ("number", "wrapper"),
    [
        pytest.param(signal.SIGSEGV, None, id="SIGSEGV-direct"),
        pytest.param(signal.SIGABRT, WRAPPER, id="SIGABRT-wrapped"),
        pytest.param(signal.SIGBUS, WRAPPER, id="SIGBUS-wrapped"),
        pytest.param(signal.SIGSEGV, WRAPPER, id="SIGSEGV-wrapped"),
        pytest.param(signal.SIGBUS, None, id="SIGBUS-direct"),
        pytest.param(signal.SIGABRT, None, id="SIGABRT-direct"),
    ],
)
@pytest.mark.heavy_after(1)
@pytest.mark.slow_after(3)
def test_a_fatal_signal_is_named_with_its_python_line(sandbox, number, wrapper):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if rank == 1:
            signal.raise_signal({int(number)})
        forever()
    """
    job = sandbox.run(source, wrapper=wrapper, code=128 + number)
    summary = rf"rank 1 was killed by {number.name} .* at .*job.py:{FIRST_LINE + 3}\n"
    assert re.search(summary, job.report)
    assert "    signal.raise_signal(" in job.report


def test_the_last_rank_to_exit_can_still_fail_the_job(sandbox):
    job = sandbox.start("if rank == 1: await_gate('a'); os._exit(3)")
    sandbox.status(job, lambda ranks: ranks[0]["state"] == "exited")
    sandbox.open_gate("a")
    assert "rank 1 exited with code 3" in job.finish(3).report


def test_without_a_traceback_the_report_quotes_stderr(sandbox):
    program = 'if [ $RANK = 1 ]; then echo "no such dataset" >&2; exit 7; fi; sleep 600'
    job = sandbox.launch("-n", 2, "--show-ranks=0", "sh", "-c", program).finish(7)
    assert "  no such dataset" in job.report


def test_the_same_error_is_shown_once_and_a_different_one_is_not_lost(sandbox):
    source = """
        import oarlock
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        oarlock.Store().barrier()
        raise ValueError(["common", "common", "odd", "common"][rank])
    """
    job = sandbox.run(source, ENDLESS_GRACE, n=4, code=1)
    assert job.err.count("Traceback") == 2
    assert "ValueError: odd" in job.err
    assert "ValueError: common" in job.err


@pytest.mark.parametrize("then", ["pass", "previous(*error)"], ids=["alone", "chained"])
@pytest.mark.heavy_after(1)
def test_a_scripts_own_excepthook_runs_and_hides_nothing(sandbox, then):
    source = f"""
        import threading
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        previous = sys.excepthook
        def hook(*error):
            print("custom", file=sys.stderr)
            {then}
        sys.excepthook = hook
        {LIVE_THREAD}
        raise KeyError("k")
    """
    job = sandbox.start(source, ENDLESS_GRACE, n=1).expect("[0] custom")
    sandbox.status(job, lambda ranks: ranks[0]["state"] == "failed")
    sandbox.open_gate("b")
    assert "rank 0 raised KeyError: 'k'" in job.finish(1).report


def test_errors_that_the_script_survives_are_no_failure(sandbox):
    source = """
        import subprocess, threading
        try:
            sys.exit(5)
        except SystemExit:
            pass
        try:
            1 / 0
        except ZeroDivisionError as error:
            sys.last_value = error
            sys.last_traceback = None
            sys.excepthook(*sys.exc_info())
        for target in (lambda: {}["in a thread"]), (lambda: sys.exit(1)):
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()
        subprocess.run([sys.executable, "-c", "raise OSError('in a child')"])
        if not os.fork():
            raise OSError("in a fork")
        os.wait()
    """
    job = sandbox.run(source, n=1)
    for text in "ZeroDivisionError", "in a thread", "OSError: in a child", "OSError: in a fork":
        assert text in job.err


@heavy
def test_a_wrapper_may_survive_a_script_that_fails(sandbox):
    wrapper = "$PY -c 'import optional_extra' || $PY job.py && $PY job.py"
    job = sandbox.run("import oarlock; oarlock.init().barrier(); print('ran')", wrapper=wrapper)
    assert job.lines(1) == ["ran", "ran"]
    assert "[1] ModuleNotFoundError: No module named 'optional_extra'" in job.err


@heavy
def test_a_wrapper_that_swallows_the_exit_code_hides_nothing_from_peers(sandbox):
    source = """
        import oarlock
        group = oarlock.init()
        assert rank == 0, "the cause"
        group.barrier()
    """
    job = sandbox.run(source, wrapper="$PY job.py; echo done", code=1)
    assert "rank 1 raised AssertionError: the cause" in job.report


def test_only_the_exit_that_ends_the_script_counts(sandbox):
    source = """
        try:
            sys.exit(2)
        except SystemExit as caught:
            assert caught.code == 2
            if rank == 0:
                sys.exit(0)
            if rank == 1:
                raise SystemExit
            exit()
    """
    assert sandbox.run(source, n=3).err == ""


@pytest.mark.parametrize(
    ("wrapper", "code", "quoted"),
    [
        ("$PY job.py; code=$?; $PY -c pass; exit $code", 1, "Traceback"),
        ("$PY job.py || true; cp /no/such/file .", 1, "/no/such/file"),
        ("$PY job.py; exit 7", 7, "Traceback"),
    ],
    ids=["another-script", "another-error", "another-code"],
)
@pytest.mark.heavy_after(1)
def test_a_wrapper_that_goes_on_and_then_fails_gets_both_facts_reported(
    sandbox, wrapper, code, quoted
):
    flags = ENDLESS_GRACE, "--show-ranks=none"
    job = sandbox.run("{}['k']", *flags, wrapper=wrapper, n=1, code=code, setup=NO_HURRY)
    assert f"rank 0 exited with code {code}, after an earlier KeyError: 'k'" in job.report
    assert quoted in job.report


def test_a_rank_that_finishes_early_is_blamed_although_it_is_slow_to_exit(sandbox):
    source = """
        import atexit
        def never_exit():
            open_gate("a")
            forever()
        if rank == 1:
            atexit.register(never_exit)
        else:
            await_gate("a")
            raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
    """
    job = sandbox.run(source, "--grace=0.5", code=1)
    assert "\nrank 1 left the group while others still needed it" in job.report


@heavy
def test_a_rank_that_is_dying_when_the_job_stops_does_not_count_as_stopped(sandbox):
    source = """
        if rank == 0:
            await_gate("a")
            os._exit(3)
        print("pid", os.getpid(), flush=True)
        forever()
    """
    job = sandbox.start(source, ENDLESS_GRACE).expect("pid")
    pid = int(job.out.split()[-1])
    # The agent cannot reap a process until its tracer has, which makes the death last.
    ptrace_seize = 0x4206
    if ctypes.CDLL(None).ptrace(ptrace_seize, pid, None, None):
        pytest.skip("needs ptrace")
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    sandbox.open_gate("a")
    job.expect("the job has failed; stopping it")
    os.waitpid(pid, 0)
    job.finish(3)
    assert re.search("also failed +rank 1", job.report)
    assert "stopped" not in job.report
