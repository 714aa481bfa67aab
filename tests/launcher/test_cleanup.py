"""Nothing outlives a job. The `sandbox` fixture makes the same checks after every other test."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from harness import NEVER, OARLOCK, PATIENCE, set_constant

# Each rank leaves three processes behind, all of which keep its stderr open: two that ignore the
# usual signals, one of them in a session of its own, and one that is an orphan from the start.
LEAVES_CHILDREN = """
    import oarlock, subprocess
    oarlock.init().barrier()
    stubborn = ["sh", "-c", "trap '' TERM INT HUP; echo; exec sleep 600"]
    for detach in False, True:
        child = subprocess.Popen(stubborn, stdout=subprocess.PIPE, start_new_session=detach)
        child.stdout.readline()
    subprocess.run("setsid sleep 600 &", shell=True)
    print("ready")
    await_gate("a")
    sys.exit(int(os.environ.get("CODE", 0)))
"""


@pytest.mark.parametrize("code", [0, 5])
@pytest.mark.heavy_after(1)
def test_nothing_is_left_when_the_launcher_returns(sandbox, code):
    job = sandbox.start(LEAVES_CHILDREN, env={"CODE": str(code)}).expect("ready", 2)
    sandbox.open_gate("a")
    job.process.wait()
    assert sandbox.survivors() == []
    assert not os.listdir(sandbox.sockets)
    # Only a job that has succeeded mentions its leftovers.
    was_mentioned = "ended 6 background tasks" in job.finish(code).err
    assert was_mentioned == (code == 0)


@pytest.mark.parametrize(
    ("victim", "code"), [("agent", 137), ("keeper", -9), ("keeper's group", -9)]
)
@pytest.mark.heavy_after(1)
def test_nothing_is_left_after_sigkill(sandbox, victim, code):
    job = sandbox.start(LEAVES_CHILDREN, start_new_session=True).expect("ready", 2)
    pids = {"keeper": job.pid, "keeper's group": -job.pid, "agent": job.agent().pid}
    os.kill(pids[victim], signal.SIGKILL)
    job.finish(code)
    assert sandbox.survivors(within=PATIENCE) == []


def test_nothing_is_left_after_sigkill_while_ranks_are_starting(sandbox):
    job = sandbox.start("open_gate('a'); forever()", n=16)
    sandbox.await_gate("a")
    job.signal(signal.SIGKILL).finish(-9)
    assert sandbox.survivors(within=PATIENCE) == []


def test_ranks_die_when_the_keeper_and_the_agent_are_both_killed(sandbox):
    job = sandbox.start("print('ready'); forever()", wrapper="$PY job.py; echo").expect("ready", 2)
    sandbox.kill_keeper_and_agent(job)
    assert sandbox.survivors(within=PATIENCE) == []


@pytest.mark.parametrize(("kill_agent", "code"), [(False, 0), (True, 137)])
@pytest.mark.heavy_after(1)
def test_children_that_the_launcher_inherited_are_not_touched(sandbox, kill_agent, code):
    sandbox.script("print('ready'); await_gate('a')")
    # The shell starts two children, prints their pids, and then becomes the keeper.
    line = 'setsid sleep 600 >&- 2>&- & echo $!; sleep 600 >&- 2>&- & echo $!; exec "$@"'
    job = sandbox.popen(["sh", "-c", line, "sh", *OARLOCK, "launch", "job.py"]).expect("ready")
    inherited = {psutil.Process(int(pid)) for pid in job.out.split()[:2]}
    if kill_agent:
        (agent,) = set(psutil.Process(job.pid).children()) - inherited
        agent.kill()
    sandbox.open_gate("a")
    job.finish(code)
    assert set(sandbox.survivors()) == inherited
    for process in inherited:
        process.kill()


@pytest.mark.heavy
def test_multiprocessing_gets_to_remove_a_killed_ranks_shared_memory(sandbox):
    source = """
        from multiprocessing import shared_memory
        print(shared_memory.SharedMemory(create=True, size=4096).name)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    # The resource tracker does the removing. It ignores SIGTERM, and SIGKILL must not overtake it.
    setup = set_constant("oarlock.launcher.base.tree.PATIENCE", NEVER)
    (name,) = sandbox.run(source, n=1, code=137, setup=setup).lines(0)
    assert not Path("/dev/shm", name).exists()


@pytest.mark.heavy
def test_a_leftover_that_keeps_forking_is_ended(sandbox):
    # This process moves to a new pid and a new session, again and again. Whether a signal hits it
    # meanwhile is a matter of chance, so it comes to rest long before the launcher gives up.
    leftover = """
        import time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        end = time.monotonic() + 0.7
        open_gate("a")
        while time.monotonic() < end:
            if os.fork():
                os._exit(0)
            os.setsid()
        forever()
    """
    sandbox.script(leftover, "leftover.py")
    source = "import subprocess; subprocess.Popen([sys.executable, 'leftover.py']); await_gate('a')"
    sandbox.run(source, n=1, setup=set_constant("oarlock.launcher.base.tree.PATIENCE", 0.05))
    assert sandbox.survivors() == []


@pytest.mark.peers
def test_pytorch_gets_to_remove_its_shared_files_of_every_attempt(sandbox):
    source = """
        import torch.multiprocessing
        torch.multiprocessing.set_sharing_strategy("file_system")
        shared = torch.ones(1).share_memory_()
        print("/dev/shm" + shared.untyped_storage()._share_filename_cpu_()[1].decode())
        if os.environ["OARLOCK_ATTEMPT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
    """
    job = sandbox.run(source, "--max-restarts=1", "--preload=torch", n=1)
    assert sandbox.survivors() == []
    assert [os.path.exists(path) for path in job.lines(0)] == [False, False]
    assert "background" not in job.err
