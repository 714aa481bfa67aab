"""--max-restarts on one host, and what becomes of the logs of earlier attempts and jobs."""

import re
import signal


def test_each_attempt_starts_clean_and_earlier_logs_are_kept(sandbox):
    # Rank 0 fails in attempt 0, and rank 1 in attempt 1.
    source = """
        import numpy as np, oarlock
        attempt = int(os.environ["OARLOCK_ATTEMPT"])
        store = oarlock.Store()
        group = oarlock.init()
        store.add("seen")
        store.barrier()
        print("attempt", attempt, int(store.get("seen")), group.all_reduce(np.ones(1))[0])
        group.barrier()
        assert rank != attempt, "flaky"
        group.barrier()
    """
    job = sandbox.run(source, "--max-restarts=5", "--log-dir=logs")
    assert job.lines(0) == [f"attempt {attempt} 2 2.0" for attempt in range(3)]
    assert "restart 2 of 5" in job.report
    log = (sandbox.folder / "logs" / "workerlog.0").read_text()
    assert log.index("attempt 0") < log.index("flaky") < log.index("--- oarlock: attempt 1 ---")
    outcome = sandbox.outcome()
    assert (outcome["status"], outcome["attempts"], outcome["failure"]) == ("succeeded", 3, None)
    earlier = [(failure["attempt"], failure["rank"]) for failure in outcome["earlier_failures"]]
    assert earlier == [(0, 0), (1, 1)]


def test_the_budget_runs_out_with_the_last_exit_code(sandbox):
    job = sandbox.launch("--max-restarts=2", "sh", "-c", "exit $((10 + OARLOCK_ATTEMPT))")
    assert job.finish(12).err.count("── oarlock: job") == 3


def test_ctrl_c_does_not_restart(sandbox):
    job = sandbox.start("print('ready'); forever()", "--max-restarts=2").expect("ready", 2)
    assert job.signal(signal.SIGINT).finish(130).out.count("ready") == 2


def test_restarts_leak_nothing(sandbox):
    # Each attempt prints how many descriptors the agent has, and leaves a process behind.
    program = "ls /proc/$PPID/fd | wc -l; sleep 600 & exit 1"
    job = sandbox.launch("--max-restarts=40", "sh", "-c", program).finish(1)
    counts = [int(line) for line in job.lines(0)]
    assert len(counts) == 41
    # The count varies a little, because the agent is still setting up the attempt.
    assert max(counts[-5:]) < counts[1] + 15


def test_a_second_job_appends_to_the_logs_unless_told_to_overwrite(sandbox):
    log = sandbox.folder / "logs" / "workerlog.0"
    for word in "one", "two":
        sandbox.oarlock("launch", "--log-dir", "logs", "echo", word)
    assert re.fullmatch(r"one\n--- oarlock: new job at .*: echo two ---\ntwo\n", log.read_text())
    sandbox.oarlock("launch", "--log_dir", "logs", "--log_overwrite", "True", "echo", "three")
    assert log.read_text() == "three\n"
