"""What becomes of a job when the user's start-up code blocks one of oarlock's interpreter patches.

The other patches must still be installed, nothing extra may be printed, and the job's exit code and
the rank that is blamed must be right.
"""

import re
import sys

import pytest
from harness import FIRST_LINE

from oarlock.launcher import patch_checks

# A hardened interpreter's sitecustomize might forbid things in these ways.
HARDENING = """\
import _signal, faulthandler, os, random, sys, threading

def forbidden(*args, **keywords):
    raise PermissionError("forbidden by policy")

def forbid_event(name):
    sys.addaudithook(lambda event, args: event == name and forbidden())

def forbid_assignment(owner, attribute):
    usual = type(owner)
    class Guarded(usual):
        def __setattr__(self, name, value):
            if name == attribute: forbidden()
            usual.__setattr__(self, name, value)
    owner.__class__ = Guarded

"""

# For each patch of the bootstrap, this is a line of start-up code that blocks it.
BLOCKERS = {
    # The standard library registers hooks too, in modules that the debugger imports.
    "os.register_at_fork": (
        "os.register_at_fork = lambda real=os.register_at_fork, **hooks: forbidden() "
        "if '/bootstrap/' in sys._getframe(1).f_code.co_filename else real(**hooks)"
    ),
    "faulthandler.enable": "faulthandler.enable = forbidden",
    "SIGURG": "_signal.signal = forbidden",
    "SIGWINCH": "del faulthandler.register",
    "sys.excepthook": "forbid_assignment(sys, 'excepthook')",
    "threading._shutdown": "forbid_assignment(threading, '_shutdown')",
    "SystemExit.code": "forbid_event('gc.get_referents')",
    "bdb.Bdb": (
        "sys.addaudithook(lambda event, args: "
        "event == 'exec' and '_oarlock_debugger' in repr(args) and forbidden())"
    ),
    "sys.meta_path": "sys.meta_path = tuple(sys.meta_path)",
    "the connection to the agent": "forbid_event('socket.connect')",
}


def harden(sandbox, line):
    """Write the user's sitecustomize, and return the flag that gives it to the ranks."""
    (sandbox.folder / "site").mkdir()
    (sandbox.folder / "site" / "sitecustomize.py").write_text(HARDENING + line)
    return f"--env=PYTHONPATH={sandbox.folder / 'site'}"


def run_until_rank_1_ends(sandbox, blocker, ending, code):
    """Run two ranks, of which rank 1 runs `ending` once rank 0 is up."""
    source = f"if rank == 0: open_gate('a'); forever()\nawait_gate('a'); {ending}"
    return sandbox.run(source, harden(sandbox, blocker), code=code)


def before_report(job):
    return job.err.partition("── oarlock: job")[0].strip()


@pytest.mark.parametrize("patch", BLOCKERS)
@pytest.mark.heavy_after(1)
def test_a_blocked_patch_is_the_only_one_that_is_missing(sandbox, monkeypatch, patch):
    harden(sandbox, BLOCKERS[patch])
    monkeypatch.setenv("PYTHONPATH", str(sandbox.folder / "site"))
    expected = [patch]
    if patch == "os.register_at_fork":  # A forked child's crash must not pass for the rank's.
        expected.append("faulthandler.enable")
    if patch == "sys.meta_path":  # These are patched when they are imported.
        expected[:0] = "bdb.Bdb", "multiprocessing.util"
    assert [trial.name for trial in patch_checks.failing_bootstrap_patches()] == expected


@pytest.mark.parametrize("patch", BLOCKERS)
@pytest.mark.heavy_after(1)
def test_a_job_fails_quietly_and_correctly_without_a_patch(sandbox, patch):
    fork = "os.fork() or os._exit(0); os.wait()"
    job = run_until_rank_1_ends(sandbox, BLOCKERS[patch], f"{fork}; sys.exit(3)", code=3)
    assert before_report(job) == ""
    if patch in ("SystemExit.code", "the connection to the agent"):
        assert "rank 1 exited with code 3" in job.report
    else:
        assert "rank 1 called exit(3) at " in job.report


@pytest.mark.parametrize(
    ("blocker", "ending", "code", "summary"),
    [
        (BLOCKERS["sys.excepthook"], "1 / 0", 1, "raised ZeroDivisionError"),
        (
            BLOCKERS["threading._shutdown"],
            "sys.excepthook = sys.__excepthook__; 1 / 0",
            1,
            "exited with code 1",
        ),
        (BLOCKERS["faulthandler.enable"], "os.kill(os.getpid(), 11)", 139, "was killed by SIGSEGV"),
        # With this hook the patches are installed, and fail only when they run.
        ("forbid_event('sys._getframe')", "sys.exit(3)", 3, "exited with code 3"),
        ("forbid_event('sys._getframe')", "1 / 0", 1, "exited with code 1"),
    ],
    ids=["excepthook", "shutdown", "crash", "late-exit", "late-exception"],
)
@pytest.mark.heavy_after(1)
def test_the_failure_that_a_patch_would_report_is_still_blamed(
    sandbox, blocker, ending, code, summary
):
    job = run_until_rank_1_ends(sandbox, blocker, ending, code)
    assert f"rank 1 {summary}" in job.report
    assert "forbidden" not in job.err
    assert ("ZeroDivisionError" in job.err) == ("1 / 0" in ending)


def test_a_forked_child_never_speaks_for_its_rank(sandbox):
    source = "if not os.fork(): 1 / 0\nos.wait()"
    job = sandbox.run(source, harden(sandbox, BLOCKERS["os.register_at_fork"]), n=1)
    assert "[0] ZeroDivisionError" in job.err
    assert "oarlock" not in job.err.replace(str(sandbox.folder), "")


@pytest.mark.parametrize(("blocker", "is_sent"), [("", True), (BLOCKERS["SystemExit.code"], False)])
def test_success_is_announced_only_if_a_failing_exit_would_be_seen(
    sandbox, monkeypatch, blocker, is_sent
):
    harden(sandbox, blocker)
    monkeypatch.setenv("PYTHONPATH", str(sandbox.folder / "site"))
    _, received = patch_checks._run_as_rank("pass", str(sandbox.sockets / "agent"))
    assert b"@hello" in received
    assert (b"@finished" in received) == is_sent


def test_an_exit_is_noticed_although_its_code_was_looked_up_before_the_patch(sandbox):
    job = sandbox.run("sys.exit(3)", harden(sandbox, "SystemExit().code"), n=1, code=3)
    assert re.search(rf"rank 0 called exit\(3\) at \S*job.py:{FIRST_LINE}", job.report)


@pytest.mark.heavy
def test_paddle_imports_although_faulthandler_is_blocked(sandbox):
    flag = harden(sandbox, BLOCKERS["faulthandler.enable"])
    (sandbox.folder / "paddle").mkdir()
    for name in "__init__.py", "distributed.py":
        (sandbox.folder / "paddle" / name).write_text("")
    assert sandbox.run("import paddle.distributed", flag, n=1).err == ""


def test_the_users_sitecustomize_runs_although_the_bootstrap_cannot_be_imported(sandbox):
    flag = harden(sandbox, "")
    (sandbox.folder / "site" / "threading.py").write_text("raise ImportError")
    (sandbox.folder / "site" / "sitecustomize.py").write_text("print('mine')")
    job = sandbox.run("print(os.environ['PYTHONPATH']); sys.exit(3)", flag, n=1, code=3)
    assert job.lines(0) == ["mine", str(sandbox.folder / "site")]
    assert before_report(job) == ""


@pytest.mark.heavy
def test_a_verbose_interpreter_says_why_a_patch_failed(sandbox):
    flag = harden(sandbox, BLOCKERS["SystemExit.code"])
    job = sandbox.oarlock("launch", flag, sys.executable, "-v", "-c", "pass")
    assert "oarlock: _patch_system_exit failed: PermissionError('forbidden by policy')" in job.err


@pytest.mark.heavy
def test_a_preloaded_rank_keeps_its_exit_code_without_the_exit_patch(sandbox):
    flags = harden(sandbox, BLOCKERS["SystemExit.code"]), "--preload=colorsys", "--max-restarts=1"
    job = sandbox.run("print('colorsys' in sys.modules); sys.exit(3)", *flags, n=1, code=3)
    assert job.lines(0) == ["True", "True"]


@pytest.mark.parametrize(
    ("patch", "blocker"),
    [
        ("os.environ", "forbid_assignment(os.environ, '__class__')"),
        ("os.getpid", "forbid_assignment(os, 'getpid')"),
        ("os.putenv", "forbid_assignment(os, 'putenv')"),
        ("random.seed", "forbid_assignment(random, 'seed')"),
        (
            "importlib._bootstrap._load_unlocked",
            "forbid_assignment(sys.modules['_frozen_importlib'], '_load_unlocked')",
        ),
    ],
)
@pytest.mark.heavy_after(1)
def test_preloading_is_refused_without_one_of_its_patches(sandbox, patch, blocker):
    flags = harden(sandbox, blocker), "--preload=colorsys"
    job = sandbox.run("print('colorsys' in sys.modules)", *flags)
    assert job.lines(0) == job.lines(1) == ["False"]
    assert job.err == (
        f"oarlock: cannot preload: this Python does not let oarlock watch {patch} "
        "(PermissionError: forbidden by policy). Starting fresh interpreters instead.\n"
    )


@pytest.mark.heavy
def test_preloading_is_refused_if_a_librarys_generator_cannot_be_watched(sandbox):
    (sandbox.folder / "torch.py").write_text("")  # It has no default_generator.
    (sandbox.folder / "heavy.py").write_text("try: import torch\nexcept Exception: pass")
    job = sandbox.run("print('heavy' in sys.modules)", "--preload=heavy", n=1)
    assert "importing heavy loaded torch, whose random numbers cannot be watched" in job.err
    assert job.lines(0) == ["False"]
