"""Which rank gets which signal when, on made-up time and with ranks that are not processes."""

import signal
from types import SimpleNamespace

import pytest
from fake_time import FakeLoop
from test_evidence import raised, running

from oarlock.env.rank_id import RankId
from oarlock.env.spec import make_spec
from oarlock.launcher.agent.shutdown import Shutdown
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import Decision
from oarlock.launcher.ranks.rank import Rank
from oarlock.launcher.requests import StopRequest

FAILED = Decision("stop", Failure("exception", "", 1), 0, "", [])
NO_FAILURE = Decision("stop", None, 0, "", [])
SERVER = RankId("server", 0).number


class Ranks:
    """Stands in for LocalRanks. A rank dies of any signal, except that the `stubborn` need SIGKILL."""

    def __init__(self, evidence, stubborn=(), grace=20):
        self.loop, self.stop, self.said, self.signals = FakeLoop(), StopRequest(), [], []
        self.ranks = [Rank(None, each) for each in evidence]
        self.alive = {each.rank for each in evidence}
        self.stubborn = stubborn
        self.spec = make_spec([("grace", str(grace)), ("device", "cpu")], None, {})
        self.monitor = SimpleNamespace(terminal=SimpleNamespace(cancel=lambda: None))

    spared = ()
    any_alive = any_running = property(lambda self: bool(self.alive))

    def __iter__(self):
        return iter(self.ranks)

    def is_alive(self, rank):
        return rank.number in self.alive

    def notice_exits(self):
        pass

    def decline_offers(self):
        pass

    def tell_to_stop(self, rank, number):
        rank.evidence.was_told_to_stop()
        self.signals.append((round(self.loop.elapsed, 2), rank.number, number.name))
        if number == signal.SIGKILL or rank.number not in self.stubborn:
            self.alive.remove(rank.number)

    def end_leftovers(self, gone_within, patience):
        self.patience = patience
        return []

    def shut_down(self, decision, joined=()):
        events = EventStream()
        events.subscribe(lambda event: self.said.append(event.change.text))
        Shutdown(self.loop, events, self.stop, self.spec, self).run(decision, joined.__contains__)
        return self.signals


def test_after_a_failure_those_that_are_failing_get_time_for_their_exit_hooks():
    ranks = Ranks([raised(0, "KeyError"), running(1), running(2)], stubborn=[2])
    assert ranks.shut_down(FAILED, joined=[1]) == [
        (0, 2, "SIGTERM"),
        (0.25, 1, "SIGTERM"),
        (5, 0, "SIGTERM"),
        (20, 2, "SIGKILL"),
    ]
    assert ranks.said[-1] == "killing rank 2, still running after --grace 20"


@pytest.mark.parametrize(("action", "said"), [("stop", "the job"), ("restart", "to restart")])
def test_a_slow_shutdown_says_what_has_been_decided(action, said):
    ranks = Ranks([raised(0, "KeyError")])
    ranks.shut_down(FAILED._replace(action=action))
    assert said in ranks.said[0]


def test_a_failing_rank_that_exits_by_itself_is_never_signalled():
    ranks = Ranks([raised(0, "KeyError"), running(1)])
    ranks.loop.after(0.5, lambda: ranks.alive.remove(0))
    assert ranks.shut_down(FAILED) == [(0, 1, "SIGTERM")]
    assert (ranks.loop.elapsed, ranks.said) == (pytest.approx(0.5), [])


@pytest.mark.parametrize(
    ("received", "sent"),
    [("SIGINT", "SIGINT"), ("SIGTERM", "SIGTERM"), ("SIGHUP", "SIGTERM"), ("SIGPIPE", "SIGTERM")],
)
def test_only_ctrl_c_is_passed_on_as_it_is(received, sent):
    ranks = Ranks([running(0)])
    ranks.stop.signal = signal.Signals[received]
    assert ranks.shut_down(NO_FAILURE) == [(0, 0, sent)]


def test_a_second_ctrl_c_cuts_the_grace_period_short():
    ranks = Ranks([running(0)], stubborn=[0])
    ranks.stop.signal = signal.SIGINT
    ranks.loop.after(3, lambda: setattr(ranks.stop, "kill", True))
    assert ranks.shut_down(NO_FAILURE) == [(0, 0, "SIGINT"), (3, 0, "SIGKILL")]
    assert ranks.said == []


def test_servers_outlast_the_trainers_that_may_need_them_to_save():
    ranks = Ranks([running(0), running(SERVER)], stubborn=[0])
    ranks.stop.signal = signal.SIGTERM
    ranks.loop.after(7, lambda: ranks.alive.remove(0))
    assert ranks.shut_down(NO_FAILURE) == [(0, 0, "SIGTERM"), (7.25, SERVER, "SIGTERM")]


def test_what_a_wrapper_leaves_behind_may_save_for_the_rest_of_the_grace_period():
    ranks = Ranks([running(0)])
    ranks.shut_down(NO_FAILURE._replace(regroup="1 host is joining"))
    assert (ranks.signals, ranks.patience) == ([(0, 0, "SIGTERM")], 20)
