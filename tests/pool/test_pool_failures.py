"""Errors, interrupts and deaths in a pool whose caller is a script."""

import json
import os
import signal
import sys

import psutil
import pytest
from harness import FIRST_LINE

START = """
    import ctypes, time, numpy as np, oarlock
    def me(): return int(os.environ["RANK"])
    def fails(call, *args, kind=oarlock.RankFailed):
        try:
            call(*args)
        except kind as error:
            return error
        raise AssertionError("the call has not failed")
    def total(): return group.all_reduce(np.full(1, me() + 1.0))[0]
"""
START_LINES = START.lstrip("\n").count("\n")


def script(source):
    return START + source.replace("\n    ", "\n").lstrip("\n")


def test_an_error_costs_only_its_call(sandbox):
    source = """
        def mistake():
            if me() == 1:
                raise KeyError("typo")
            if me() == 0:
                group.all_reduce(np.full(1, 100.0))
            forever()
        pool = oarlock.Pool(3, log_dir="logs")
        pool.execute("import oarlock; group = oarlock.init()")
        pool.on([0, 1]).execute("pair = group.subgroup([0, 1])")
        error = fails(pool.run, mistake)
        print(error.rank, repr(error.__cause__), error, sep="\\n")
        assert pool.run(total) == [6, 6, 6]
        assert pool.on([0, 1]).run(lambda: pair.all_gather_object(me())) == [[0, 1], [0, 1]]

        # The rank that fails does so after it has begun a call, which nothing may pair with.
        pool.execute("import numpy as np")
        fails(pool.on(0).execute, "group.all_reduce(np.full(1, 100.0), wait=False); 1 / 0")
        assert pool.run(total) == [6, 6, 6]

        # Here the peer's error always comes first, and fails a call that nobody waits for.
        pool.on(0).execute("task = group.all_reduce(np.ones(1), wait=False)")
        pool.on(1).execute("oarlock.kernels.generations.drop_groups('has failed')")
        fails(pool.on(0).execute, "import concurrent.futures as f; f.wait([task]); del task; 1 / 0")
        assert pool.run(total) == [6, 6, 6]

        error = fails(pool.execute, "group.all_reduce(np.ones(2 + (group.rank == 2)))")
        assert str(error).startswith("rank 2 made a different collective call"), error

        # An import is not cut short for another rank's error.
        with open("slow.py", "w") as file:
            file.write("import time\\nif __import__('os').environ['RANK'] == '0': time.sleep(0.7)")
        fails(pool.execute, "import slow; 1 / 0")
        assert pool.run(lambda: "slow" in sys.modules) == [True] * 3
    """
    job = sandbox.python(script(source)).finish(0)
    assert job.out.startswith("1\nKeyError('typo')\nrank 1 raised KeyError: 'typo'\n")
    assert "victims  rank 0\n  stopped  rank 2\n" in job.out
    line = FIRST_LINE + START_LINES + 2
    assert f'line {line}, in mistake\n    raise KeyError("typo")' in job.out
    assert job.out.count("  File ") == 1
    assert not job.err.replace("oarlock: writing logs to logs\n", "")
    assert "KeyError: 'typo'" in (sandbox.folder / "logs" / "workerlog.1").read_text()
    assert sandbox.outcome()["status"] == "succeeded"


@pytest.mark.heavy
def test_a_wait_for_a_rank_that_will_not_come_ends(sandbox):
    source = """
        pool = oarlock.Pool(2)
        print(fails(pool.on(0).execute, "import oarlock; oarlock.init()"))
        pool.execute("import oarlock; group = oarlock.init()")
        print(fails(pool.execute, "if group.rank == 1: group.barrier()"))
        print(fails(pool.on(1).execute, "group.recv_object(0)"))
        assert pool.run(total) == [3, 3]
    """
    out = sandbox.python(script(source)).finish(0).out
    assert "rank 1 had no part in this call, while others still needed it" in out
    assert "rank 0 returned, while others still needed it" in out
    assert "rank 1, waiting in barrier" in out
    assert "rank 1, waiting in recv_object" in out


def test_a_rank_that_dies_is_replaced(sandbox):
    source = """
        def die(how):
            if me() == 1:
                how()
            group.barrier()
        def check():
            assert pool.run(lambda: "kept" in oarlock.namespace()) == [True, False]
            pool.on(1).execute("import oarlock; group = oarlock.init()")
            assert pool.run(total) == [3, 3]
            pool.push(kept=1)
        pool = oarlock.Pool(2, preload=["numpy"])
        pool.execute("import oarlock; group = oarlock.init(); kept = 1")
        pool.run(os.write, 2, b"old news\\n")
        def leave():
            os.write(2, b"last words\\n")
            os._exit(3)
        def obey_signal():
            signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
            signal.raise_signal(signal.SIGUSR1)
        for how in leave, lambda: ctypes.string_at(0), obey_signal:
            print(fails(pool.run, die, how))
            check()
        os.kill(pool.run(os.getpid)[1], signal.SIGKILL)
        while "lost" not in repr(pool) and pool._job.session.attempt < 4:
            time.sleep(0.01)
        check()
    """
    job = sandbox.python(script(source)).finish(0)
    lost = "rank 1, whose variables are lost; the others keep theirs"
    assert "rank 1 was killed by SIGSEGV" in job.out
    assert f"rank 1 called exit(7) at {sandbox.folder}/job.py:" in job.out
    assert job.out.count(f"replaced  {lost}") == 3
    assert "last words" in job.out
    assert "old news" not in job.out
    assert "\noarlock: rank 1 was killed by SIGKILL" in job.err
    assert job.err.endswith(f"replaced {lost}\n")
    logs = sandbox.call("logs")
    assert "; restart 1, of rank 1 alone" in logs.out + logs.err


@pytest.mark.heavy
def test_interrupts(sandbox):
    source = """
        import re
        def wait():
            try:
                print("waiting", flush=True)
                if me() == 0:
                    group.barrier()
                re.match("(a*)*b", "a" * 99)  # This holds the GIL.
            except KeyboardInterrupt:
                oarlock.namespace()["saved"] = True
                raise
        def get_stuck():
            if me() == 1:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
                print("stuck", flush=True)
                ctypes.PyDLL(None).sleep(1000)
            group.barrier()
        class Slow:
            def __del__(self):
                print("destructor", flush=True)
                forever()
        pool = oarlock.Pool(2)
        pool.execute("import oarlock; group = oarlock.init()")
        fails(pool.run, lambda: Slow() is None or forever(), kind=KeyboardInterrupt)
        fails(pool.run, wait, kind=KeyboardInterrupt)
        assert pool.pull("saved") == [True, True]
        assert pool.run(total) == [3, 3]

        future = pool.submit(lambda: await_gate("a") or total())
        fails(lambda: print("elsewhere", flush=True) or forever(), kind=KeyboardInterrupt)
        open_gate("a")
        assert future.result() == [3, 3]

        future = pool.submit(get_stuck)
        fails(lambda: print("result", flush=True) or future.result(), kind=KeyboardInterrupt)
        assert "interrupted" in str(future.exception())
        assert pool.run(lambda: "saved" in oarlock.namespace()) == [True, False]
    """
    job = sandbox.python(script(source), start_new_session=True)
    for text, times in ("destructor", 2), ("waiting", 2), ("elsewhere", 1):
        job.expect(text, times)
        os.killpg(job.pid, signal.SIGINT)  # This is what Ctrl-C does.
    job.expect("stuck").expect("result").signal(signal.SIGINT)
    job.expect("; interrupt again to replace").signal(signal.SIGINT).finish(0)
    assert "replaced rank 1, whose variables are lost; the others keep theirs" in job.err


@pytest.mark.heavy
def test_a_rank_that_goes_on_after_an_interrupt_keeps_its_variables(sandbox):
    source = """
        def wait(handler):
            try:
                print("waiting", flush=True)
                forever()
            finally:
                if me() == 0:
                    handler()
        pool = oarlock.Pool(2)
        pool.execute("import oarlock; group = oarlock.init()")
        # The wait for a rank that has left ends by itself, and the other by a second interrupt.
        for handler in lambda: group.barrier(), forever:
            fails(pool.run, wait, handler, kind=KeyboardInterrupt)
            assert pool.run(total) == [3, 3]
    """
    job = sandbox.python(script(source))
    job.expect("waiting", 2).signal(signal.SIGINT)
    job.expect("waiting", 4).signal(signal.SIGINT)
    job.expect("interrupt again", 2).signal(signal.SIGINT).finish(0)
    assert "replaced" not in job.err


@pytest.mark.heavy
def test_a_debugger_borrows_the_terminal(sandbox):
    source = """
        import oarlock
        pool = oarlock.Pool(2)
        pool.on(1).execute("secret = 6 * 7\\nbreakpoint()\\nsecret += 1")
        print(input("name? ").upper(), pool.on(1).pull("secret"))
    """
    terminal = sandbox.terminal(sandbox.script(source), command=[sys.executable])
    terminal.expect("Pdb)").type("p secret * 100\n").expect("4200").type("c\n")
    terminal.expect("name?").type("ada\n").expect("ADA [43]").finish(0)


def states(sandbox, keeper):
    jobs = json.loads(sandbox.oarlock("ps", "--json").out)["jobs"]
    return [rank["state"] for job in jobs if job["pid"] == keeper for rank in job["ranks"]]


def test_a_pool_is_a_job_that_may_rest(sandbox):
    source = """
        import oarlock, subprocess
        pool = oarlock.Pool(2)
        for number in range(20):
            print("before", number)
            pool.on(0).run(os.write, 1, b"%d\\n" % number)
        pool.on(0).run(subprocess.call, ["echo", "child"])
        print("after")
        pool.push(wait=lambda: print("in the cell", flush=True) or forever())
        pool.execute("wait()  # This line is in no file.")
    """
    job = sandbox.python(source).expect("in the cell", 2)
    in_order = "".join(f"before {number}\n[0] {number}\n" for number in range(20))
    assert job.out.startswith(f"{in_order}[0] child\nafter\n")
    stacks = sandbox.oarlock("stacks", job.agent().pid).out
    assert "wait()  # This line is in no file." in stacks
    assert "oarlock/pool" not in stacks
    assert "another thread" not in stacks
    assert states(sandbox, job.agent().pid) == ["running", "running"]
    job.signal(signal.SIGKILL).finish()
    assert not sandbox.survivors(within=sandbox.patience)


@pytest.mark.heavy
def test_only_a_call_can_stall(sandbox):
    source = """
        pool = oarlock.Pool(2, stall_timeout=2, warn_after=1)
        pids = pool.run(os.getpid)
        time.sleep(3)
        assert pool.run(os.getpid) == pids
        print("rested", file=sys.stderr, flush=True)
        print(fails(pool.run, forever, kind=oarlock.JobTimeout))
        assert pool.run(me) == [0, 1]
    """
    job = sandbox.python(script(source)).finish(0)
    assert job.err.startswith("rested\n")
    assert job.out.startswith("no rank wrote anything for 2 s (--stall-timeout)")


@pytest.mark.heavy
def test_a_pool_ends_when_it_is_dropped_but_not_with_a_forked_child(sandbox):
    source = """
        pool = oarlock.Pool(1, job_id="dropped")
        if os.fork() == 0:
            assert "forked child" in str(fails(pool.run, me, kind=oarlock.Error))
            sys.exit()
        assert os.wait()[1] == 0
        print(*pool.run(os.getppid), "is the agent", flush=True)
        await_gate("a")
        del pool
        await_gate("b")
    """
    job = sandbox.python(script(source)).expect("is the agent")
    keeper = psutil.Process(int(job.out.split()[0])).parent()
    assert states(sandbox, keeper.pid) == ["idle"]
    sandbox.open_gate("a")
    keeper.wait(sandbox.patience)
    sandbox.open_gate("b")
    job.finish(0)
    entries = json.loads(sandbox.oarlock("ps", "--all", "--json").out)["jobs"]
    (entry,) = [each for each in entries if each["job_id"] == "dropped"]
    assert (entry["command"], entry["status"]) == (["Pool"], "succeeded")
