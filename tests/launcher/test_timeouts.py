"""The job's clock and its three timeouts, on made-up time."""

from types import SimpleNamespace

import pytest
from fake_time import FakeLoop

from oarlock.env.spec import make_spec
from oarlock.launcher.agent.timeouts import Timeouts


def job_with(option, seconds=10):
    job = SimpleNamespace(loop=FakeLoop(), last_output=0.0, first_finish=None)
    clock = job.loop.clock
    spec = make_spec([(option, str(seconds)), ("device", "cpu")], None, {})
    job.timeouts = Timeouts(
        spec, clock, clock.now(), lambda: job.last_output, lambda: job.first_finish
    )
    return job


def test_the_time_limit_passes_whatever_the_ranks_write():
    job = job_with("timeout")
    job.loop.advance(9)
    job.last_output = job.loop.clock.now()
    assert (job.timeouts.expired(), job.timeouts.time_left()) == (None, pytest.approx(1))
    job.loop.advance(1)
    assert job.timeouts.expired() == "time-limit"


def test_output_keeps_a_job_from_stalling():
    job = job_with("stall-timeout")
    for _ in range(25):
        job.loop.advance(9)
        assert job.timeouts.expired() is None
        job.last_output = job.loop.clock.now()
    job.loop.advance(10)
    failure = job.timeouts.describe(job.timeouts.expired(), [0, 1], "stacks")
    assert failure.summary == "no rank wrote anything for 10 s (--stall-timeout)"
    assert (failure.exit_code, failure.detail, failure.stopped) == (124, "stacks", [0, 1])


def test_another_hosts_output_counts_from_when_it_was_written():
    job = job_with("stall-timeout")
    job.loop.advance(10)
    assert job.timeouts.expired() == "stall"
    job.timeouts.note_activity(job.loop.clock.now() - 4)
    job.timeouts.note_activity(job.loop.clock.now() - 8)
    assert (job.timeouts.expired(), job.timeouts.time_left()) == (None, pytest.approx(6))


def test_the_exit_timeout_begins_when_the_first_rank_finishes():
    job = job_with("exit-timeout")
    job.loop.advance(100)
    assert job.timeouts.time_left() is None
    job.first_finish = job.loop.clock.now()
    job.loop.advance(10)
    failure = job.timeouts.describe(job.timeouts.expired(), [1], "")
    assert failure.summary == "rank 1 still ran 10 s after the first had finished (--exit-timeout)"


@pytest.mark.parametrize("option", ["timeout", "stall-timeout"])
def test_no_timeout_runs_while_the_job_is_suspended_or_in_a_debugger(option):
    job = job_with(option)
    clock = job.loop.clock
    job.loop.advance(3)
    clock.set_paused("debugger", True)
    job.loop.advance(50)
    clock.set_paused("suspended", True)
    clock.set_paused("debugger", False)
    job.loop.advance(50)
    assert job.timeouts.time_left() == pytest.approx(7)
    clock.set_paused("suspended", False)
    job.loop.advance(2)
    assert job.timeouts.time_left() == pytest.approx(5)


def test_a_wait_in_the_loop_is_longer_by_the_pauses_in_it():
    loop = FakeLoop()
    loop.after(1, lambda: loop.clock.set_paused("suspended", True))
    loop.after(61, lambda: loop.clock.set_paused("suspended", False))
    assert not loop.run_until(lambda: False, 5)
    assert loop.elapsed == pytest.approx(65)
