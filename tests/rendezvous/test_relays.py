"""Ranks behind relays must get the answers that one plain store would give, in any order of events.

Ranks, links and timers take turns at random. The plain store is given each request, as its rank
made it, at the moment when the hub gets it.
"""

import itertools
import random
from collections import defaultdict, deque
from functools import partial

import pytest

from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages as hub
from oarlock.rendezvous.hub.round import HubRound
from oarlock.rendezvous.store import messages as m
from oarlock.rendezvous.store.relay import Relay
from oarlock.rendezvous.store.state import StoreState

HOSTS = range(3)
PER_HOST = 3
RANKS = range(len(HOSTS) * PER_HOST)
GROUPS = {"all": range(9), "first of each": range(0, 9, 3), "two hosts": range(2, 5)}
QUESTIONS = m.FindMissing, m.FindBehind, m.LookUp
PROMISES = m.Ping, m.GiveUp  # Their answers say that the exits so far have reached the relay.


def as_received(answer):
    return protocol.decode(protocol.encode(answer), m.Answer)


def ranges_of(group):
    return [(GROUPS[group].start, GROUPS[group].stop, GROUPS[group].step)]


def each_exit(entries):
    return {(rank, *rest) for ranks, *rest in entries for rank in ranks}


class Job:
    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.ids = itertools.count(1)
        self.now = 0.0
        self.timers = []
        self.links = defaultdict(deque)  # Each keeps its own order, as a connection does.
        self.requests, self.answers, self.expected = {}, {}, {}  # by id
        self.unsent = [deque() for _ in HOSTS]  # These are ids and exits, in their true order.
        self.applied = []  # These are the same, in the order in which the plain store got them.
        self.last_change = [None for _ in HOSTS]  # This is the latest of them that is no question.
        self.follows = {}  # A question's answer must show this change of its host's.
        self.answered_at = {}  # This has the length of `applied` at the time of each answer.
        self.promised = {}
        self.plain = StoreState(len(RANKS), "job", self.expect)
        info = hub.HostInfo("node", None, [("", 0)] * PER_HOST, [], (1, 2, 3), False, "")
        self.hub = HubRound({b"%d" % host: info for host in HOSTS}, "job", self.post)
        self.relays = [
            Relay(
                RANKS[host * PER_HOST :][:PER_HOST],
                self.respond,
                partial(self.send, host),
                self.timers.append,
            )
            for host in HOSTS
        ]
        self.groups = self.chance.choices(list(GROUPS), k=6)
        self.scripts = {rank: self.script(rank) for rank in RANKS}

    def script(self, rank):
        """Make a rank's requests. Each `yield` lets others have a turn."""
        chance = self.chance
        *_, generation = (yield from self.ask(rank, m.Join("job", rank, rank))).value
        init = m.Barrier(generation, "init", None, [], "host", m.Entry(rank, rank))
        has_table = isinstance((yield from self.wait(rank, init, patience=500)), m.Done)
        for step in range(1, 6):
            group = self.groups[step]
            if rank not in GROUPS[group]:
                continue
            value = chance.choice([1, 1, True, "other"])
            others = [
                m.Get(group),
                m.Set(group, b"%d" % rank),
                m.Add("counter", 1),
                m.GiveUp(generation, group, "gave up", rank),
                m.Ping(),
                m.LookUp(0, [1, 8]) if has_table else m.Ping(),
            ]
            operations = [
                m.Reached(generation, group, step),
                m.FindBehind(generation, group, step, ranges_of(group)),
                chance.choice(others),
                m.Barrier(generation, group, value, ranges_of(group)),
            ]
            for operation in operations:
                if isinstance(operation, m.Barrier | m.Get):
                    answer = yield from self.wait(rank, operation)
                elif chance.random() < 0.6:
                    answer = yield from self.ask(rank, operation)
            if isinstance(answer, m.Outdated) or chance.random() < 0.02:
                generation = (yield from self.ask(rank, m.EndGeneration(generation, "left"))).value
                assert self.relays[rank // PER_HOST]._exits.generation >= generation

    def ask(self, rank, operation):
        id = self.request(rank, operation)
        while id not in self.answers:
            yield
        return self.answers[id]

    def wait(self, rank, operation, patience=100):
        """Wait as `RendezvousClient.wait_for` does, which at some point times out."""
        name = operation.key if isinstance(operation, m.Get) else operation.name
        id = self.request(rank, operation)
        while id not in self.answers:
            yield
            if self.chance.random() < 0.03:
                yield from self.ask(rank, m.FindMissing(name))
            if self.chance.randrange(patience) == 0:
                yield from self.ask(rank, m.Cancel(id, name))
                assert (id in self.answers) == (id in self.expected)
                break
        return self.answers.get(id)

    def request(self, rank, operation):
        id = next(self.ids)
        self.requests[id] = rank, operation
        if isinstance(operation, m.Set):  # The relay does this too, and `send` must see it first.
            self.relays[rank // PER_HOST].flush()
        if isinstance(operation, QUESTIONS):
            self.follows[id] = self.last_change[rank // PER_HOST]
        else:
            self.note_change(rank, id)
        self.relays[rank // PER_HOST].handle(m.Requester(b"%d" % rank, id), operation)
        return id

    def exit(self, rank):
        """End a rank at any point of its script, perhaps while it is waiting."""
        del self.scripts[rank]
        exit = m.RankExit(rank, None, "has gone", failed=self.chance.random() < 0.5)
        self.note_change(rank, exit)
        self.relays[rank // PER_HOST].add_exit(exit)

    def note_change(self, rank, change):
        self.unsent[rank // PER_HOST].append(change)
        if not self.is_a(change, m.Ping):
            self.last_change[rank // PER_HOST] = change

    def is_a(self, change, kinds):
        return isinstance(change, int) and isinstance(self.requests[change][1], kinds)

    def send(self, host, items):
        data = protocol.encode(hub.StoreRequests(items))
        said, self.unsent[host] = self.unsent[host], deque()
        self.links["up", host].append(partial(self.at_hub, host, data, said))

    def at_hub(self, host, data, said):
        for change in said:
            self.apply(self.plain, change)
            self.applied.append(change)
            if self.is_a(change, PROMISES):
                log = self.plain.exits
                self.promised[change] = log.generation, each_exit(log.entries)
        self.hub.serve_store(b"%d" % host, protocol.decode(data, hub.StoreRequests).items)
        self.hub.send_news_if_due(self.now)

    def post(self, agents, message):
        data = protocol.encode(message, compact=True)
        for host in map(int, agents):
            self.links["down", host].append(partial(self.at_host, host, data))

    def at_host(self, host, data):
        message = protocol.decode(data, hub.FromHub)
        if isinstance(message, hub.News):
            self.relays[host].on_news(message.outdated, message.exits)
        else:
            self.relays[host].deliver(message.requests, protocol.decode(message.answer, m.Answer))

    def respond(self, requesters, answer):
        for requester in requesters:
            assert requester.id not in self.answers
            self.answers[requester.id] = answer
            self.answered_at[requester.id] = len(self.applied)
            if self.is_a(requester.id, PROMISES):
                generation, exits = self.promised[requester.id]
                log = self.relays[self.requests[requester.id][0] // PER_HOST]._exits
                assert log.generation > generation or exits <= each_exit(log.entries)

    def expect(self, requesters, answer):
        for requester in requesters:
            self.expected[requester.id] = as_received(answer)

    def apply(self, store, change):
        if isinstance(change, m.RankExit):
            store.add_exit(change)
        else:
            rank, operation = self.requests[change]
            store.handle(m.Requester(b"%d" % rank, change), operation)

    def take_a_turn(self):
        """Let one thing happen. Return False if nothing is left that could."""
        turns = [partial(self.run_rank, rank) for rank in self.scripts]
        turns += [lambda link=link: link.popleft()() for link in self.links.values() if link]
        if self.timers:
            turns.append(lambda: self.timers.pop(self.chance.randrange(len(self.timers)))())
        if self.hub.send_news_if_due(self.now) is not None or any(self.links.values()):
            turns.append(self.let_time_pass)
        if turns:
            self.chance.choice(turns)()
        return bool(turns)

    def run_rank(self, rank):
        is_killed = self.chance.random() < 0.0005
        if is_killed or next(self.scripts[rank], "ended"):
            self.exit(rank)

    def let_time_pass(self):
        self.now += 0.0002

    def check_questions(self):
        """A relay may share an answer, but it must have been true since its host last spoke."""
        truths = []
        store = StoreState(len(RANKS), "job", lambda _, answer: truths.append(answer))
        unmatched = set(self.follows)
        past = set()
        for change in self.applied:
            self.apply(store, change)
            past.add(change)
            for id in list(unmatched):
                rank, question = self.requests[id]
                is_recent = self.follows[id] in past or isinstance(question, m.LookUp)
                if is_recent and len(past) <= self.answered_at[id]:
                    store.handle(m.Requester(b"", id, b"an agent", rank), question)
                    if as_received(truths[-1]) == self.answers[id]:
                        unmatched.remove(id)
        assert not unmatched


@pytest.mark.parametrize("seed", range(30))
def test_relays_and_the_hub_answer_as_a_plain_store_does(seed):
    job = Job(seed)
    for _ in range(100_000):
        if not job.take_a_turn():
            break
    assert not job.scripts
    assert not any(job.unsent)
    for id, (_, operation) in job.requests.items():
        if isinstance(operation, (m.Join, m.Reached, *PROMISES, *QUESTIONS)):
            assert id in job.answers
        else:  # Unlike ==, this tells 1 from True.
            assert repr(job.answers.get(id)) == repr(job.expected.get(id)), operation
    job.check_questions()
    for relay in job.relays:
        assert each_exit(relay._exits.entries) == each_exit(job.plain.exits.entries)
