"""Jobs that meet a limit on processes, open files or memory."""

import errno
import resource
import signal
import sys

import machine
import pytest
from harness import OARLOCK
from machine import SUM, needs_root

from oarlock import limits
from oarlock.launcher.ranks import last_words

PROCESSES = "the limit on processes and threads has been reached"
FILES = "the limit on open files has been reached"
MEMORY = "the limit on memory has been reached"

TAKES_EVERY_THREAD = """
    import threading
    try:
        while True:
            threading.Thread(target=forever, daemon=True).start()
    except RuntimeError:
        print("out of threads")
        print("and on stderr", file=sys.stderr)
"""


def with_processes(count):
    return ["prlimit", f"--nproc={count}", *machine.stranger()]


@pytest.fixture
def set_limits(monkeypatch):
    """Return a function that makes this process see limits, such as `set_limits(NOFILE=20)`."""

    def pretend(**values):
        by_kind = {getattr(resource, f"RLIMIT_{name}"): value for name, value in values.items()}
        monkeypatch.setattr(
            resource, "getrlimit", lambda kind: [by_kind.get(kind, resource.RLIM_INFINITY)] * 2
        )

    return pretend


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.EMFILE, ""), f"{FILES} (ulimit -n is 20)"),
        (OSError(errno.EAGAIN, ""), f"{PROCESSES} (ulimit -u is 30"),
        (RuntimeError("can't start new thread"), PROCESSES),
        (MemoryError(), f"{MEMORY} (ulimit -v is 1 GiB)"),
        (OSError(errno.EFBIG, ""), "ulimit -f is 4 KiB"),
        (OSError(errno.EDQUOT, ""), "a disk is full"),
    ],
)
def test_an_error_is_traced_to_its_limit(set_limits, error, expected):
    set_limits(NOFILE=20, NPROC=30, AS=1 << 30, FSIZE=4096)
    assert expected in str(limits.explain(error))


def test_a_failed_import_is_traced_to_a_deleted_package(monkeypatch, tmp_path):
    error = ModuleNotFoundError("No module named 'oarlock.views'")
    assert limits.explain(error) is None
    monkeypatch.setattr(limits, "__file__", str(tmp_path / "limits.py"))
    assert "oarlock has been deleted" in str(limits.explain(error))


@pytest.mark.parametrize("error", [KeyError("x"), OSError(errno.ENOENT, ""), RuntimeError()])
def test_other_errors_are_not_laid_on_the_machine(error):
    assert limits.explain(error) is None


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("OSError: [Errno 24] Too many open files: 'a'", FILES),
        ("bash: fork: retry: Resource temporarily unavailable", PROCESSES),
        ("MemoryError", MEMORY),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 8 GiB", MEMORY),
    ],
)
def test_last_words_are_traced_to_their_limit(set_limits, words, expected):
    set_limits(AS=1 << 30)
    assert expected in last_words.explain(words, ["python", "job.py"])


@pytest.mark.parametrize(
    "words",
    [
        "torch.OutOfMemoryError: CUDA out of memory",
        "BlockingIOError: [Errno 11] Resource temporarily unavailable",
        "AttributeError: module 'queue' has no attribute 'Misspelt'",
    ],
)
def test_other_last_words_are_not_laid_on_the_machine(set_limits, words):
    set_limits(AS=1 << 30)
    assert last_words.explain(words, ["python", "job.py"]) == ""


@needs_root
@pytest.mark.heavy
def test_a_job_goes_on_when_a_rank_takes_every_thread(sandbox):
    script = sandbox.script(f"{TAKES_EVERY_THREAD}\n    forever()")
    job = machine.start(sandbox, with_processes(30), "launch", "--log-dir=logs", script)
    job.expect("out of threads").expect("and on stderr")
    # The commands are the same user's, but are not under the limit.
    assert "job.py" in machine.start(sandbox, machine.stranger(), "ps").finish(0).out
    assert "forever" in machine.start(sandbox, machine.stranger(), "stacks").finish(0).out
    job.signal(signal.SIGTERM).finish(143)
    assert sandbox.outcome()["status"] == "stopped"


def assert_runs_or_names(job, limit):
    """Check that a job has given its sum, or has named the limit and shown no code of ours."""
    job.finish()
    if job.code == 0:
        assert job.lines(0) == ["sum 3"]
    else:
        assert limit in job.err
    assert "internal error" not in job.err
    assert "oarlock/launcher/" not in job.err


@needs_root
@pytest.mark.heavy
@pytest.mark.parametrize("way", ["preloaded", "hosts"])
@pytest.mark.parametrize("count", [2, 8, 15, 1, 4, 6, 7, 9, 10, 12, 18, 24, 30, 60])
@pytest.mark.slow_after(6)
def test_any_limit_on_processes_is_named(sandbox, way, count):
    flags = {"preloaded": ["-n", 2, "--preload=numpy"], "hosts": machine.two_hosts(sandbox)}
    words = "launch", *flags[way], sandbox.script(SUM)
    job = machine.start(sandbox, with_processes(count), *words)
    assert_runs_or_names(job, f"ulimit -u is {count}")


@pytest.mark.heavy
@pytest.mark.parametrize("mebibytes", [32, 60, 40, 48, 80, 8000])
@pytest.mark.slow_after(2)
def test_a_limit_on_memory_is_named(sandbox, mebibytes):
    limit = machine.shell(f"ulimit -v {mebibytes << 10}")
    job = machine.start(sandbox, limit, "launch", "-n", 2, sandbox.script(SUM))
    assert_runs_or_names(job, f"ulimit -v is {mebibytes} MiB")


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("count", [5, 20, 84, 8, 83])
@pytest.mark.slow_after(3)
def test_any_limit_on_open_files_is_named(sandbox, count):
    limit = machine.shell(f"ulimit -n {count}")
    words = "launch", "-n", 2, "--preload=numpy", "--log-dir=logs", sandbox.script(SUM)
    assert_runs_or_names(machine.start(sandbox, limit, *words), "open files")


@pytest.mark.heavy
@pytest.mark.parametrize("count", [8, 12, 16])
def test_init_names_the_limit_on_open_files_without_the_launcher(sandbox, count):
    script = sandbox.script("import oarlock; oarlock.Store()")
    job = sandbox.popen([*machine.shell(f"ulimit -n {count}"), sys.executable, script]).finish(1)
    assert f"{FILES} (ulimit -n is {count})" in job.err.splitlines()[-1]


@pytest.mark.heavy
def test_a_rank_that_runs_out_of_files_is_told_of_the_limit(sandbox):
    script = sandbox.script("while True: os.dup(1)")
    job = machine.start(sandbox, machine.shell("ulimit -n 200"), "launch", script).finish(1)
    assert f"in rank 0, {FILES} (ulimit -n is 200); raise it" in job.err
    assert "rank 0 raised OSError: [Errno 24]" in job.report


@pytest.mark.heavy
def test_a_limit_on_file_size_does_not_end_the_launcher(sandbox):
    script = sandbox.script("for _ in range(100): print(os.urandom(500).hex())")
    words = "launch", "--log-dir=logs", script
    job = sandbox.popen([*machine.shell("ulimit -f 4"), *OARLOCK, *words]).finish(0)
    assert len(job.lines(0)) == 100
    assert "File too large" in job.err


@pytest.mark.parametrize("spare", [0, 9, 10, 12])
@pytest.mark.slow_after(2)
@pytest.mark.heavy
def test_init_raises_its_own_error_at_the_limit_on_open_files(sandbox, spare):
    source = f"""
        import oarlock, resource
        init = oarlock.init
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        taken = []
        try:
            while True:
                taken.append(os.dup(1))
        except OSError:
            for descriptor in taken[:{spare}]:
                os.close(descriptor)
        try:
            init()
        except oarlock.Error as error:
            print(error)
    """
    assert FILES in sandbox.run(source).lines(0)[0]


@pytest.mark.heavy
def test_a_rank_whose_listener_runs_out_of_memory_is_blamed(sandbox):
    source = """
        import hmac, oarlock, threading
        digest = hmac.digest
        def fail_in_listener(*arguments):
            if threading.current_thread() is not threading.main_thread():
                print("fails", flush=True)
                raise MemoryError
            return digest(*arguments)
        hmac.digest = fail_in_listener
        oarlock.init().barrier()
    """
    job = sandbox.run(source, code=1)
    (culprit,) = [rank for rank in (0, 1) if job.lines(rank)]
    assert f"rank {culprit} raised" in job.report
    assert "cannot accept a connection: this host is out of memory" in job.report
