"""Nothing outlives a job. The `sandbox` fixture makes the same checks after every other test too."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from harness import OARLOCK

BREEDS = """
    import oarlock, subprocess
    oarlock.init().barrier()
    stubborn = "trap '' TERM INT HUP; echo; exec sleep 600"
    for detach in False, True:  # both keep the rank's stderr open
        subprocess.Popen(["sh", "-c", stubborn], stdout=-1, start_new_session=detach).stdout.readline()
    subprocess.run("setsid sleep 600 &", shell=True)  # an orphan from the start
    print("ready")
    await_gate("a")
    sys.exit(int(os.environ.get("CODE", 0)))
"""


@pytest.mark.parametrize("code", [0, 5])
def test_nothing_is_left_when_the_launcher_returns(sandbox, code):
    job = sandbox.start(BREEDS, env={"CODE": str(code)}).expect("ready", 2)
    sandbox.open_gate("a")
    job.process.wait()
    assert sandbox.survivors() == []
    assert not os.listdir(sandbox.sockets)
    assert ("ended 6 background tasks" in job.finish(code).err) == (code == 0)


@pytest.mark.parametrize("victim", ["launcher", "launcher's group", "agent"])
def test_nothing_is_left_after_sigkill(sandbox, victim):
    job = sandbox.start(BREEDS, start_new_session=True).expect("ready", 2)
    pid = {"launcher": job.pid, "launcher's group": -job.pid, "agent": job.agent().pid}[victim]
    os.kill(pid, signal.SIGKILL)
    job.finish(137 if victim == "agent" else -9)
    assert sandbox.survivors(within=10) == []


def test_nothing_is_left_after_sigkill_while_ranks_are_starting(sandbox):
    job = sandbox.start("open_gate('a'); import numpy; forever()", n=16)
    sandbox.await_gate("a")
    job.signal(signal.SIGKILL).finish(-9)
    assert sandbox.survivors(within=10) == []


def test_ranks_die_even_if_both_of_our_processes_are_killed_at_once(sandbox):
    job = sandbox.start("print('ready'); forever()", wrapper="$PY job.py; echo").expect("ready", 2)
    both = [psutil.Process(job.pid), job.agent()]
    for action in psutil.Process.suspend, psutil.Process.kill:
        for process in both:
            action(process)
    job.finish(-9)
    assert sandbox.survivors(within=10) == []
    (folder,) = sandbox.sockets.iterdir()  # nobody was left to remove it
    folder.rename(sandbox.sockets / "expected")


@pytest.mark.parametrize("kill_agent", [False, True])
def test_children_that_the_launcher_inherited_are_not_touched(sandbox, kill_agent):
    sandbox.script("print('ready'); await_gate('a')")
    line = 'setsid sleep 600 >&- 2>&- & echo $!; sleep 600 >&- 2>&- & echo $!; exec "$@"'
    job = sandbox.popen(["sh", "-c", line, "sh", *OARLOCK, "launch", "job.py"]).expect("ready")
    strangers = [psutil.Process(int(word)) for word in job.out.split()[:2]]
    if kill_agent:
        next(c for c in psutil.Process(job.pid).children() if c not in strangers).kill()
    sandbox.open_gate("a")
    job.finish(137 if kill_agent else 0)
    assert set(sandbox.survivors()) == set(strangers)
    for process in strangers:
        process.kill()


def test_multiprocessing_gets_to_remove_a_killed_ranks_shared_memory(sandbox):
    source = """
        from multiprocessing import shared_memory
        print(shared_memory.SharedMemory(create=True, size=4096).name)
        os.kill(os.getpid(), 9)
    """
    (name,) = sandbox.run(source, n=1, code=137).lines(0)
    assert not Path("/dev/shm", name).exists()


def test_a_forking_leftover_cannot_outrun_the_sweep(sandbox):
    hopper = "import os, signal\nsignal.signal(15, signal.SIG_IGN)\nprint(flush=True)\n"
    hopper += (
        "for _ in range(5000):\n    if os.fork(): os._exit(0)\n    os.setsid()\nsignal.pause()"
    )
    sandbox.run(
        f"import subprocess; subprocess.Popen([{sys.executable!r}, '-c', {hopper!r}], stdout=-1).stdout.readline()",
        n=1,
    )
    assert sandbox.survivors() == []
