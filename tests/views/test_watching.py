"""`oarlock ps` and `oarlock stacks`, looking at real jobs."""

import json
import signal

from harness import FIRST_LINE

BUSY_AND_WAITING = """
    import numpy as np, oarlock
    group = oarlock.init()
    print(f"[bold]step {rank}")
    def spin():
        ballast = b"x" * 200_000_000
        print("spinning")
        while True: pass
    spin() if rank == 1 else group.all_reduce(np.ones(4))
"""


def test_ps_and_stacks_show_what_each_rank_is_doing(sandbox, four_gpus):
    # The name must be unique, because `stacks` sees all of the user's jobs, even another test's.
    name = sandbox.sockets.name
    job = sandbox.start(BUSY_AND_WAITING, "--job-id", name, n=3).expect("spinning")

    def others_wait_for_rank_1(ranks):
        both_wait = ranks[0]["state"] == ranks[2]["state"] == "waiting"
        return both_wait and ranks[0]["waiting_for"] == [1]

    status = sandbox.status(job, others_wait_for_rank_1)
    waiting, busy, _ = status["ranks"]
    assert waiting["collective"] == f"all_reduce(float64[4], op='sum') at job.py:{FIRST_LINE + 7}"
    assert (busy["state"], busy["last_line"]) == ("running", "spinning")
    assert busy["cpu_percent"] > waiting["cpu_percent"]
    assert busy["memory_bytes"] > 200e6 > waiting["memory_bytes"]

    table = sandbox.oarlock("ps", env=four_gpus | {"FAKE_NVML_PID": str(busy["pid"])}).out
    for text in f"job {name}", "[bold]step 0", "for rank 1", "3.0 GB":
        assert text in table

    stacks = sandbox.oarlock("stacks", name).out
    assert stacks.startswith("rank 1:")
    assert stacks.index("in spin") < stacks.index("ranks 0, 2:")
    assert sandbox.oarlock("stacks", job.pid).out == stacks
    assert f"{name} (pid" in sandbox.oarlock("stacks", "nonesuch", code=2).err

    screen = sandbox.terminal("ps", "--watch", columns=160).expect("spinning")
    screen.type("\x03").finish(130)
    job.signal(signal.SIGTERM).finish(143)
    running = json.loads(sandbox.oarlock("ps", "--json").out)["jobs"]
    assert job.pid not in [entry["pid"] for entry in running]


def test_jobs_of_one_name_are_told_apart_by_pid(sandbox):
    name = sandbox.sockets.name
    first, second, other = jobs = [
        sandbox.launch("--job-id", job_id, "sh", "-c", "echo ready; head -c 1 gate-a").expect(
            "ready"
        )
        for job_id in (name, name, f"{name}-other")
    ]
    error = sandbox.oarlock("stacks", name, code=2).err
    assert f"give the pid of one of {name} (pid {first.pid}), {name} (pid {second.pid})" in error
    assert f"(pid {other.pid})" not in error
    assert "rank 0" in sandbox.oarlock("stacks", second.pid).out
    for job in jobs:
        job.signal(signal.SIGTERM).finish(143)


def test_asking_for_stacks_harms_no_program(sandbox):
    job = sandbox.launch("sh", "-c", "echo ready; head -c 1 gate-a").expect("ready")
    assert "rank 0: no stack" in sandbox.oarlock("stacks", job.pid).out
    sandbox.open_gate("a")
    job.finish(0)
