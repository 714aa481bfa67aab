"""Jobs whose folders are cleaned, missing, read-only, or full of misleading files."""

import shutil
import signal
import sys
import sysconfig

import machine
import pytest
from harness import OARLOCK, ROOT
from machine import SUM, needs_root

from oarlock import paths

# Rank 1 fails once, when gate "a" opens. The ranks join their group only after that.
FAILS_ONCE = """
    print("started")
    await_gate("a")
    import numpy as np, oarlock
    group = oarlock.init()
    if rank == 1 and os.environ["OARLOCK_ATTEMPT"] == "0":
        raise KeyError("a passing fault")
    print("sum", group.all_reduce(np.array(rank + 1)))
"""


def clean(folder):
    for entry in folder.glob("oarlock-*"):
        shutil.rmtree(entry)


@pytest.mark.parametrize("way", ["alone", "preloaded", "hosts"])
@pytest.mark.heavy
@pytest.mark.slow_after(1)
def test_a_job_restarts_after_the_temporary_folder_is_cleaned(sandbox, way):
    flags = {
        "alone": ["-n", 2],
        "preloaded": ["-n", 2, "--preload=numpy"],
        "hosts": machine.two_hosts(sandbox),
    }
    job = sandbox.launch(*flags[way], "--max-restarts=1", sandbox.script(FAILS_ONCE))
    job.expect("started", 2)
    clean(sandbox.sockets)
    sandbox.open_gate("a")
    job.finish(0)
    assert "rank 1 raised KeyError: 'a passing fault'" in job.err
    assert job.lines(0)[-1] == job.lines(1)[-1] == "sum 3"


def test_commands_reach_a_job_after_the_temporary_folder_is_cleaned(sandbox):
    job = sandbox.start("print('started'); forever()", n=1).expect("started")
    clean(sandbox.sockets)
    assert "in forever" in sandbox.oarlock("stacks", job.pid).out
    job.signal(signal.SIGTERM).finish(143)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["x" * 200, "absent", "line\nbreak \udcff"])
def test_an_unusable_temporary_folder_is_passed_over(sandbox, name):
    folder = sandbox.folder / name
    if name != "absent":
        folder.mkdir()
    job = sandbox.run(SUM, env={"TMPDIR": str(folder)})
    assert (job.lines(0), job.err) == (["sum 3"], "")
    assert not list(folder.glob("*"))


@needs_root
@pytest.mark.heavy
def test_a_job_needs_no_writable_folder(sandbox):
    read_only = machine.mounts("""
        for folder in /tmp /dev/shm "$PWD"; do
            mount --rbind "$folder" "$folder"; mount -o remount,bind,ro "$folder"
        done
        cd "$PWD"
    """)
    job = machine.start(sandbox, read_only, "launch", "-n", 2, sandbox.script(SUM)).finish(0)
    assert job.lines(0) == ["sum 3"]
    assert "Traceback" not in job.err


@needs_root
@pytest.mark.heavy
def test_a_job_goes_on_when_its_disk_fills(sandbox):
    small_disk = machine.mounts("""
        mkdir disk; mount -t tmpfs -o size=64k disk disk
        export OARLOCK_STATE_DIR=$PWD/disk/state
    """)
    script = sandbox.script("for _ in range(500): print(os.urandom(500).hex())")
    job = machine.start(sandbox, small_disk, "launch", "--log-dir=disk/logs", script).finish(0)
    assert len(job.lines(0)) == 500
    assert "No space left on device" in job.err
    assert "Traceback" not in job.err


@pytest.mark.parametrize("way", ["alone", "preloaded", "hosts"])
@pytest.mark.heavy
@pytest.mark.slow_after(2)
def test_a_restart_moves_to_a_working_folder_that_was_made_anew(sandbox, way):
    source = """
        import shutil
        here = os.getcwd()
        if os.environ["OARLOCK_ATTEMPT"] == "0":
            if rank == 0:
                shutil.rmtree(here)
                os.mkdir(here)
                sys.exit(3)
            forever()
        print(here)
    """
    flags = {"alone": [], "preloaded": ["--preload=json"], "hosts": machine.two_hosts(sandbox)}
    script = sandbox.folder / sandbox.script(source)
    inside = machine.shell("mkdir work; cd work")
    job = machine.start(sandbox, inside, "launch", *flags[way], "--max-restarts=1", script)
    assert job.finish(0).lines(0) == [str(sandbox.folder / "work")]


@pytest.mark.heavy_after(1)
@pytest.mark.parametrize("words", [["job.py"], ["-m", "job"], ["--log-dir=logs", "/bin/true"]])
def test_a_deleted_working_folder_is_named_if_the_job_needs_it(sandbox, words):
    deleted = machine.shell("mkdir work; cd work; rmdir ../work")
    job = machine.start(sandbox, deleted, "launch", *words).finish(2)
    assert machine.is_one_line(job, "the working folder has been deleted")


def hide_the_library(folder):
    """Give the folder a broken module for each of Python's own, and for oarlock's dependencies."""
    for name in *sys.stdlib_module_names, "zmq", "msgpack", "click", "rich", "psutil":
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")


# This is what the installed `oarlock` command does. Unlike `python -m`, it starts from any folder.
COMMAND = "from oarlock.__main__ import main; main()"


@pytest.mark.parametrize("way", ["hosts", "preloaded", "bench", "doctor"])
@pytest.mark.heavy
@pytest.mark.slow_after(2)
@pytest.mark.timeout(400)  # Doctor loads the frameworks, and prints nothing until it has finished.
def test_no_module_in_the_working_folder_is_taken_for_pythons(sandbox, way):
    (sandbox.folder / "src").mkdir()
    script = sandbox.script("print('ran')", "src/job.py")
    (sandbox.folder / "src" / "command.py").write_text(COMMAND)
    args, expected = {
        "hosts": (["launch", *machine.two_hosts(sandbox), script], "b [1] ran"),
        "preloaded": (["launch", "--preload=json", script], "[0] ran"),
        "bench": (["bench", "--largest=8"], "every result was correct"),
        "doctor": (["doctor"], "self-test"),
    }[way]
    hide_the_library(sandbox.folder)
    job = sandbox.popen([sys.executable, "src/command.py", *args]).finish(0)
    assert expected in job.out
    assert not machine.complaints(job)


@pytest.mark.heavy
def test_no_module_on_pythonpath_is_taken_for_pythons(sandbox):
    (sandbox.folder / "lib").mkdir()
    (sandbox.folder / "lib" / "queue.py").write_text("JOBS = 7")
    job = sandbox.run("import queue; print(queue.JOBS)", n=1, env={"PYTHONPATH": "lib"})
    assert (job.lines(0), job.err) == (["7"], "")


@pytest.mark.heavy
def test_the_working_folder_may_be_that_of_the_packages(sandbox):
    inside = machine.shell(f"cd {sysconfig.get_path('purelib')}")
    assert sandbox.popen([*inside, *OARLOCK, "launch", "echo", "ran"]).finish(0).lines(0) == ["ran"]


@pytest.mark.heavy
def test_a_rank_is_told_of_a_file_that_hides_a_standard_module(sandbox):
    (sandbox.folder / "queue.py").write_text("JOBS = []")
    job = sandbox.run("import queue; queue.SimpleQueue()", n=1, code=1)
    assert "in rank 0, queue.py hides Python's own module queue; rename that file" in job.err


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"HOME": "/home/a"}, "/home/a/.config"),
        ({"HOME": "/home/a", "XDG_CONFIG_HOME": "/etc/a"}, "/etc/a"),
        ({"HOME": "/home/a", "XDG_CONFIG_HOME": "~/b"}, "/home/a/b"),
        ({"XDG_CONFIG_HOME": "/etc/a"}, "/etc/a"),
        ({"XDG_CONFIG_HOME": "~/b"}, None),
        ({"HOME": "~"}, None),
        ({}, None),
    ],
)
def test_the_folders_of_a_user_without_a_passwd_entry(monkeypatch, environ, expected):
    monkeypatch.setattr("os.getuid", lambda: 3_999_999)
    assert paths.user_folder(environ, "XDG_CONFIG_HOME", "~/.config") == expected


@needs_root
@pytest.mark.heavy
def test_a_user_without_a_home_is_asked_for_a_token_only_on_several_hosts(sandbox):
    sandbox.environ["OARLOCK_STATE_DIR"] = None
    script = sandbox.script(SUM)
    alone = machine.start(sandbox, machine.stranger(), "launch", "-n", 2, script).finish(0)
    assert alone.lines(0) == ["sum 3"]
    flags = "--nnodes=2", "--node-rank=0", f"--master=127.0.0.1:{sandbox.port()}"
    job = machine.start(sandbox, machine.stranger(), "launch", *flags, script).finish(2)
    assert "no home folder" in job.err
    assert "OARLOCK_TOKEN" in job.err
    assert not (sandbox.folder / "~").exists()


@pytest.mark.heavy
def test_a_restart_says_that_the_program_has_been_deleted(sandbox):
    job = sandbox.launch("--max-restarts=1", sandbox.shell("rm job.sh; exit 3")).finish(126)
    assert "it has been deleted or moved since the job began" in job.report


@pytest.mark.heavy
def test_a_job_whose_oarlock_is_deleted_gives_no_internal_error(sandbox):
    shutil.copytree(ROOT / "oarlock", sandbox.folder / "lib" / "oarlock")
    script = sandbox.script("import shutil; shutil.rmtree('lib'); raise KeyError(7)")
    sandbox.environ["PYTHONPATH"] = str(sandbox.folder / "lib")
    job = sandbox.launch("--log-dir=logs", script).finish(1)
    assert "rank 0 raised KeyError: 7" in job.report
