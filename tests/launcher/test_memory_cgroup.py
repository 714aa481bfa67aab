"""Jobs in a real cgroup with a memory limit, in which the kernel kills one of the processes."""

import contextlib
import json
import os
import re
import signal
import sys
import textwrap
from pathlib import Path

import machine
import pytest
from harness import wait_until

pytestmark = pytest.mark.heavy

LIMIT = 400 << 20
COUNTED = "the kernel counted an out-of-memory kill"

# The kernel chooses the process with the highest score. So `use_up_memory` costs the life of the
# process that the test has in mind, and of no other, because it stops at the first kill.
HOG = """
def use_up_memory(victim):
    from oarlock import linux
    with open(f"/proc/{victim}/oom_score_adj", "w") as file:
        file.write("1000")
    before, chunks = linux.oom_kills(), []
    while linux.oom_kills() == before:
        chunks.append(b"x" * (1 << 20))
    chunks.clear()
    if victim == os.getpid():
        forever()
is_first_attempt = os.environ.get("OARLOCK_ATTEMPT") == "0"
"""


def script(sandbox, source):
    return sandbox.script(HOG + textwrap.dedent(source))


def own_memory_cgroup():
    """Return this process's cgroup, and the name of the file that has a cgroup's limit."""
    text = Path("/proc/self/cgroup").read_text()
    if version_1 := re.search(r"^\d+:memory:(.*)", text, re.MULTILINE):
        return Path(f"/sys/fs/cgroup/memory{version_1[1]}"), "memory.limit_in_bytes"
    return Path("/sys/fs/cgroup" + text.partition("0::")[2].strip()), "memory.max"


@pytest.fixture
def limited(sandbox):
    """Return the condition of a new cgroup. It lies inside ours, so that our limits still hold."""
    parent, limit_file = own_memory_cgroup()
    cgroup = parent / f"oarlock-test-{os.getpid()}"
    try:
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        if not (cgroup / limit_file).exists():
            pytest.skip("a new cgroup cannot limit its memory")
        (cgroup / limit_file).write_text(str(LIMIT))
        for no_swapping in "memory.swappiness", "memory.swap.max":
            with contextlib.suppress(OSError):
                (cgroup / no_swapping).write_text("0")
        yield machine.shell(f"echo $$ > {cgroup}/cgroup.procs || exit")
    finally:
        members = cgroup / "cgroup.procs"
        for pid in members.read_text().split():  # Only a test that has failed leaves any.
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda: not members.read_text(), "the cgroup is empty")
        cgroup.rmdir()


def launch(sandbox, limited, source, *flags):
    return machine.start(sandbox, limited, "launch", "-n2", *flags, script(sandbox, source))


def report(sandbox):
    return json.loads(sandbox.oarlock("report", "--json").out)


def failures(report):
    found = [attempt["failure"] for attempt in report["attempts"]]
    return [failure and (failure["kind"], failure["rank"]) for failure in found]


@pytest.mark.parametrize(
    "flags", [[], ["--max-restarts=1", "--preload=numpy"]], ids=["plain", "restart and preload"]
)
def test_a_rank_is_named(sandbox, limited, flags):
    source = """
        import oarlock
        group = oarlock.init()
        if rank == 1:
            use_up_memory(os.getpid())
        group.barrier()
    """
    job = launch(sandbox, limited, source, *flags).finish(137)
    assert f"rank 1 was killed by SIGKILL, and {COUNTED}" in job.report
    recorded = report(sandbox)
    assert failures(recorded) == [("out-of-memory", 1)] * (2 if flags else 1)
    assert COUNTED in recorded["cause"]


def test_recover_replaces_the_rank_and_a_later_kill_is_not_put_down_to_memory(sandbox, limited):
    source = """
        import oarlock
        def train(state):
            group = oarlock.init()
            while state.step < 6:
                place = rank, state.step, os.environ["OARLOCK_ATTEMPT"]
                if place == (1, 2, "0"):
                    use_up_memory(os.getpid())
                if place == (0, 4, "1"):
                    os.kill(os.getpid(), signal.SIGKILL)
                group.barrier()
                state.step += 1
        oarlock.recover(train, step=0)
    """
    launch(sandbox, limited, source, "--max-restarts=2", "--preload=numpy").finish(0)
    recorded = report(sandbox)
    assert failures(recorded) == [("out-of-memory", 1), ("signal", 0), None]
    assert [attempt["kept"] for attempt in recorded["attempts"][:2]] == [[0], [1]]


def test_a_pool_names_the_rank_and_goes_on(sandbox, limited):
    source = """
        import oarlock
        with oarlock.Pool(2) as pool:
            pool.push(kept=1)
            try:
                pool.on(1).run(lambda: use_up_memory(os.getpid()))
            except oarlock.RankFailed as error:
                print(error)
            print(pool.run(lambda: "kept" in oarlock.namespace()))
    """
    job = sandbox.popen([*limited, sys.executable, script(sandbox, source)]).finish(0)
    assert f"rank 1 was killed by SIGKILL, and {COUNTED}" in job.out
    assert job.out.endswith("[True, False]\n")
    assert failures(report(sandbox))[0] == ("out-of-memory", 1)


@pytest.mark.parametrize(
    ("then", "code"),
    [("raise RuntimeError('a worker has died')", 1), ("open_gate('a'); forever()", 143)],
    ids=["the rank raises", "the rank hangs"],
)
def test_the_kill_of_a_child_is_mentioned(sandbox, limited, then, code):
    source = f"""
        if rank == 0:
            forever()
        if os.fork() == 0:
            use_up_memory(os.getpid())
        os.wait()
        {then}
    """
    job = launch(sandbox, limited, source)
    if "forever" in then:
        sandbox.await_gate("a")
        job.signal(signal.SIGTERM)
    assert COUNTED in job.finish(code).err
    assert COUNTED in sandbox.oarlock("logs").err
    assert ("out-of-memory", 1) not in failures(report(sandbox))


@pytest.mark.parametrize("victim", ["agent", "keeper"])
def test_the_kill_of_the_launcher_is_explained(sandbox, limited, victim):
    source = f"""
        import psutil
        agent, keeper, *_ = psutil.Process().parents()
        await_gate("a")
        if rank == 1:
            use_up_memory({victim}.pid)
        forever()
    """
    job = launch(sandbox, limited, source)
    wait_until(lambda: any(sandbox.state.glob("jobs/*/events.jsonl")), "the job has a record")
    sandbox.open_gate("a")
    assert COUNTED in job.finish({"agent": 137, "keeper": -signal.SIGKILL}[victim]).err
    assert report(sandbox)["status"] == "lost"
    sandbox.oarlock("wait", job.pid, code=137)
