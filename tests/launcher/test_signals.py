import contextlib
import os
import signal

import psutil
import pytest
from harness import OARLOCK

SAVES_ON_SIGTERM = """
    import multiprocessing, numpy as np, oarlock
    group, stop = oarlock.init(), np.zeros(1)
    loader = multiprocessing.get_context("fork").Process(target=forever, daemon=True)
    loader.start()
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"usr1\\n"))
    signal.signal(signal.SIGUSR2, lambda *_: os.write(1, b"usr2\\n"))
    print("ready")
    step = 0
    while not group.all_reduce(np.array(len(asked)), "max"):
        step += 1
    print("saving")
    await_gate("a")
    print("saved", step, loader.is_alive())
"""


@pytest.mark.parametrize(
    "wrapper", [None, "$PY job.py; echo must not go on"], ids=["direct", "wrapped"]
)
def test_a_preempted_job_gets_its_signals_and_time_to_save(sandbox, wrapper):
    flags = "--grace", "40", "--max-restarts", "3", "--log-dir", "logs"
    job = sandbox.start(SAVES_ON_SIGTERM, *flags, wrapper=wrapper).expect("ready", 2)
    job.signal(signal.SIGUSR1).expect("usr1", 2).signal(signal.SIGUSR2).expect("usr2", 2)
    job.signal(signal.SIGTERM).expect("saving", 2).signal(signal.SIGTERM)
    sandbox.open_gate("a")
    job.finish(143)
    assert job.lines(0) == job.lines(1)
    assert [line.split()[0] for line in job.lines(0)] == [
        "ready",
        "usr1",
        "usr2",
        "saving",
        "saved",
    ]
    assert job.lines(0)[-1].endswith("True")
    assert (sandbox.outcome()["status"], sandbox.outcome()["attempts"]) == ("stopped", 1)


def test_grace_bounds_the_wait(sandbox):
    job = sandbox.start(SAVES_ON_SIGTERM, "--grace", "0.5").expect("ready", 2)
    job.signal(signal.SIGTERM).finish(143)
    assert "saved" not in job.out
    assert "killing ranks 0, 1" in job.err


def test_a_scheduler_that_signals_every_process_causes_no_restart(sandbox):
    job = sandbox.start("print('ready'); forever()", "--max-restarts", "3").expect("ready", 2)
    for process in sorted(sandbox.processes(), key=lambda process: process.create_time()):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert job.finish(143).out.count("ready") == 2


def test_an_error_while_saving_is_shown(sandbox):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        open_gate("ab"[rank])
        signal.sigwait([signal.SIGTERM])  # not a handler, whose traceback differs with the moment
        open("/no/such/place", "w")
    """
    job = sandbox.start(source, "--show-ranks", "none")
    sandbox.await_gate("a")
    sandbox.await_gate("b")
    job.signal(signal.SIGTERM).finish(143)
    assert job.err.count("FileNotFoundError") == 1


def test_a_hangup_stops_the_job(sandbox):
    job = sandbox.start("print('ready'); forever()").expect("ready", 2)
    assert "SIGHUP" in job.signal(signal.SIGHUP).finish(129).err


def test_nohup_is_respected(sandbox):
    sandbox.script(
        "signal.signal(signal.SIGUSR1, lambda *_: open_gate('a')); print('ready'); await_gate('a')"
    )
    job = sandbox.popen(["nohup", *OARLOCK, "launch", "job.py"]).expect("ready")
    for process in sandbox.processes():
        process.send_signal(signal.SIGHUP)
    assert job.signal(signal.SIGUSR1).finish(0).err == ""


def test_a_signal_and_its_echo_to_the_group_are_one_interrupt(sandbox):
    source = """
        try:
            print("ready"); forever()
        finally:
            print("cleaning"); await_gate("a"); print("cleaned")
    """
    job = sandbox.start(source, start_new_session=True).expect("ready", 2)
    keeper = psutil.Process(job.pid)
    keeper.suspend()  # so that this test's own scheduling cannot part the two
    os.kill(job.pid, signal.SIGINT)
    os.killpg(job.pid, signal.SIGINT)
    keeper.resume()
    job.expect("cleaning", 2)
    sandbox.open_gate("a")
    assert job.finish(130).out.count("cleaned") == 2


def test_ctrl_c_ends_a_wait_for_other_ranks(sandbox):
    job = sandbox.start(
        "import oarlock\ngroup = oarlock.init()\ngroup.barrier() if rank else forever()"
    )
    sandbox.status(job, lambda ranks: ranks[1]["state"] == "waiting")
    assert job.signal(signal.SIGINT).finish(130).err.count("\n") == 1


def test_sigquit_shows_the_stacks_and_stops(sandbox):
    job = sandbox.start("print('ready'); forever()").expect("ready", 2)
    assert "    print('ready'); forever()" in job.signal(signal.SIGQUIT).finish(131).err


def test_a_forwarded_signal_that_kills_is_owned_up_to_and_causes_no_restart(sandbox):
    job = sandbox.start("print('ready'); forever()", "--max-restarts", "1", n=1).expect("ready")
    assert "which oarlock forwarded" in job.signal(signal.SIGUSR1).finish(138).report
    assert job.lines(0) == ["ready"]
