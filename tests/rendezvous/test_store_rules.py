"""The store's rules and the relay's, with no sockets and no processes."""

import itertools
import typing

from oarlock.rendezvous.store import messages as m
from oarlock.rendezvous.store.relay import Relay
from oarlock.rendezvous.store.state import StoreState


class Job:
    """A store whose ranks have all joined, and a record of its answers."""

    def __init__(self, size):
        self.answers = {}
        self.ids = itertools.count(1)
        self.state = self.entrance = StoreState(size, "job", self.respond)
        self.size = size
        self.join()

    def join(self):
        for rank in range(self.size):
            self.send(rank, m.Join("job", rank, 100 + rank))

    def respond(self, requesters, answer):
        for requester in requesters:
            assert requester.id not in self.answers
            self.answers[requester.id] = answer

    def send(self, rank, operation):
        id = next(self.ids)
        self.entrance.handle(m.Requester(b"%d" % rank, id), operation)
        return id

    def ask(self, rank, operation):
        return self.answers.get(self.send(rank, operation))


def test_every_operation_has_a_handler():
    assert set(Job(1).state._handlers) == set(typing.get_args(m.Operation))


def test_the_store_has_a_size_limit_that_overwriting_does_not_reach(monkeypatch):
    monkeypatch.setattr(m, "MAX_STORED", 1000)
    job = Job(1)
    for _ in range(3):
        assert job.ask(0, m.Set("a", bytes(600))) == m.Done()
    assert "the store is full" in job.ask(0, m.Set("b", bytes(600))).reason


def test_a_barrier_of_some_ranks_returns_their_values():
    job = Job(4)
    first = job.send(1, m.Barrier(0, "b", "one", [(1, 4, 2)]))
    assert job.ask(1, m.FindMissing("b")).value == [(3, 4, 1)]
    assert job.ask(3, m.Barrier(0, "b", None, [(1, 4, 2)])) == m.Done({1: "one"})
    assert job.answers[first] == m.Done({1: "one"})


def test_a_cancelled_arrival_does_not_count():
    job = Job(2)
    job.send(0, m.Cancel(job.send(0, m.Barrier(0, "b", "stale", [])), "b"))
    assert job.ask(1, m.Barrier(0, "b", "new", [])) is None


def test_an_arrival_left_in_one_generation_never_pairs_with_one_in_the_next():
    job = Job(2)
    abandoned = job.send(0, m.Barrier(0, "b", "old", []))
    assert job.ask(1, m.EndGeneration(0, "was interrupted")) == m.Done(1)
    outdated = m.Outdated(1, m.RankExit(1, None, "was interrupted"))
    assert job.answers[abandoned] == outdated
    assert job.ask(1, m.Barrier(1, "b", "new 1", [])) is None
    assert job.ask(0, m.Barrier(0, "b", "late", [])) == outdated
    assert job.ask(0, m.EndGeneration(0, "lost a peer")) == m.Done(1)
    assert job.ask(0, m.Barrier(1, "b", "new 0", [])) == m.Done({0: "new 0", 1: "new 1"})


def test_a_new_generation_forgets_who_gave_up_but_not_who_exited():
    job = Job(3)
    watcher = job.send(0, m.WatchExits(0, 0))
    job.send(1, m.GiveUp(0, "world", "gave up", 101))
    assert job.answers[watcher] == m.Done([m.RankExit(1, 101, "gave up", "world")])
    exit = m.RankExit(2, None, "has exited")
    job.state.add_exit(exit)
    job.send(0, m.EndGeneration(0, "dropped its groups"))
    assert job.ask(0, m.WatchExits(1, 0)) == m.Done([exit])
    assert job.ask(0, m.Barrier(1, "all", None, [])) == m.Lost([exit])
    job.send(0, m.Barrier(1, "living", None, [(0, 2, 1)]))
    assert job.ask(1, m.Barrier(1, "living", None, [(0, 2, 1)])) == m.Done({})


def test_who_is_behind_follows_the_ranks_progress():
    job = Job(4)
    question = m.FindBehind(0, "world", 5, [(0, 4, 1)])
    job.send(0, m.Reached(0, "world", 5))
    job.send(1, m.Reached(0, "world", 4))
    assert job.ask(0, question).value == [(1, 4, 1)]
    job.send(1, m.Reached(0, "world", 5))
    job.send(3, m.Reached(0, "world", 6))
    assert job.ask(0, question).value == [(2, 3, 1)]


def test_a_host_asks_the_hub_once_for_all_its_ranks_that_wait_for_a_straggler():
    job = Job(9)
    on_the_way = []
    relay = Relay(job.respond, None, lambda *request: on_the_way.append(request), None)
    job.state = StoreState(9, "job", relay.deliver)
    job.entrance = relay

    def let_the_hub_work():
        handled = 0
        while on_the_way:
            job.state.handle(*on_the_way.pop(0))
            handled += 1
        return handled

    job.join()
    let_the_hub_work()
    ids = []
    for rank in range(8):
        job.send(rank, m.Reached(0, "world", 1))
        ids.append(job.send(rank, m.FindBehind(0, "world", 1, [(0, 9, 1)])))
    assert let_the_hub_work() == 8 + 2
    # No rank gets an answer that was worked out before its own progress was known.
    assert [job.answers[id].value for id in ids] == [[(1, 9, 1)]] + [[(8, 9, 1)]] * 7
