"""When a link counts as cut. The time and the kernel's table are made up; the probes are real."""

import math
import socket
from types import SimpleNamespace

import pytest
from fake_time import FakeLoop
from harness import wait_until
from test_evidence import raised, running

from oarlock.launcher.agent import link_watch
from oarlock.launcher.failure import cuts
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import HostLoss, Situation, decide
from oarlock.launcher.requests import LinkCut, OpenProbePort, ProbePort, RequestRouter
from oarlock.linux import tcp
from oarlock.rendezvous.store.messages import Waiting

OURS, FOREIGN = 7, 8  # These are inodes.
NO_ROOM = {"retransmissions": 0, "has_unsent": True, "has_unacknowledged": False}


def connection(inode=OURS, address="127.0.0.2", queued=100, **fields):
    """By default, this is a rank's connection on which nothing is answered."""
    info = tcp.TcpInfo(tcp.ESTABLISHED, 4, 0, False, True, math.inf, 1)
    return tcp.TcpConnection(address, inode, queued, info._replace(**fields))


class Agent:
    """The agent of the first of two hosts. The other one's port refuses probes until it listens."""

    is_leader = True
    is_shutting_down = False
    cut = job_failure = None

    def __init__(self, port):
        self.loop = FakeLoop()
        self.port = port
        self.connections = []
        self.told = []
        self.said = []
        self.other_is_alive = True
        self.rank_has_exited = False
        self._requests = RequestRouter()
        hosts = [SimpleNamespace(name=n, address=f"127.0.0.{n}", size=1) for n in "12"]
        spec = SimpleNamespace(collective_timeout=None)
        self.round = SimpleNamespace(hosts=hosts, position=0, spec=spec)
        self.watch = link_watch.LinkWatch(
            self.loop, self, self._requests, lambda: self.rank_has_exited, self.said.append
        )

    def tell_host(self, position, request):
        self.told.append(request)
        if isinstance(request, LinkCut):  # The other agent passes this on to the leader.
            self._requests.submit(request)
        if request == OpenProbePort(0) and self.other_is_alive:
            answer = ProbePort(position, self.port.getsockname()[1])
            self.loop.soon(lambda: self._requests.submit(answer))

    def reports_within(self, seconds):
        self.loop.advance(seconds)
        return any(isinstance(request, LinkCut) for request in self.told)


@pytest.fixture
def agent(monkeypatch):
    with socket.socket() as port:
        port.bind(("127.0.0.2", 0))
        agent = Agent(port)
        monkeypatch.setattr(tcp, "connections", lambda: agent.connections)
        monkeypatch.setattr(link_watch, "_PAUSE_PER_WORK", 0)
        monkeypatch.setattr(tcp, "inodes_of", lambda pids: {OURS})
        yield agent
        agent.watch.close()


@pytest.mark.parametrize(
    "stalled",
    [
        pytest.param(connection(), id="a rank's"),
        pytest.param(connection(0), id="an exited rank's"),
        pytest.param(connection(state=tcp.SYN_SENT, retransmissions=0), id="connecting"),
        pytest.param(connection(**NO_ROOM, probes=2), id="unsent"),
    ],
)
def test_a_cut_is_reported_after_five_to_seven_seconds(agent, stalled):
    agent.rank_has_exited = not stalled.inode
    agent.connections = [stalled]
    assert not agent.reports_within(5)
    assert agent.reports_within(2)
    assert agent.said[0].startswith("warning: the link between 1 and 2 is cut; ")


@pytest.mark.parametrize(("option", "limit"), [(None, 20), (600, 600)])
def test_a_cut_fails_the_attempt_only_if_it_lasts(agent, option, limit):
    agent.round.spec.collective_timeout = option
    agent.connections = [connection()]
    agent.loop.advance(10)
    agent.connections = [connection(retransmissions=12)]  # This is no reason to blame the MTU.
    agent.loop.advance(limit - 10)
    agent.connections = [connection(silent_for=0)]
    agent.loop.advance(1)
    assert (agent.cut, agent.job_failure) == (None, None)
    _, all_clear = agent.said
    assert "no longer" in all_clear
    agent.connections = [connection()]
    agent.loop.advance(limit + 2)
    assert agent.job_failure.summary == "the link between 1 and 2 is cut"


@pytest.mark.parametrize(
    "connections",
    [
        pytest.param([connection(retransmissions=0, has_unacknowledged=False)], id="idle"),
        pytest.param([connection(**NO_ROOM)], id="the receiver has no room"),
        pytest.param([connection(0)], id="another program has closed it"),
        pytest.param([connection(FOREIGN)], id="another program's"),
        pytest.param([connection(address="127.0.0.3")], id="outside the job"),
        pytest.param([connection(), connection(FOREIGN, silent_for=0.1)], id="the host is heard"),
    ],
)
def test_some_connections_cause_no_message_at_all(agent, connections):
    agent.connections = connections
    agent.loop.advance(100)
    assert not agent.told


@pytest.mark.parametrize(
    "stalled",
    [connection(**NO_ROOM, probes=1), connection(retransmissions=1), connection(0, queued=1)],
    ids=["one lost window probe", "one lost try", "only its end is unanswered"],
)
def test_unanswered_probes_alone_are_no_cut(agent, stalled):
    agent.rank_has_exited = True
    agent.connections = [stalled]
    assert not agent.reports_within(20)


def test_a_short_outage_is_no_cut(agent):
    for _ in range(5):
        agent.connections = [connection()]
        agent.loop.advance(4.5)
        agent.connections = [connection(silent_for=0)]
        assert not agent.reports_within(0.5)


def test_a_link_that_answers_probes_brings_at_most_a_warning(agent, monkeypatch):
    has_connected = link_watch._has_connected

    def once_connected(probe):  # The made-up time must not overtake the real handshake.
        wait_until(lambda: has_connected(probe), "the probe has connected")
        return True

    monkeypatch.setattr(link_watch, "_has_connected", once_connected)
    agent.port.listen(128)
    agent.connections = [connection(retransmissions=6)]
    assert not agent.reports_within(20)
    assert not agent.said
    agent.connections = [connection(retransmissions=12)]
    assert not agent.reports_within(20)
    (warning,) = agent.said
    assert "a rank's packets do not get from 1 to 2" in warning


def test_a_dead_host_is_left_to_the_hub(agent):
    agent.other_is_alive = False
    agent.connections = [connection()]
    agent.loop.advance(100)
    assert {type(request) for request in agent.told} == {OpenProbePort}


def test_a_connection_that_the_script_has_given_up_does_not_count(agent):
    agent.connections = [connection()]
    agent.loop.advance(3)
    agent.connections = []
    assert not agent.reports_within(100)


def victim(rank, lost, how):
    evidence = raised(rank, f"oarlock.PeerLost: barrier() cannot finish: rank {lost} {how}")
    evidence.collective_error = Waiting("lost", "barrier()", [lost], 0, 0)
    return evidence


def test_a_rank_that_finds_no_route_is_not_blamed_and_its_own_link_is_named():
    first = victim(1, 2, "is on a host to which there is no route")
    ranks = [victim(0, 1, f"raised {first.raised.summary}"), first, running(2)]
    for rank, host in zip(ranks, "abc", strict=True):
        rank.host = host
    failure = decide(Situation(ranks, rank_failed=True)).failure
    assert (failure.kind, failure.rank, failure.victims) == ("link-cut", None, [0, 1])
    assert failure.summary == "the link between b and c is cut"
    ranks[2] = raised(2, "KeyError: 'k'")
    assert decide(Situation(ranks, rank_failed=True)).failure.rank == 2


def test_a_cut_uses_up_a_restart_and_a_lost_host_comes_before_it():
    situation = Situation([running(0)], max_restarts=1, job_failure=cuts.between("a", "b"))
    decision = decide(situation._replace(is_elastic=True))
    assert (decision.action, decision.restarts_used) == ("restart", 1)
    loss = HostLoss("b", "has died", [], at=10.0)
    assert decide(situation._replace(losses=[loss])).failure.kind == "host-lost"


def test_a_timeout_during_a_cut_is_its_effect_but_a_ranks_own_error_is_not():
    def kind(**reasons):
        return decide(Situation(cut=cuts.between("a", "b"), **reasons)).failure.kind

    for timeout, expected in ("collective-timeout", "link-cut"), ("time-limit", "time-limit"):
        assert kind(ranks=[running(0)], job_failure=Failure(timeout, "", 124)) == expected
    for error, expected in [
        ("oarlock.CollectiveTimeout: barrier()", "link-cut"),
        ("RuntimeError: [gloo/pair.cc] Read error [10.0.0.2]:1: Connection timed out", "link-cut"),
        ("KeyError: 'k'", "exception"),
    ]:
        assert kind(ranks=[raised(0, error), running(1)], rank_failed=True) == expected
