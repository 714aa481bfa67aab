"""The store's rules, with no sockets and no processes."""

import itertools
import typing

import pytest

from oarlock.rendezvous.store import messages as m
from oarlock.rendezvous.store.client import values_by_rank
from oarlock.rendezvous.store.state import StoreState


class Job:
    """A store whose ranks have all joined, and a record of its answers."""

    def __init__(self, size):
        self.answers = {}
        self.ids = itertools.count(1)
        self.state = StoreState(size, "job", self.respond)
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
        self.state.handle(m.Requester(b"%d" % rank, id), operation)
        return id

    def ask(self, rank, operation):
        return self.answers.get(self.send(rank, operation))

    def make_table(self, generation=0, first_pid=100):
        for rank in range(self.size):
            entry = m.Entry(f"address {rank}", first_pid + rank)
            answer = self.ask(rank, m.Barrier(generation, "t", None, [], "host", entry))
        return answer.value.table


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
    assert job.ask(3, m.Barrier(0, "b", None, [(1, 4, 2)])) == job.answers[first]
    assert values_by_rank(job.answers[first].value) == {1: "one"}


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
    passed = job.ask(0, m.Barrier(1, "b", "new 0", [])).value
    assert values_by_rank(passed) == {0: "new 0", 1: "new 1"}


def test_a_new_generation_forgets_who_gave_up_but_not_who_exited():
    job = Job(3)
    table = job.make_table()
    watcher = job.send(0, m.WatchExits(0, 0))
    job.send(1, m.GiveUp(0, "world", "gave up", 101))
    assert job.answers[watcher] == m.Done([m.Exits([1], table, "gave up", "world", False)])
    exit = m.RankExit(2, None, "has exited")
    job.state.add_exit(exit)
    job.send(0, m.EndGeneration(0, "dropped its groups"))
    assert job.ask(0, m.WatchExits(1, 0)) == m.Done([m.Exits([2], None, "has exited", "", False)])
    assert job.ask(0, m.Barrier(1, "all", None, [])) == m.Lost([exit])
    job.send(0, m.Barrier(1, "living", None, [(0, 2, 1)]))
    assert job.ask(1, m.Barrier(1, "living", None, [(0, 2, 1)])) == m.Done(m.Passed([], [], None))


def test_who_is_behind_follows_the_ranks_progress():
    job = Job(4)
    question = m.FindBehind(0, "world", 5, [(0, 4, 1)])
    job.send(0, m.Reached(0, "world", 5))
    job.send(1, m.Reached(0, "world", 4))
    assert job.ask(0, question).value == [(1, 4, 1)]
    job.send(1, m.Reached(0, "world", 5))
    job.send(3, m.Reached(0, "world", 6))
    assert job.ask(0, question).value == [(2, 3, 1)]


def test_members_learn_which_labels_are_equal():
    job = Job(4)
    for rank in 3, 0, 2, 1:
        answer = job.ask(rank, m.Barrier(0, "b", None, [], label="abba"[rank]))
    assert answer.value.first_with_label == [0, 1, 1, 0]


def test_a_table_can_be_read_until_all_ranks_have_met_in_a_later_generation():
    job = Job(3)
    question = m.LookUp(job.make_table(), [2, 0])
    assert "lacks" in job.ask(0, question._replace(ranks=[3])).reason
    job.send(1, m.EndGeneration(0, "dropped its groups"))
    assert job.ask(0, question) == m.Done(["address 2", "address 0"])
    job.make_table(generation=1)
    assert job.ask(0, question) == m.Done(None)


def test_the_exit_of_a_wrappers_first_script_does_not_concern_the_second():
    job = Job(2)
    first = job.make_table()
    assert job.make_table(first_pid=200) != first
    job.state.add_exit(m.RankExit(1, 101, "has exited"))
    job.state.add_exit(m.RankExit(1, 999, "never took part"))
    assert job.ask(0, m.WatchExits(0, 0)) == m.Done([m.Exits([1], first, "has exited", "", False)])


@pytest.mark.parametrize("generation", [0, 1])
def test_a_process_that_exits_while_it_waits_to_be_in_a_table_is_known_to_be_gone(generation):
    job = Job(2)
    if generation:
        job.make_table()
        job.send(0, m.EndGeneration(0, "dropped its groups"))
    job.send(1, m.Barrier(generation, "t", None, [], None, m.Entry("address", 101)))
    job.state.add_exit(m.RankExit(1, 101, "was killed"))
    passed = job.ask(0, m.Barrier(generation, "t", None, [], None, m.Entry("address", 100))).value
    exits = job.ask(0, m.WatchExits(generation, 0)).value
    assert m.Exits([1], passed.table, "was killed", "", False) in exits


def test_a_barrier_fails_when_a_rank_that_has_gone_is_withdrawn_from_it():
    job = Job(3)
    waiting = job.send(0, m.Barrier(0, "b", None, []))
    leaving = job.send(1, m.Barrier(0, "b", None, []))
    job.state.add_exit(m.RankExit(1, None, "raised"))
    job.send(1, m.Cancel(leaving, "b"))
    assert job.answers[waiting] == m.Lost([m.RankExit(1, None, "raised")])


def test_answers_about_thousands_of_ranks_are_cut_short():
    job = Job(2000)
    for rank in range(0, 2000, 2):
        job.send(rank, m.Barrier(0, "b", None, []))
    missing = job.ask(0, m.FindMissing("b")).value
    assert missing == [(rank, rank + 1, 1) for rank in range(1, 1024, 2)]
    for rank in range(1, 2000):
        job.state.add_exit(m.RankExit(rank, None, "has exited"))
    assert len(job.ask(0, m.Barrier(0, "c", None, [])).exits) == 64
