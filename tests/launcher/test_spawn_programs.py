"""spawn() from programs that have their own ways of starting and ending."""

import signal
import subprocess
import sys

import pytest
from harness import NEVER, PATIENCE

# This script has no `if __name__ == "__main__"`, which multiprocessing would need.
UNGUARDED = """
import oarlock
class Box:
    def __init__(self, value): self.value = value
print("top level")
scale = 3
job = oarlock.spawn(lambda: Box(scale * oarlock.ParallelEnv().rank), nprocs=2)
print([box.value for box in job.results])
"""

INTERRUPTIBLE = f"""
    import oarlock
    def work():
        try:
            print("ready")
            forever()
        finally:
            print("cleaning")
            await_gate("a")
            print("cleaned")
    try:
        oarlock.spawn(work, nprocs=2, grace={NEVER})
    except KeyboardInterrupt:
        print("caller interrupted")
"""


@pytest.mark.parametrize("how", ["file", "-c", "stdin"])
@pytest.mark.heavy_after(1)
def test_without_a_main_guard(sandbox, how):
    words = {"file": [sandbox.script(UNGUARDED)], "-c": ["-c", UNGUARDED], "stdin": ["-"]}[how]
    job = sandbox.popen([sys.executable, *words], stdin=subprocess.PIPE)
    if how == "stdin":
        job.process.stdin.write(UNGUARDED.encode())
    job.process.stdin.close()
    assert (job.finish(0).out, job.err) == ("top level\n[0, 3]\n", "")


@pytest.mark.heavy
def test_under_pytests_importlib_mode(sandbox):
    (sandbox.folder / "suite").mkdir()
    source = """
        import oarlock
        def work():
            return 7
        def test_it():
            assert oarlock.spawn(work).results == [7]
    """
    sandbox.script(source, "suite/test_inner.py")
    command = [sys.executable, "-m", "pytest", "--import-mode=importlib", "suite/test_inner.py"]
    sandbox.popen(
        command, env={"PYTEST_ADDOPTS": None, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ).finish(0)


def test_ranks_are_fresh_and_find_the_callers_modules_and_definitions(sandbox):
    for folder in "lib", "old", "new":
        (sandbox.folder / folder).mkdir()
        (sandbox.folder / folder / "config.py").write_text(f"def name(): return {folder!r}")
    # Like CUDA, this module does not survive a fork.
    mock_gpu = """
        OWNER = os.getpid()
        MODE = "disk"
        def use():
            assert OWNER == os.getpid()
            return MODE
    """
    sandbox.script(mock_gpu, "lib/mock_gpu.py")
    source = """
        sys.path.append("lib")
        sys.path.insert(0, "old")
        import config, functools, mock_gpu, oarlock
        sys.path[0] = "new"  # The path no longer leads to `config`, so that goes by value.
        mock_gpu.use()
        mock_gpu.MODE = "patched"
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        class Box:
            @functools.cached_property
            def value(self): return fib(80)
        print(oarlock.spawn(lambda: (mock_gpu.use(), sys.argv, config.name(), Box().value)).results)
    """
    out = sandbox.python(source).finish(0).out
    assert out == "[('disk', ['job.py'], 'old', 23416728348467685)]\n"


@pytest.mark.heavy
def test_a_preloaded_module_sees_the_callers_arguments_and_keeps_its_path(sandbox):
    heavy = "import sys; ARGV = sys.argv[:]; sys.path.append('/mine')"
    (sandbox.folder / "heavy.py").write_text(heavy)
    source = """
        import oarlock
        def work():
            import heavy
            return heavy.ARGV, sys.path
        print(oarlock.spawn(work, preload=[]).results)
        print(oarlock.spawn(work, preload=["heavy"]).results)
    """
    job = sandbox.python(source).finish(0)
    fresh, forked = job.out.splitlines()
    assert (forked, job.err) == (fresh, "")


def test_the_scripts_classes_can_be_pickled_and_sent_to_a_ranks_children(sandbox):
    source = """
        import multiprocessing, oarlock, pickle
        class Sample:
            def __init__(self, n): self.n = n
        def double(sample):
            return Sample(2 * sample.n)
        def work():
            found = [pickle.loads(pickle.dumps(Sample(1))).n]
            for method in "fork", "spawn", "forkserver":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    found.append(pool.apply(double, [Sample(2)]).n)
            return found
        print(oarlock.spawn(work).results)
    """
    assert sandbox.python(source).finish(0).out == "[[1, 4, 4, 4]]\n"


@pytest.mark.parametrize(("presses", "cleaned"), [(1, 2), (2, 0)])
@pytest.mark.heavy_after(1)
def test_ctrl_c_on_a_terminal_interrupts_each_rank_once(sandbox, presses, cleaned):
    terminal = sandbox.terminal(sandbox.script(INTERRUPTIBLE), command=[sys.executable])
    terminal.expect("ready", 2).type("\x03").expect("cleaning", 2)
    if presses == 1:
        sandbox.open_gate("a")
    else:
        terminal.type("\x03")
    text = terminal.finish(0).text
    assert text.count("cleaned") == cleaned
    assert text.endswith("caller interrupted")


@pytest.mark.heavy
def test_an_interrupt_that_reaches_only_the_caller_is_passed_on(sandbox):
    sandbox.open_gate("a")
    job = sandbox.python(INTERRUPTIBLE).expect("ready", 2).signal(signal.SIGINT).finish(0)
    assert job.out.count("cleaned") == 2


def test_a_killed_caller_leaves_only_its_own_children(sandbox):
    source = """
        import oarlock, subprocess, warnings
        def work():
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            print("ready"); forever()
        job = oarlock.spawn(work, nprocs=2, join=False)
        # Python warns of a fork in a process that has threads.
        warnings.simplefilter("ignore", DeprecationWarning)
        # This child keeps a copy of the caller's connection to the job.
        if not os.fork():
            os.close(1)
            os.close(2)
            await_gate("a")
            os._exit(0)
        print("forked", flush=True)
        job.join()
    """
    job = sandbox.python(source).expect("ready", 2).expect("forked")
    job.signal(signal.SIGKILL).finish(-9)
    assert job.err == ""
    assert any(process.cmdline()[1:] == ["job.py"] for process in sandbox.survivors())
    sandbox.open_gate("a")
    assert sandbox.survivors(within=PATIENCE) == []


@pytest.mark.heavy
def test_at_exit_a_daemon_is_stopped_and_another_job_is_waited_for(sandbox):
    source = """
        import atexit, oarlock
        def fail_late():
            await_gate("a")
            print("finished")
            1 / 0
        oarlock.spawn(forever, join=False, daemon=True)
        oarlock.spawn(fail_late, join=False)
        atexit.register(open_gate, "a")
    """
    job = sandbox.python(source).finish(1)
    assert job.out == "[0] finished\n"
    assert "rank 0 raised ZeroDivisionError" in job.err
    assert sandbox.survivors() == []


@pytest.mark.heavy
def test_ps_and_breakpoints_work_for_a_spawned_job(sandbox):
    source = """
        import oarlock
        def train():
            loss = 0.25
            breakpoint()
        oarlock.spawn(train)
    """
    terminal = sandbox.terminal(sandbox.script(source), command=[sys.executable])
    terminal.expect("(rank 0 Pdb)")
    assert "spawn(train)" in sandbox.oarlock("ps").out
    terminal.type("p loss * 2\n").expect("0.5").expect("(rank 0 Pdb)", 2).type("c\n").finish(0)
