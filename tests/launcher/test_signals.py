"""What each signal to the launcher does to a job on one host. test_terminal.py has the keys."""

import contextlib
import os
import signal

import psutil
import pytest
from harness import ENDLESS_GRACE, OARLOCK, wait_until

WAITS = "print('ready'); forever()"

# The ranks train until any of them gets SIGTERM. They then save, which lasts until gate "a" opens.
# The child stands for a data loader, which must stay alive for as long as its rank does.
SAVES_ON_SIGTERM = """
    import multiprocessing, numpy as np, oarlock
    group = oarlock.init()
    loader = multiprocessing.get_context("fork").Process(target=forever, daemon=True)
    loader.start()
    requests_to_stop = []
    signal.signal(signal.SIGTERM, lambda *_: requests_to_stop.append(1))
    signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"usr1\\n"))
    signal.signal(signal.SIGUSR2, lambda *_: os.write(1, b"usr2\\n"))
    print("ready")
    step = 0
    while not group.all_reduce(np.array(len(requests_to_stop)), "max"):
        step += 1
    print("saving")
    await_gate("a")
    print("saved", step, loader.is_alive())
"""


@pytest.mark.parametrize(
    "wrapper", [None, "$PY job.py; echo must not go on"], ids=["direct", "wrapped"]
)
@pytest.mark.heavy_after(1)
def test_a_preempted_job_gets_its_signals_and_time_to_save(sandbox, wrapper):
    flags = ENDLESS_GRACE, "--max-restarts=3", "--log-dir=logs"
    job = sandbox.start(SAVES_ON_SIGTERM, *flags, wrapper=wrapper).expect("ready", 2)
    job.signal(signal.SIGUSR1).expect("usr1", 2)
    job.signal(signal.SIGUSR2).expect("usr2", 2)
    job.signal(signal.SIGTERM).expect("saving", 2)
    job.signal(signal.SIGTERM)  # Unlike a second Ctrl-C, this does not kill the ranks.
    sandbox.open_gate("a")
    job.finish(143)
    assert job.lines(0) == job.lines(1)
    first_words = [line.split()[0] for line in job.lines(0)]
    assert first_words == ["ready", "usr1", "usr2", "saving", "saved"]
    assert job.lines(0)[-1].endswith("True")
    outcome = sandbox.outcome()
    assert (outcome["status"], outcome["attempts"]) == ("stopped", 1)


def test_grace_bounds_the_wait(sandbox):
    source = f"signal.signal(signal.SIGTERM, lambda *_: forever()); {WAITS}"
    job = sandbox.start(source, "--grace=0.2").expect("ready", 2)
    assert "killing ranks 0, 1" in job.signal(signal.SIGTERM).finish(143).err


def test_a_scheduler_that_signals_every_process_causes_no_restart(sandbox):
    job = sandbox.start(WAITS, "--max-restarts=3").expect("ready", 2)
    for process in sorted(sandbox.processes(), key=psutil.Process.create_time):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    assert job.finish(143).out.count("ready") == 2


def test_an_error_while_saving_is_shown(sandbox):
    # The ranks use no signal handler, because its traceback would depend on when the signal came.
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        open_gate("ab"[rank])
        signal.sigwait([signal.SIGTERM])
        open("/no/such/place", "w")
    """
    job = sandbox.start(source, ENDLESS_GRACE, "--show-ranks=none")
    sandbox.await_gate("a")
    sandbox.await_gate("b")
    job.signal(signal.SIGTERM).finish(143)
    assert job.err.count("FileNotFoundError") == 1


def test_a_hangup_stops_the_job(sandbox):
    job = sandbox.start(WAITS).expect("ready", 2)
    assert "SIGHUP" in job.signal(signal.SIGHUP).finish(129).err


def test_nohup_is_respected(sandbox):
    source = """
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))
        print("ready")
        forever()
    """
    job = sandbox.popen(["nohup", *OARLOCK, "launch", sandbox.script(source)]).expect("ready")
    for process in sandbox.processes():
        process.send_signal(signal.SIGHUP)
    # SIGUSR1 takes the same way as SIGHUP would have, and so reaches the rank after it.
    assert job.signal(signal.SIGUSR1).finish(0).err == ""


@pytest.mark.heavy
def test_a_signal_and_its_echo_to_the_group_are_one_interrupt(sandbox):
    source = """
        try:
            print("ready")
            forever()
        finally:
            print("cleaning")
            await_gate("a")
            print("cleaned")
    """
    job = sandbox.start(source, ENDLESS_GRACE, start_new_session=True).expect("ready", 2)
    keeper = psutil.Process(job.pid)
    # The keeper is held still, so that a delay in this test cannot separate the two signals.
    keeper.suspend()
    wait_until(lambda: keeper.status() == psutil.STATUS_STOPPED, "the keeper has stopped")
    os.kill(job.pid, signal.SIGINT)
    os.killpg(job.pid, signal.SIGINT)
    keeper.resume()
    job.expect("cleaning", 2)
    sandbox.open_gate("a")
    assert job.finish(130).out.count("cleaned") == 2


@pytest.mark.heavy
def test_ctrl_c_ends_a_wait_for_other_ranks(sandbox):
    source = """
        import oarlock
        group = oarlock.init()
        print("ready")
        if rank == 0:
            forever()
        group.barrier()
    """
    job = sandbox.start(source, ENDLESS_GRACE).expect("ready", 2)
    sandbox.status(job, lambda ranks: ranks[1]["state"] == "waiting")
    assert job.signal(signal.SIGINT).finish(130).err.count("\n") == 1


def test_sigquit_shows_the_stacks_and_stops(sandbox):
    job = sandbox.start(WAITS).expect("ready", 2)
    assert f"    {WAITS}" in job.signal(signal.SIGQUIT).finish(131).err


def test_a_rank_that_dies_of_a_forwarded_signal_is_reported_so_and_not_restarted(sandbox):
    job = sandbox.start(WAITS, "--max-restarts=1", n=1).expect("ready")
    assert "which oarlock forwarded" in job.signal(signal.SIGUSR1).finish(138).report
    assert job.lines(0) == ["ready"]
