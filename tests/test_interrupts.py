"""Deferring signal handlers. Real calls are interrupted in tests/kernels and tests/fleet."""

import functools
import itertools
import signal
import sys
import threading

import pytest

from oarlock import Error, interrupts


@pytest.fixture
def handle():
    """Install handlers for the length of a test."""
    before = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    yield lambda handler, number=signal.SIGUSR1: signal.signal(number, handler)
    for number, handler in before.items():
        signal.signal(number, handler)


def ring():
    signal.raise_signal(signal.SIGUSR1)


def time_out(*_):
    raise TimeoutError


def test_a_handler_runs_when_the_outermost_block_ends(handle):
    events = []
    handle(lambda *_: events.append("handler"))
    with interrupts.deferred:
        with interrupts.deferred:
            ring()
        events.append("block")
    assert events == ["block", "handler"]


def test_every_handler_runs_though_the_first_raises(handle):
    events = []
    handle(time_out)
    handle(lambda *_: events.append("second"), signal.SIGUSR2)

    @interrupts.defer
    def block():
        ring()
        signal.raise_signal(signal.SIGUSR2)

    with pytest.raises(TimeoutError):
        block()
    assert events == ["second"]


def test_a_wait_delivers_signals_unless_they_are_postponed(handle):
    events = []
    handle(lambda *_: events.append("handler"))
    with interrupts.deferred:
        ring()
        interrupts.deliver()
        interrupts.postpone()
        ring()
        interrupts.deliver()
        events.append("block")
    assert events == ["handler", "block", "handler"]


def test_a_handler_that_a_handler_installs_is_deferred_and_kept(handle):
    handle(lambda *_: handle(time_out))
    events = []

    @interrupts.defer
    def block():
        ring()
        interrupts.deliver()
        ring()
        events.append("block")

    with pytest.raises(TimeoutError):
        block()
    assert events == ["block"]
    assert signal.getsignal(signal.SIGUSR1) is time_out


def test_a_block_on_another_thread_defers_nothing(handle):
    handle(time_out)
    entered, may_leave = threading.Event(), threading.Event()

    @interrupts.defer
    def stay():
        entered.set()
        may_leave.wait()

    threading.Thread(target=stay).start()
    entered.wait()
    with pytest.raises(TimeoutError):
        ring()
    may_leave.set()


def test_an_interrupt_at_any_point_arrives_and_leaves_the_handlers_in_place(handle):
    handle(time_out)
    handle(print, signal.SIGUSR2)
    for moment in itertools.count():
        events = itertools.count()
        steps = []

        def ring_at_the_moment(_, event, __, events=events, moment=moment):
            if event in ("call", "c_return") and next(events) == moment:
                ring()

        try:
            sys.setprofile(ring_at_the_moment)
            with interrupts.deferred:
                steps.append("first half")
                steps.append("second half")
            sys.setprofile(None)
        except TimeoutError:
            sys.setprofile(None)
        else:
            assert next(events) == moment  # There are no more moments to try.
            break
        assert len(steps) != 1
        assert signal.getsignal(signal.SIGUSR1) is time_out
        assert signal.getsignal(signal.SIGUSR2) is print
    assert moment > 20


def test_a_c_librarys_handler_outlasts_a_block(sandbox):
    source = """
        import faulthandler
        from oarlock import interrupts
        signal.signal(signal.SIGUSR1, lambda *_: print("Python's"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        with interrupts.deferred:
            pass
        signal.raise_signal(signal.SIGUSR1)
    """
    out = sandbox.run(source, n=1).out
    assert "most recent call first" in out
    assert "Python's" in out


@pytest.mark.parametrize("handler", [time_out, functools.partial(time_out, "more")])
def test_a_handlers_error_is_told_from_a_failure(handle, handler):
    handle(handler)
    with pytest.raises(TimeoutError) as from_handler:
        ring()
    with pytest.raises(TimeoutError) as from_call:
        time_out()
    assert interrupts.is_interrupt(from_handler.value)
    assert not interrupts.is_interrupt(from_call.value)


def test_a_handler_cannot_enter_the_call_that_it_interrupted(handle):
    gate = interrupts.OneAtATime()
    handle(lambda *_: gate.run("save()", list))
    with pytest.raises(Error, match=r"save\(\) cannot run in a signal handler .* load\(\)"):
        gate.run("load()", lambda: (ring(), interrupts.deliver()))
    assert gate.run("save()", lambda: "saved") == "saved"
