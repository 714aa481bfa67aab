"""Jobs that inherit an unusual state from their parent, or run in a bare container."""

import signal
import sys

import machine
import pytest
from machine import SUM, needs_root

from oarlock.launcher.base import sockets

_CATCHABLE = "signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}"
_MANY_FILES = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
for _ in range(1100):
    os.set_inheritable(os.dup(0), True)
"""
_ODD_HOST_NAME = "printf 'no such host\\xff' > /proc/sys/kernel/hostname"


def as_root(condition):
    return pytest.param(condition, marks=needs_root)


CONDITIONS = {
    "ignored signals": machine.python(f"for n in {_CATCHABLE}: signal.signal(n, signal.SIG_IGN)"),
    "blocked signals": machine.python(f"signal.pthread_sigmask(signal.SIG_BLOCK, {_CATCHABLE})"),
    "many open files": machine.python(_MANY_FILES),
    "ASCII locale": ["env", "LC_ALL=C", "PYTHONUTF8=0", "PYTHONCOERCECLOCALE=0", "A=é\udcff"],
    "odd folder": machine.shell("mkdir $'é \\xff:'; cd $'é \\xff:'"),
    "umask": as_root([*machine.stranger(), *machine.shell("umask 777")]),
    "odd host name": as_root(["unshare", "--uts", *machine.shell(_ODD_HOST_NAME)]),
    "outer /proc": as_root(["unshare", "--pid", "--fork", "--kill-child"]),
    "no /proc": as_root(machine.mounts("mount -t tmpfs empty /proc")),
}


@pytest.mark.heavy
@pytest.mark.parametrize("way", ["preloaded", pytest.param("hosts", marks=pytest.mark.slow)])
@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_a_job_fails_restarts_and_succeeds(sandbox, condition, way):
    source = """
        import numpy as np, oarlock
        group = oarlock.init()
        if rank == 1 and os.environ["OARLOCK_ATTEMPT"] == "0":
            raise KeyError("a passing fault")
        print("sum", group.all_reduce(np.array(rank + 1)))
    """
    flags = {"preloaded": ["-n", 2, "--preload=numpy"], "hosts": machine.two_hosts(sandbox)}
    script = sandbox.folder / sandbox.script(source)
    job = machine.start(sandbox, condition, "launch", *flags[way], "--max-restarts=1", script)
    job.finish(0)
    assert job.lines(0) == job.lines(1) == ["sum 3"]
    assert "rank 1 raised KeyError: 'a passing fault'" in job.err
    assert job.err.count("Traceback") == 1


@pytest.mark.heavy
def test_a_signal_that_the_parent_has_blocked_still_stops_the_job(sandbox):
    script = sandbox.script("print('started'); forever()")
    job = machine.start(sandbox, CONDITIONS["blocked signals"], "launch", script)
    job.expect("started").signal(signal.SIGTERM).finish(143)


@needs_root
def test_pid_1_with_the_outer_proc_ends_what_the_ranks_leave(sandbox):
    script = sandbox.script("import subprocess; subprocess.Popen(['setsid', 'sleep', '1d'])")
    job = machine.start(sandbox, ["unshare", "--pid", "--fork"], "launch", script).finish(0)
    assert job.err == "oarlock: ended 1 background task that the ranks left running\n"


@needs_root
@pytest.mark.heavy
def test_preloading_says_that_it_needs_proc(sandbox):
    without_proc = machine.mounts("mount -t tmpfs empty /proc")
    words = "launch", "--preload=json", sandbox.script("print('ran')")
    job = machine.start(sandbox, without_proc, *words).finish(0)
    assert job.lines(0) == ["ran"]
    assert "cannot preload: /proc is not mounted" in job.err


@needs_root
@pytest.mark.heavy
@pytest.mark.parametrize("words", [["launch", "true"], ["ps"]])
def test_a_missing_null_device_is_named(sandbox, words):
    job = machine.start(sandbox, machine.mounts("mount -t tmpfs empty /dev"), *words).finish(2)
    assert machine.is_one_line(job, "cannot open /dev/null", "mount /dev")


@needs_root
@pytest.mark.heavy
def test_a_rank_may_run_as_a_user_who_can_enter_the_jobs_folder(sandbox):
    job = sandbox.launch("-n", 2, *machine.stranger(), sys.executable, sandbox.script(SUM))
    assert job.finish(0).lines(0) == ["sum 3"]


@needs_root
@pytest.mark.heavy
def test_a_rank_may_run_in_another_network_namespace(sandbox):
    script = sandbox.script("import oarlock; oarlock.Store().set('a', b'1'); raise KeyError(7)")
    job = sandbox.launch("unshare", "--net", sys.executable, script).finish(1)
    assert "rank 0 raised KeyError: 7" in job.report


@needs_root
@pytest.mark.heavy
def test_another_user_is_not_let_in_at_an_abstract_address(sandbox):
    path = f"{sandbox.sockets}/control"
    source = f"""
        import socket
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("\\0" + {path!r})
    """
    with sockets.Listener(path) as listener:
        sandbox.popen([*machine.stranger(), sys.executable, sandbox.script(source)]).finish(0)
        assert list(sockets.accept_all(listener)) == []
        with sockets.connect(path):
            (ours,) = sockets.accept_all(listener)
            ours.close()


@pytest.mark.heavy
@pytest.mark.parametrize("redirections", ["<&- >&- 2>&-", "<&- >&-", ">&- 2>&-"])
@pytest.mark.slow_after(1)
def test_init_needs_neither_the_launcher_nor_standard_streams(sandbox, redirections):
    source = """
        import oarlock
        store = oarlock.Store()
        store.set("key", b"value")
        os.write(1, b"This must not go into one of the store's sockets.")
        with open("result", "wb") as file:
            file.write(store.get("key"))
    """
    closed = machine.shell(f"exec {redirections}")
    sandbox.popen([*closed, sys.executable, sandbox.script(source)]).finish(0)
    assert (sandbox.folder / "result").read_bytes() == b"value"


@needs_root
def test_a_loopback_interface_that_is_down_is_named(sandbox):
    _, ssh, hosts = machine.two_hosts(sandbox)
    job = machine.start(sandbox, ["unshare", "--net"], "launch", ssh, hosts, "true").finish(2)
    assert machine.is_one_line(job, "ip link set lo up")
