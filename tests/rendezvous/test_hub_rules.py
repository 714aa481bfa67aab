"""The hub's rules, with no sockets and a made-up clock."""

import contextlib
import typing
from collections import defaultdict

import pytest

from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages as m
from oarlock.rendezvous.hub import roster
from oarlock.rendezvous.hub.server import Hub
from oarlock.rendezvous.hub.state import WAIT_FOR_MORE, HubState
from oarlock.rendezvous.keys import keys_from
from oarlock.rendezvous.links import Link
from oarlock.rendezvous.store import messages as store


class Job:
    """A hub for a job of `least` to `most` hosts. Agents go by their hosts' names."""

    def __init__(self, least, most):
        self.now = 0.0
        self.settings = m.JobSettings(least, most, {"--max-restarts": 0})
        self.inboxes = defaultdict(list)
        self.host_lists = {}
        self.hub = HubState(self._deliver, lambda: self.now)

    def _deliver(self, agents, message):
        message = protocol.decode(protocol.encode(message), m.FromHub)
        for agent in agents:
            if isinstance(message, m.HostList):
                self.host_lists[agent.decode()] = roster.unpack(message.packed)
            else:
                self.inboxes[agent.decode()].append(message)

    def ask_store(self, name, rank, id, operation):
        self.send(name, m.StoreRequests([store.Relayed(operation, [(b"%d" % rank, id, rank)])]))

    def send(self, name, message):
        self.hub.handle(name.encode(), message)
        self.hub.send_news_if_due()
        return self.hub.consider_next_round()

    def introduction(self, name, node_rank=None, ranks=1, **more):
        host = m.HostInfo(name, node_rank, [(name, 1)] * ranks, [], (1, 2, 3), False, "10.0.0.9")
        return m.JoinJob("job", self.settings, host._replace(**more))

    def join(self, name, *arguments, **more):
        return self.send(name, self.introduction(name, *arguments, **more))

    def wait(self, seconds):
        self.now += seconds
        self.hub.consider_next_round()

    def take(self, name):
        return self.inboxes.pop(name, [])

    def round_for(self, name):
        """Return the names of the hosts in the round that an agent has just been told of."""
        started = self.take(name)[-1]
        assert isinstance(started, m.RoundStarted)
        return "".join(self.host_lists[name].names)

    def begin(self, names):
        for name in names:
            self.join(name)
        self.wait(WAIT_FOR_MORE)
        assert [self.round_for(name) for name in names] == [names] * len(names)
        return self


def test_every_message_has_a_handler():
    assert set(Job(1, 1).begin("a").hub._job.handlers) == set(typing.get_args(m.ToHub))


def test_hosts_get_the_node_ranks_that_they_ask_for_and_others_fill_the_gaps():
    job = Job(4, 4)
    job.join("d", 3)
    job.join("b")
    job.join("c", 2)
    assert not job.inboxes
    job.join("a", has_hub=True)
    assert job.round_for("d") == "abcd"


def test_a_waiting_agent_is_told_who_is_missing():
    job = Job(3, 3)
    job.join("b", 1)
    job.send("b", m.WhoIsHere())
    assert job.take("b") == [m.Attendance(1, [0, 2], is_spare=False)]


def test_a_host_that_reaches_the_hub_by_loopback_is_given_the_address_that_others_use():
    job = Job(2, 2)
    job.join("a", hub_address="127.0.0.1")
    job.join("b")
    assert job.take("a")[0].ranks == [("10.0.0.9", 1)]
    assert job.host_lists["b"].ranks == [[("10.0.0.9", 1)], [("b", 1)]]


def test_agents_that_do_not_fit_the_job_are_refused():
    job = Job(2, 2)
    job.join("a", 0)
    with pytest.raises(protocol.Refusal, match="a is node 0 already"):
        job.join("b", 0)
    other_settings = job.settings._replace(options={"--max-restarts": 2})
    with pytest.raises(protocol.Refusal, match="--max-restarts is 2 here, and 0 in the job"):
        job.send("b", job.introduction("b")._replace(settings=other_settings))
    job.join("b")
    with pytest.raises(protocol.Refusal, match="has its 2 hosts already"):
        job.join("c")
    assert list(job.hub.agents) == [b"a", b"b"]


def test_an_elastic_job_waits_a_little_after_each_arrival_unless_it_is_full():
    job = Job(1, 3)
    assert job.join("a") == WAIT_FOR_MORE
    job.wait(WAIT_FOR_MORE - 1)
    assert job.join("b") == WAIT_FOR_MORE
    job.wait(WAIT_FOR_MORE - 1)
    assert not job.inboxes
    job.wait(1)
    assert job.round_for("a") == "ab"
    full = Job(1, 2)
    full.join("a")
    full.join("b")
    assert full.round_for("a") == "ab"


def test_survivors_stay_ahead_of_newcomers_and_the_restarts_carry_over():
    job = Job(1, 3).begin("ab")
    job.join("c", 0)
    assert job.take("a") == [m.HostsWaiting(1)]
    job.wait(60)
    assert not job.inboxes
    job.send("a", m.EndRound(b"", restarts_used=2, exit_code=None))
    job.join("b")
    assert job.take("c") == []
    job.join("a")
    started = job.inboxes["c"][0]
    assert (started.number, started.restarts_used, started.position) == (1, 2, 2)
    assert job.round_for("c") == "abc"


def test_a_spare_host_stands_by_and_cannot_stop_the_job():
    job = Job(1, 2).begin("ab")
    job.join("c")
    job.send("c", m.WhoIsHere())
    job.send("c", m.Stopping(15, ends_job=True))
    assert job.take("c")[0].is_spare
    assert not job.inboxes
    job.send("a", m.EndRound(b"", 0, exit_code=7))
    assert job.take("c") == [m.JobOver(7)]


def test_a_lost_host_fails_the_waits_for_its_ranks_and_the_next_host_leads():
    job = Job(3, 3).begin("abc")
    job.ask_store("c", 2, 1, store.Join("job", 2, 1))
    job.ask_store("c", 2, 2, store.Barrier(0, "b", None, []))
    job.send("a", m.Leave("has died"))
    _, reply, news = job.take("c")
    assert news.losses == [m.HostLost(0, "has died", had_finished=False)]
    assert protocol.decode(reply.answer, store.Answer) == store.Lost(
        [store.RankExit(0, None, "was on a, which has died", "", True)]
    )
    job.send("c", m.Forward("leader", b"evidence"))
    assert job.take("b")[-1] == m.Forwarded(2, b"evidence")


def test_a_host_that_has_finished_may_go():
    job = Job(2, 2).begin("ab")
    job.send("b", m.Finished())
    job.send("b", m.Leave("has died"))
    assert job.take("a")[0] == m.News([m.HostLost(1, "has died", had_finished=True)])


def test_a_host_gets_one_copy_of_an_answer_for_all_its_ranks():
    job = Job(1, 1)
    job.join("a", ranks=3)
    for rank in range(3):
        job.ask_store("a", rank, 1, store.Join("job", rank, rank))
    job.take("a")
    for rank in range(3):
        job.ask_store("a", rank, 2, store.Barrier(0, "b", "same", []))
    requests = [(b"0", 2), (b"1", 2), (b"2", 2)]
    passed = store.Done(store.Passed([("same", [(0, 3, 1)])], [], None))
    assert job.take("a") == [m.StoreReply(requests, protocol.encode(passed))]


def test_a_signal_to_every_host_is_passed_on_once():
    job = Job(3, 3).begin("abc")
    for name in "bca":
        job.send(name, m.Stopping(15, ends_job=True))
    told = [m.HostStopping("b", 15, True)]
    assert job.inboxes == {"a": told, "c": told}


def test_the_next_job_is_not_taken_for_the_one_that_is_ending():
    job = Job(2, 2).begin("ab")
    job.send("a", m.EndRound(b"", 0, exit_code=0))
    job.send("a", m.Leave("has left"))
    job.join("x")
    assert job.take("x") == [m.Busy()]
    job.send("b", m.Leave("has left"))
    job.settings = m.JobSettings(1, 1, {})
    job.join("x")
    assert job.inboxes["x"][0].number == 0


def test_those_who_wait_share_the_masters_cause():
    job = Job(3, 3)
    job.join("a")
    job.join("b")
    job.send("a", m.Abort(b"join timeout"))
    assert job.inboxes == {"b": [m.Abort(b"join timeout")]}


@pytest.mark.parametrize("fault", [AttributeError, KeyError, TypeError, ValueError])
def test_a_fault_of_the_hubs_own_is_not_sent_as_a_refusal(monkeypatch, fault):
    def admit(*arguments):
        raise fault("a bug")

    monkeypatch.setattr(roster.Roster, "admit", admit)
    keys = keys_from(b"token")
    hub = Hub("tcp://127.0.0.1:0", keys, lambda *_: None, print)
    link = Link(hub.address, keys, 1 << 20)

    def serve_until_an_answer():
        while not link.socket.poll(1):
            hub.serve()
        return protocol.decode(link.socket.recv(), m.FromHub)

    with contextlib.closing(hub), contextlib.closing(link):
        link.socket.send(protocol.encode(Job(1, 1).introduction("a")))
        with pytest.raises(fault, match="a bug"):
            serve_until_an_answer()
        link.socket.send(protocol.encode(store.Get("no message of the hub's")))
        assert serve_until_an_answer() == m.Refused("the message is not in oarlock's protocol")
