import os
import re
import signal

import pytest
from harness import FIRST_LINE

WRAPPERS = [None, "$PY job.py; code=$?; echo wrapped up; exit $code"]
LIVE_THREAD = "import threading; threading.Thread(target=forever).start(); "


def test_the_report_has_the_traceback_of_a_rank_that_is_not_shown(sandbox):
    source = """
        print("pid", os.getpid())
        if rank == 3:
            import no_such_module
        forever()
    """
    secret = {"API_KEY": "hunter2"}
    job = sandbox.run(source, "--show-ranks", "0", "--log-dir", "logs", n=4, code=1, env=secret)
    log = sandbox.folder / "logs" / "workerlog.3"
    pid = int(log.read_text().split()[1])
    assert "rank 3 raised ModuleNotFoundError: No module named 'no_such_module'" in job.report
    assert f'job.py", line {FIRST_LINE + 2}, in <module>' in job.report
    assert f"pid {pid} on {os.uname().nodename}" in job.report
    assert str(log) in job.report
    assert re.search(r"stopped +ranks 0-2", job.report)
    assert job.err.count("Traceback") == log.read_text().count("Traceback") == 1

    outcome = sandbox.outcome()
    assert (outcome["status"], outcome["exit_code"]) == ("failed", 1)
    assert outcome["returncodes"] == [-15, -15, -15, 1]
    assert [outcome["failure"][key] for key in ("kind", "rank", "pid")] == ["exception", 3, pid]
    assert not any("hunter2" in path.read_text() for path in log.parent.iterdir())


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=["direct", "wrapped"])
@pytest.mark.parametrize(
    ("fault", "code", "summary"),
    [
        ("raise KeyError('k')", 1, "raised KeyError: 'k'"),
        (LIVE_THREAD + "raise KeyError('k')", 1, "raised KeyError: 'k'"),
        (LIVE_THREAD + "sys.exit(3)", 3, "called exit(3) at"),
        (LIVE_THREAD + "raise SystemExit(4)", 4, "called exit(4)"),
        ("os.kill(os.getpid(), 9)", 137, "SIGKILL"),
        ("sys.exit(0)", 1, "exited with code 0 while others still needed it"),
    ],
    ids=[
        "raises",
        "raises-with-thread",
        "exits-with-thread",
        "raises-exit-with-thread",
        "killed",
        "leaves",
    ],
)
def test_a_rank_that_never_reaches_a_barrier_is_named(sandbox, wrapper, fault, code, summary):
    source = f"""
        import oarlock
        group = oarlock.init()
        if rank == 1:
            await_gate("a")
            {fault}
        open_gate("a")
        group.barrier()
    """
    job = sandbox.run(source, "--grace", "4", wrapper=wrapper, code=code)
    assert summary in re.search(r"^rank 1 .*", job.report, re.MULTILINE)[0]
    assert f"rank 0, waiting in barrier() at job.py:{FIRST_LINE + 6}" in job.report
    assert "PeerLost" not in job.err


def test_the_order_of_exits_does_not_decide(sandbox):
    source = """
        import atexit, numpy as np, oarlock
        group = oarlock.init()
        for step in range(100):
            if rank == 2 and step == 50:
                atexit.register(lambda: (await_gate("a"), print("hook finished")))
                raise ValueError("the cause")
            try:
                group.all_reduce(np.ones(3))
            except oarlock.PeerLost as error:
                print(error)
                atexit.register(open_gate, "a")
                raise
    """
    job = sandbox.run(source, "--grace", "30", n=4, code=1)
    assert "rank 2 raised ValueError: the cause" in job.report
    assert "hook finished" in job.out
    assert "cannot finish: rank 2 raised ValueError: the cause" in job.out
    assert job.err.count("Traceback") == 1


def test_an_endless_exit_hook_does_not_keep_the_job_alive(sandbox):
    job = sandbox.run("import atexit; atexit.register(forever); 1 / 0", "--grace", "1", n=1, code=1)
    assert "rank 0 raised ZeroDivisionError" in job.report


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
    job = sandbox.run(source, code=1)
    assert "\nrank 0 raised ValueError: the cause" in job.report


def test_a_rank_that_ignores_sigterm_is_killed_after_the_grace(sandbox):
    source = """
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: forever())
            open_gate("a")
            forever()
        await_gate("a")
        raise RuntimeError("the cause")
    """
    job = sandbox.run(source, "--grace", "0.5", code=1)
    assert "killing rank 0, still running after --grace 0.5" in job.err
    assert "rank 1 raised RuntimeError: the cause" in job.report


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=["direct", "wrapped"])
@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT])
def test_a_fatal_signal_is_named_with_its_python_line(sandbox, number, wrapper):
    source = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if rank == 1:
            signal.raise_signal({int(number)})
        forever()
    """
    job = sandbox.run(source, wrapper=wrapper, code=128 + number)
    assert re.search(
        rf"rank 1 was killed by {number.name} .* at .*job.py:{FIRST_LINE + 3}\n", job.report
    )
    assert "    signal.raise_signal(" in job.report


def test_the_last_rank_to_exit_can_still_fail_the_job(sandbox):
    job = sandbox.start("if rank == 1: await_gate('a'); os._exit(3)")
    sandbox.status(job, lambda ranks: ranks[0]["state"] == "exited")
    sandbox.open_gate("a")
    assert "rank 1 exited with code 3" in job.finish(3).report


def test_without_a_traceback_the_report_quotes_stderr(sandbox):
    program = 'if [ $RANK = 1 ]; then echo "no such dataset" >&2; exit 7; fi; sleep 60'
    job = sandbox.oarlock("launch", "-n", "2", "--show-ranks", "0", "sh", "-c", program, code=7)
    assert "  no such dataset" in job.report


def test_the_same_error_is_shown_once_and_a_different_one_is_not_lost(sandbox):
    source = """
        import oarlock
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        oarlock.init().barrier()
        raise ValueError("odd" if rank == 2 else "common")
    """
    job = sandbox.run(source, n=4, code=1)
    assert job.err.count("Traceback") == 2
    assert "ValueError: odd" in job.err
    assert "ValueError: common" in job.err


@pytest.mark.parametrize(
    "hook",
    [
        "lambda *a: print('custom', file=sys.stderr)",
        "lambda *a, old=sys.excepthook: (print('custom', file=sys.stderr), old(*a))",
    ],
)
def test_a_scripts_own_excepthook_runs_and_hides_nothing(sandbox, hook):
    job = sandbox.run(
        f"sys.excepthook = {hook}\n{LIVE_THREAD}raise KeyError('k')", "--grace", "1", n=1, code=1
    )
    assert "[0] custom" in job.err
    assert "rank 0 raised KeyError: 'k'" in job.report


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
            sys.last_value, sys.last_traceback = error, None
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


def test_a_wrapper_may_survive_a_script_that_fails(sandbox):
    wrapper = "$PY -c 'import optional_extra' || $PY job.py && $PY job.py"
    job = sandbox.run("import oarlock; oarlock.init().barrier(); print('ran')", wrapper=wrapper)
    assert job.lines(1) == ["ran", "ran"]
    assert "[1] ModuleNotFoundError: No module named 'optional_extra'" in job.err


def test_a_wrapper_that_swallows_the_exit_code_hides_nothing_from_peers(sandbox):
    source = """
        import oarlock
        group = oarlock.init()
        assert rank == 0, "the cause"
        group.barrier()
    """
    job = sandbox.run(source, wrapper="$PY job.py; echo done", code=1)
    assert "rank 1 raised AssertionError: the cause" in job.report


@pytest.mark.parametrize("then", ["sys.exit(0)", "raise SystemExit", "exit()"])
def test_only_the_exit_that_ends_the_script_counts(sandbox, then):
    assert (
        sandbox.run(
            f"try:\n    sys.exit(2)\nexcept SystemExit as e:\n    assert e.code == 2; {then}"
        ).err
        == ""
    )


@pytest.mark.parametrize(
    ("wrapper", "code", "quoted"),
    [
        ("$PY job.py; code=$?; $PY -c pass; exit $code", 1, "Traceback"),
        ("$PY job.py || true; cp /no/such/file .", 1, "/no/such/file"),
        ("$PY job.py; exit 7", 7, "Traceback"),
    ],
)
def test_a_wrapper_that_goes_on_and_then_fails_gets_both_facts_reported(
    sandbox, wrapper, code, quoted
):
    report = sandbox.run("{}['k']", "--show-ranks", "none", wrapper=wrapper, n=1, code=code).report
    assert f"rank 0 exited with code {code}, after an earlier KeyError: 'k'" in report
    assert quoted in report


def test_a_rank_that_finishes_early_is_blamed_although_it_is_slow_to_exit(sandbox):
    source = """
        import atexit
        if rank == 1:
            atexit.register(lambda: (open_gate("a"), forever()))
        else:
            await_gate("a")
            raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
    """
    job = sandbox.run(source, "--grace", 1, code=1)
    assert "\nrank 1 left the group while others still needed it" in job.report
