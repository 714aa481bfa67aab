"""The agents of one attempt, joined by the hub's real rules, with no sockets and made-up time."""

import typing
from functools import partial

import pytest
from fake_time import FakeLoop
from test_evidence import exited, raised

from oarlock.env.ports import Ports
from oarlock.env.spec import make_spec
from oarlock.launcher.cluster.messages import PeerMessage
from oarlock.launcher.cluster.remote_peers import ANSWER_WITHIN, RemotePeers
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import Decision
from oarlock.launcher.requests import GetQuietTime, LongWait, RequestRouter
from oarlock.launcher.round import Round
from oarlock.rendezvous.hub import messages as hub
from oarlock.rendezvous.hub.state import HubState

FAILED = Decision("stop", Failure("exception", "rank 1 raised", 3), 0, "", [])


class Job:
    """Three hosts a, b and c, with one rank each. Each has a loop, and so a clock, of its own."""

    def __init__(self):
        self.in_flight = []
        self.hub = HubState(self._post, lambda: 0.0)
        spec = make_spec([("device", "cpu")], None, {})
        hosts = [spec.host._replace(name=name) for name in "abc"]
        self.peers, self.loops, self.requests = {}, {}, {}
        for position, name in enumerate("abc"):
            info = hub.HostInfo(name, position, [(name, 1)], [], (1, 2, 3), False, "")
            self.hub.handle(name.encode(), hub.JoinJob("job", hub.JobSettings(3, 3, {}), info))
            round = Round(0, 0, spec, hosts, Ports(1, 2, 3, (4, 5, 6)), position)
            self.loops[name], self.requests[name] = FakeLoop(), RequestRouter()
            send = partial(self.hub.handle, name.encode())
            self.peers[name] = RemotePeers(
                round, self.loops[name], self.requests[name], EventStream(), send
            )
        self.hub.consider_next_round()
        self.in_flight.clear()

    def _post(self, agents, message):
        self.in_flight += [(agent.decode(), message) for agent in agents]

    def deliver(self):
        while self.in_flight:
            name, message = self.in_flight.pop(0)
            peers = self.peers[name]
            handlers = {
                hub.Forwarded: peers.on_forwarded,
                hub.News: partial(self._on_news, peers),
                hub.EndRound: peers.on_round_ended,
            }
            handlers[type(message)](message)

    def _on_news(self, peers, news):
        for lost in news.losses:
            peers.on_host_lost(lost)

    def lose(self, name):
        self.hub.handle(name.encode(), hub.Leave("has died"))
        self.hub.send_news_if_due()
        self.deliver()


@pytest.fixture
def job():
    return Job()


def test_every_message_has_a_handler(job):
    assert set(job.peers["a"]._handlers) == set(typing.get_args(PeerMessage))


def test_the_leader_orders_failures_by_its_own_clock(job):
    job.loops["b"].advance(5000)
    job.peers["b"].note(raised(1, "KeyError", at=job.loops["b"].clock.now() - 2))
    job.peers["c"].note(raised(2, "OSError", at=job.loops["c"].clock.now() - 1))
    job.deliver()
    leader, now = job.peers["a"], job.loops["a"].clock.now()
    assert leader.rank_failed
    assert [each.trouble_at for each in leader.evidence([])] == [None, now - 2, now - 1]


def test_a_slow_message_does_not_move_a_failure_later(job):
    evidence = raised(1, "KeyError", at=job.loops["b"].clock.now())
    job.peers["b"].note(evidence)
    job.deliver()
    job.peers["b"].note(evidence)
    job.loops["a"].advance(3)
    job.deliver()
    assert job.peers["a"].evidence([])[1].trouble_at == evidence.trouble_at


def test_the_leaders_decision_halts_the_others_and_then_ends_the_attempt(job):
    job.peers["a"].begin_shutdown(FAILED)
    job.deliver()
    assert job.peers["c"].leaders_decision.failure.summary == "rank 1 raised"
    for rank, name in enumerate("abc"):
        assert not job.peers["a"].others_have_ended
        job.peers[name].send_results([exited(rank, 1)], None)
        job.deliver()
    assert job.peers["a"].others_have_ended
    job.peers["a"].end_attempt(FAILED)
    job.deliver()
    assert job.peers["b"].final_decision.failure.exit_code == 3


def test_a_new_leader_is_told_what_only_the_lost_one_had_heard(job):
    job.peers["c"].send_results([exited(2, 7)], None)
    job.deliver()
    job.lose("a")
    leader = job.peers["b"]
    assert (leader.is_leader, job.peers["c"].is_leader) == (True, False)
    assert leader.others_have_ended
    assert leader.evidence([])[2].returncode == 7
    assert [(loss.host, loss.ranks) for loss in leader.losses] == [("a", [0])]


def test_a_host_whose_ranks_have_succeeded_is_no_loss(job):
    job.peers["b"].send_results([exited(1, 0)], None)
    job.lose("b")
    assert job.peers["a"].losses == []
    assert job.peers["a"].first_finish is not None


def test_an_agent_that_loses_the_hub_leads_itself(job):
    peers = job.peers["c"]
    peers.on_hub_lost("the master", "has died")
    peers.on_hub_lost("c", "has left")
    assert (peers.is_leader, peers.cut_off, peers.others_have_ended) == (True, True, True)
    assert [loss.host for loss in peers.losses] == ["the master"]


@pytest.mark.parametrize("ending", ["lost", "silent"])
def test_a_question_gets_the_answers_that_come(job, ending):
    job.requests["b"].on_query(GetQuietTime, lambda _, reply: reply(1.5))
    job.requests["c"].on_query(GetQuietTime, lambda _, reply: None)
    results = []
    job.peers["a"].gather(GetQuietTime(), float, results.append)
    job.deliver()
    job.loops["a"].advance(ANSWER_WITHIN - 0.1)
    assert results == []
    if ending == "lost":
        job.lose("c")
        assert results == [[1.5]]
    job.loops["a"].advance(0.2)
    assert results == [[1.5]]


def test_a_host_tells_the_leader_once_of_a_wait_that_its_ranks_share(job):
    heard = []
    job.requests["a"].on_command(LongWait, lambda wait: heard.append(wait.waiters))
    for waiter, absent in (1, 9), (2, 9), (3, 8):
        job.peers["b"].tell_leader(LongWait([waiter], "barrier()", [absent], 60.0))
    job.loops["b"].advance(1)
    job.peers["b"].tell_leader(LongWait([4], "barrier()", [8], 61.0))
    job.deliver()
    assert heard == [[1], [3], [4]]


def test_after_a_halt_a_host_sends_its_evidence_together(job):
    job.peers["a"].begin_shutdown(FAILED)
    job.deliver()
    job.peers["b"].note(exited(1, 7))
    job.peers["b"].send_results([exited(1, 7)], None)
    assert len(job.in_flight) == 1
    job.deliver()
    assert job.peers["a"].evidence([])[1].returncode == 7


def test_newcomers_restart_the_ranks_unless_one_has_finished(job):
    job.peers["a"].on_hosts_waiting(hub.HostsWaiting(2))
    job.deliver()
    assert job.peers["c"].regroup == "2 hosts are joining"
    finishing = Job().peers["a"]
    finishing.note(exited(0, 0))
    finishing.on_hosts_waiting(hub.HostsWaiting(1))
    assert finishing.regroup == ""
