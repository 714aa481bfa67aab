"""spawn() on a hard machine carries on, or raises an error that names the cause and the fix."""

import os
import sys

import pytest

PRINTS_ITS_ERROR = """
    import oarlock, resource
    spawn = oarlock.spawn
    try:
        {}
    except Exception as error:
        print(type(error).__name__, error)
"""


@pytest.mark.parametrize("redirections", ["<&- >&- 2>&-", ">/dev/full", ">&-", "<&- 2>&-"])
@pytest.mark.slow_after(2)
@pytest.mark.heavy_after(1)
def test_with_closed_or_full_standard_streams(sandbox, redirections):
    source = """
        import multiprocessing, oarlock
        def is_open(descriptor):
            return os.path.exists(f"/proc/self/fd/{descriptor}")
        def work(pipe):
            print("out", flush=True)
            print("err", file=sys.stderr)
            pipe.send(7)
            await_gate("a")
        ours, theirs = multiprocessing.Pipe()
        before = list(map(is_open, range(3)))
        with oarlock.spawn(work, [theirs], 2, join=False):
            assert ours.recv() == ours.recv() == 7
            assert list(map(is_open, range(3))) == before
            open_gate("a")
    """
    sandbox.script(source)
    sandbox.popen(["sh", "-c", f"exec {sys.executable} job.py {redirections}"]).finish(0)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "setup", ["sys.stdout = open('/dev/full', 'w')", "sys.stdout.close()", "os.close(1)"]
)
def test_a_stream_that_the_caller_has_broken_costs_only_its_output(sandbox, setup):
    source = f"""
        import oarlock
        {setup}
        results = oarlock.spawn(lambda: print("lost") or 7).results
        print(results, file=sys.stderr)
        os._exit(0)
    """
    job = sandbox.python(source).finish(0)
    assert job.err.endswith("[7]\n")
    assert ("cannot write to stdout" in job.err) == ("/dev/full" in setup)


@pytest.mark.heavy
def test_without_a_home_a_working_folder_or_the_temporary_folder(sandbox):
    source = """
        import glob, oarlock, shutil
        def work():
            if os.environ["OARLOCK_ATTEMPT"] == "0":
                for folder in glob.glob(os.environ["TMPDIR"] + "/oarlock-*"):
                    shutil.rmtree(folder)
                raise KeyError
            return oarlock.Store().add("count")
        sys.path.insert(0, "")
        os.mkdir("gone")
        os.chdir("gone")
        os.rmdir("../gone")
        print(oarlock.spawn(work, max_restarts=1).results)
    """
    assert sandbox.python(source, env={"HOME": None}).finish(0).out == "[1]\n"


@pytest.mark.heavy
def test_the_callers_modules_do_not_replace_the_launchers(sandbox):
    for name in "queue", "zmq", "secrets":
        (sandbox.folder / f"{name}.py").write_text("MINE = 7")
    source = """
        import oarlock
        print(oarlock.spawn(lambda: __import__("queue").MINE).results)
    """
    assert sandbox.python(source, env={"PYTHONPATH": "."}).finish(0).out == "[7]\n"


@pytest.mark.parametrize("name", ["logging", "subprocess"])
def test_a_module_that_breaks_the_caller_is_named(sandbox, name):
    (sandbox.folder / f"{name}.py").write_text("")
    job = sandbox.python("import oarlock; oarlock.spawn(print)").finish(1)
    assert job.err.endswith(f"/{name}.py hides Python's own module of that name; rename it\n")


@pytest.mark.parametrize(
    ("limit", "value", "call", "message"),
    [
        ("NOFILE", 8, "print", "(ulimit -n is 8); raise it"),
        ("FSIZE", 1 << 20, "len, [bytes(2 << 20)]", "(ulimit -f is 1 MiB); raise it"),
        ("AS", 500 << 20, "len, [bytes(300 << 20)]", "(ulimit -v is 500 MiB); raise it"),
        ("FSIZE", 1 << 20, "bytes, [2 << 20]", "result cannot be sent back: the limit on a file"),
        ("NOFILE", 30, "print, join=False", "open files and the limit is 30; raise it"),
    ],
)
@pytest.mark.heavy_after(1)
def test_a_limit_is_named(sandbox, limit, value, call, message):
    line = f"resource.setrlimit(resource.RLIMIT_{limit}, ({value}, {value})); spawn({call})"
    assert message in sandbox.python(PRINTS_ITS_ERROR.format(line)).finish(0).out


@pytest.mark.heavy
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become a user with no processes")
@pytest.mark.parametrize("limit", [1, 2, 3, 4], ids=["thread", "keeper", "agent", "in the agent"])
def test_the_limit_on_processes_is_named_whoever_meets_it(sandbox, limit):
    # The capability lets that user read this Python, and does not lift the limit.
    user = f"--reuid {60000 + os.getpid() % 4000} --regid 61234 --clear-groups"
    capabilities = "--inh-caps +dac_override --ambient-caps +dac_override"
    wrapper = f"prlimit --nproc={limit} setpriv {user} {capabilities}".split()
    script = sandbox.script(PRINTS_ITS_ERROR.format("spawn(print)"))
    job = sandbox.popen([*wrapper, sys.executable, script]).finish(0)
    kind, _, message = job.out.partition(" ")
    assert kind in ("MachineError", "LaunchRefused")  # The agent's is a kind of MachineError.
    assert message.startswith("the limit on processes and threads has been reached")
    assert "Traceback" not in job.err


@pytest.mark.heavy
def test_a_refusal_by_the_agent_is_both_a_value_error_and_a_runtime_error(sandbox):
    source = """
    import oarlock, resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
    try:
        oarlock.spawn(print, nprocs=8)
    except ValueError as error:
        print(isinstance(error, RuntimeError), error)
    """
    assert sandbox.python(source).finish(0).out.startswith("True the job needs 144 open files")
