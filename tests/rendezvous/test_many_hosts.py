"""What passes between the hub and each host must not grow with the job.

The hub's rules and each host's relay are the real ones, and so are the messages' bytes. There are
no sockets, and the time is made up.
"""

import itertools
import json
import subprocess
import sys
from collections import Counter, deque
from functools import partial
from pathlib import Path

import pytest

from oarlock.env.spec import make_spec
from oarlock.launcher.cluster.registration import read_round
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import Decision
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages as hub
from oarlock.rendezvous.hub import roster
from oarlock.rendezvous.hub.state import HubState
from oarlock.rendezvous.store import messages as m
from oarlock.rendezvous.store.relay import Relay

RANKS = 8


class Job:
    """`sent` and `received` count the messages of each host, and `bytes` counts both ways."""

    def __init__(self, hosts, address="10.0.0.1"):
        self.hosts = range(hosts)
        self.ranks = range(hosts * RANKS)
        self.now = 0.0
        self.hub = HubState(self._post, lambda: self.now)
        self.answers = {}
        self.timers = []
        self.others = [[] for _ in self.hosts]  # These are the messages that no relay takes.
        self._address = address
        self._ids = itertools.count(1)
        self._in_flight = deque()
        self.relays = [
            Relay(
                self.ranks[host * RANKS :][:RANKS],
                self._respond,
                lambda items, host=host: self.send(host, hub.StoreRequests(items)),
                self.timers.append,
            )
            for host in self.hosts
        ]
        self.count_anew()
        self.join_hosts()

    def join_hosts(self):
        settings = hub.JobSettings(len(self.hosts), len(self.hosts), {})
        for host in self.hosts:
            ranks = [(self._address, 40000 + rank) for rank in self.ranks[host * RANKS :][:RANKS]]
            info = hub.HostInfo(f"node{host}", host, ranks, [], (1, 2, 3), False, "")
            self.send(host, hub.JoinJob("job", settings, info))
        self.deliver()

    def count_anew(self):
        self.sent, self.received, self.bytes = Counter(), Counter(), Counter()

    def most(self):
        """Return the most messages that a host has sent and received, and count anew."""
        most = max(self.sent.values(), default=0), max(self.received.values(), default=0)
        self.count_anew()
        return most

    def send(self, host, message):
        data = protocol.encode(message)
        self.sent[host] += 1
        self.bytes[host] += len(data)
        self._in_flight.append(partial(self._at_hub, host, data))

    def deliver(self):
        while self._in_flight:
            self._in_flight.popleft()()

    def let_time_pass(self):
        while self.timers:
            self.timers.pop(0)()
        self.deliver()
        self.now += 10
        self.hub.send_news_if_due()
        self.deliver()

    def request(self, rank, operation):
        id = next(self._ids)
        self.relays[rank // RANKS].handle(m.Requester(b"%d" % rank, id), operation)
        self.deliver()
        return id

    def all_ask(self, make_operation, ranks=None):
        """Have the ranks ask one after another, and return their answers so far."""
        ids = [self.request(rank, make_operation(rank)) for rank in ranks or self.ranks]
        return [self.answers.get(id) for id in ids]

    def init(self):
        self.all_ask(lambda rank: m.Join("job", rank, rank))
        self.all_ask(lambda rank: m.Join("job", rank, rank, is_further=True))
        self.all_ask(
            lambda rank: m.Barrier(0, "init", True, [], f"{rank // RANKS}", m.Entry(rank, rank))
        )
        return self

    def _at_hub(self, host, data):
        self.hub.handle(b"%d" % host, protocol.decode(data, hub.ToHub))
        self.hub.send_news_if_due()
        self.hub.consider_next_round()

    def _post(self, agents, message):
        data = protocol.encode(message, compact=True)
        for host in map(int, agents):
            self.received[host] += 1
            self.bytes[host] += len(data)
            self._in_flight.append(partial(self._at_host, host, data))

    def _at_host(self, host, data):
        message = protocol.decode(data, hub.FromHub)
        if isinstance(message, hub.StoreReply):
            self.relays[host].deliver(message.requests, protocol.decode(message.answer, m.Answer))
            return
        if isinstance(message, hub.News):
            self.relays[host].on_news(message.outdated, message.exits)
        self.others[host].append(message)

    def _respond(self, requesters, answer):
        for requester in requesters:
            assert requester.id not in self.answers
            self.answers[requester.id] = answer


@pytest.fixture
def job():
    job = Job(3).init()
    job.count_anew()
    return job


def test_a_host_speaks_once_in_each_step_and_its_bytes_do_not_grow_with_the_job():
    def bytes_of_last_host(hosts):
        job = Job(hosts)
        job.count_anew()
        job.init()
        neighbours = job.all_ask(lambda rank: m.LookUp(0, [rank - rank % RANKS]))
        assert neighbours[-1] == m.Done([job.ranks[-RANKS]])
        assert all(job.all_ask(lambda rank: m.Barrier(None, "b", None, [])))
        *waiters, absent = job.ranks
        job.all_ask(lambda rank: m.Reached(0, "world", 1), waiters)
        job.let_time_pass()
        question = m.FindBehind(0, "world", 1, [(0, absent + 1, 1)])
        for answer in job.all_ask(lambda rank: question, waiters):
            assert answer == m.Done([[absent, absent + 1, 1]])
        size = job.bytes[hosts - 1]
        assert job.most() == (6, 5)  # Progress gets no reply.
        return size

    # The numbers of ranks and of requests get a byte or two longer.
    assert bytes_of_last_host(100) < 1.25 * bytes_of_last_host(10)


def test_the_exits_of_all_ranks_reach_each_host_in_a_few_short_messages():
    job = Job(40).init()
    job.count_anew()
    for rank in job.ranks[1:]:
        job.relays[rank // RANKS].add_exit(m.RankExit(rank, None, f"lost {rank}", failed=True))
        job.deliver()
    job.let_time_pass()
    assert job.bytes[9] < 1000
    assert job.most() == (2, 2)
    exits = job.answers[job.request(0, m.WatchExits(0, 0))].value
    assert exits[0] == m.Exits([1], None, "lost 1", "", True)
    assert sorted(rank for each in exits for rank in each.ranks) == list(job.ranks[1:])
    assert job.most() == (0, 0)


def test_hosts_that_are_lost_together_are_told_of_together():
    job = Job(40)
    job.count_anew()
    for host in range(30):
        job.send(host, hub.Leave("has died"))
    job.deliver()
    heard_by_leader = {lost.position for news in job.others[30][2:] for lost in news.losses}
    assert heard_by_leader == set(range(30))
    job.let_time_pass()
    assert [len(news.losses) for news in job.others[39][2:]] == [1, 29]


def test_a_rank_waits_only_a_moment_for_the_others_of_its_host(job):
    job.request(0, m.Barrier(0, "b", None, []))
    assert job.most() == (0, 0)
    job.let_time_pass()
    assert job.answers[job.request(9, m.FindMissing("b"))] == m.Done([[1, 24, 1]])


def test_a_barrier_does_not_wait_for_ranks_that_are_not_its_members(job):
    assert all(job.all_ask(lambda rank: m.Barrier(0, "b", None, [(0, 24, 4)]), range(0, 24, 4)))


def test_an_answer_is_not_shared_once_the_host_has_more_to_say(job):
    question = m.FindBehind(0, "world", 1, [(0, 24, 1)])
    for rank in range(RANKS):
        job.request(rank, m.Reached(0, "world", 1))
        assert job.answers[job.request(rank, question)] == m.Done([[rank + 1, 24, 1]])
    job.request(8, m.Reached(0, "world", 1))
    job.let_time_pass()
    assert job.answers[job.request(0, question)] == m.Done([[9, 24, 1]])


def test_giving_up_and_ping_are_answered_only_once_the_exits_are_on_their_way(job):
    job.relays[0].add_exit(m.RankExit(0, None, "raised", failed=True))
    giving_up = job.request(8, m.GiveUp(0, "world", "gave up", 8))
    job.relays[1].flush()
    watching = job.request(16, m.WatchExits(0, 1))
    ping = job.request(16, m.Ping())
    assert not job.answers.keys() & {giving_up, watching, ping}
    job.let_time_pass()
    assert job.answers[watching] == m.Done([m.Exits([8], 0, "gave up", "world", False)])
    assert list(job.answers)[-3:] == [watching, giving_up, ping]


def test_a_relay_knows_of_a_new_generation_before_its_ranks(job):
    job.relays[2].add_exit(m.RankExit(23, None, "raised", failed=True))
    job.request(8, m.GiveUp(0, "world", "gave up", 8))
    job.let_time_pass()
    watching = job.request(0, m.WatchExits(0, 2))
    job.request(8, m.EndGeneration(0, "dropped its groups"))
    assert job.answers[watching].current == 1
    exits = job.answers[job.request(0, m.WatchExits(1, 0))]
    assert exits == m.Done([m.Exits([23], None, "raised", "", True)])


def test_ranks_hear_of_a_failure_before_the_end_of_the_generation_that_it_causes(job):
    job.relays[0].add_exit(m.RankExit(0, None, "raised", failed=True))
    job.deliver()
    watching = job.request(16, m.WatchExits(0, 1))
    job.relays[1].add_exit(m.RankExit(9, 9, "raised too", failed=True))
    job.request(8, m.EndGeneration(0, "dropped its groups"))
    assert job.answers[watching] == m.Done([m.Exits([9], 0, "raised too", "", True)])


def test_a_barriers_answer_comes_before_that_of_its_withdrawal(job):
    items = [m.Set("key", b""), m.Barrier(0, "b", None, [(0, 1, 1)]), m.Cancel(-3, "b")]
    relayed = [m.Relayed(item, [(b"0", -2 - index, 0)]) for index, item in enumerate(items)]
    job.send(0, hub.StoreRequests(relayed))
    job.deliver()
    assert list(job.answers)[-3:] == [-2, -3, -4]


def test_a_client_that_the_hub_has_refused_cannot_use_the_store():
    job = Job(1)
    refusals = job.all_ask(lambda rank: m.Join("another job", rank, rank))
    assert "another job" in refusals[0].reason
    assert job.answers[job.request(0, m.Set("key", b""))] == m.Refused("join the job first")


def test_a_restart_with_the_same_hosts_does_not_list_them_again():
    job = Job(3)
    job.send(0, hub.EndRound(b"", 1, None))
    job.join_hosts()
    kinds = [type(message) for message in job.others[2]]
    assert kinds == [hub.HostList, hub.RoundStarted, hub.EndRound, hub.RoundStarted]


@pytest.mark.parametrize(("hosts", "fits"), [(78, True), (79, False)])
def test_endpoints_are_sent_only_if_paddles_variable_can_hold_them(hosts, fits):
    address = "a" * 200
    host_list, started = Job(hosts, address).others[5]
    listed = roster.unpack(host_list.packed)
    assert bool(listed.ranks) == fits
    env = read_round(make_spec([("device", "cpu")], None, {}), listed, started).plan()[1].env
    assert (env["RANK"], env["WORLD_SIZE"]) == ("41", str(hosts * RANKS))
    assert (env["MASTER_ADDR"], env["PADDLE_CURRENT_ENDPOINT"]) == (address, f"{address}:40041")
    everyone = ",".join(f"{address}:{40000 + rank}" for rank in range(hosts * RANKS))
    assert env.get("PADDLE_TRAINER_ENDPOINTS") == (everyone if fits else None)


def test_a_decision_about_thousands_of_ranks_is_short():
    failure = Failure("exception", "rank 7 raised", 1, victims=list(range(8, 8000)))
    decision = Decision("restart", failure, 1, "", [None] * 8 + [-15] * 7992)
    data = protocol.encode(decision, compact=True)
    assert len(data) < 300
    assert protocol.encode(protocol.decode(data, Decision)) == protocol.encode(decision)


@pytest.mark.heavy
@pytest.mark.timeout(180)
def test_the_simulated_hosts_of_the_benchmark_fit_a_real_hub_and_a_real_host(tmp_path):
    program = Path(__file__).parents[2] / "benchmarks/programs/many_hosts.py"
    subprocess.run([sys.executable, program, "20", "2"], cwd=tmp_path, check=True)
    assert "restart" in json.loads((tmp_path / "result").read_text())
