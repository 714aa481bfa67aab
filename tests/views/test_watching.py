"""`oarlock ps` and `oarlock stacks`, looking at real jobs."""

import json
import signal

import pytest
from harness import FIRST_LINE

# Rank 1 holds memory and keeps a core busy until gate "a" opens. The other ranks wait for it.
BUSY_AND_WAITING = """
    import numpy as np, oarlock
    group = oarlock.init()
    print(f"[bold]step {rank}")
    def work():
        ballast = b"x" * 200_000_000
        gate = os.open("gate-a", os.O_RDWR)
        print("spinning")
        while not select.select([gate], [], [], 0)[0]:
            pass
        print("resting"); select.select([], [], [])
    if rank == 1:
        work()
    group.all_reduce(np.ones(4))
"""

WAITS_AT_A_GATE = "sh", "-c", "echo ready; head -c 1 gate-a"


def test_ps_and_stacks_show_what_each_rank_is_doing(sandbox, four_gpus):
    # The name must be unique, because `stacks` sees all of the user's jobs, even another test's.
    name = sandbox.sockets.name
    job = sandbox.start(BUSY_AND_WAITING, "--job-id", name, n=3).expect("spinning")

    def others_wait_for_rank_1(ranks):
        calls = [str(rank["collective"]) for rank in (ranks[0], ranks[2])]
        both_wait = all(call.startswith("all_reduce") for call in calls)
        # On a busy machine, rank 1 may get no CPU time between two particular readings.
        is_busier = ranks[1]["cpu_percent"] > ranks[0]["cpu_percent"]
        return both_wait and ranks[0]["waiting_for"] == [1] and is_busier

    waiting, busy, also_waiting = sandbox.status(job, others_wait_for_rank_1)["ranks"]
    sandbox.open_gate("a")
    job.expect("resting")
    assert waiting["state"] == also_waiting["state"] == "waiting"
    assert waiting["collective"] == f"all_reduce(float64[4], op='sum') at job.py:{FIRST_LINE + 12}"
    assert (busy["state"], busy["last_line"]) == ("running", "spinning")
    assert busy["memory_bytes"] > 200e6 > waiting["memory_bytes"]

    table = sandbox.oarlock("ps", env=four_gpus | {"FAKE_NVML_PID": str(busy["pid"])}).out
    for text in f"job {name}", "[bold]step 0", "for rank 1", "3.0 GB":
        assert text in table

    stacks = sandbox.oarlock("stacks", name).out
    assert stacks.startswith("rank 1:")
    assert stacks.index("in work") < stacks.index("ranks 0, 2:")
    assert sandbox.oarlock("stacks", job.pid).out == stacks
    assert f"{name} (pid" in sandbox.oarlock("stacks", "nonesuch", code=2).err

    screen = sandbox.terminal("ps", "--watch", columns=160).expect("resting")
    screen.type("\x03").finish(130)
    job.signal(signal.SIGTERM).finish(143)
    running = json.loads(sandbox.oarlock("ps", "--json").out)["jobs"]
    assert job.pid not in [entry["pid"] for entry in running]


@pytest.mark.heavy
def test_jobs_of_one_name_are_told_apart_by_pid(sandbox):
    name = sandbox.sockets.name
    jobs = []
    for job_id in name, name, f"{name}-other":
        jobs.append(sandbox.launch("--job-id", job_id, *WAITS_AT_A_GATE).expect("ready"))
    first, second, other = jobs
    error = sandbox.oarlock("stacks", name, code=2).err
    assert f"give the pid of one of {name} (pid {first.pid}), {name} (pid {second.pid})" in error
    assert f"(pid {other.pid})" not in error
    assert "rank 0" in sandbox.oarlock("stacks", second.pid).out
    for job in jobs:
        job.signal(signal.SIGTERM).finish(143)


def test_asking_for_stacks_harms_no_program(sandbox):
    job = sandbox.launch(*WAITS_AT_A_GATE).expect("ready")
    assert "rank 0: no stack" in sandbox.oarlock("stacks", job.pid).out
    sandbox.open_gate("a")
    job.finish(0)
