"""The leader's looks from beginning to end, with made-up ranks and made-up time."""

from types import SimpleNamespace

import pytest
from fake_time import FakeLoop

from oarlock.launcher.events import EventStream, Notice
from oarlock.launcher.watching.leader import Leader
from oarlock.launcher.watching.messages import Batch, HostAnswer, RankAnswer

SMALL = "gloo:all_reduce", "Float", ((4,),), ((4,),)
LARGE = "gloo:all_reduce", "Float", ((9,),), ((9,),)


class FakeRank:
    """Answers as `_oarlock_watch.py` does. It has one group, and waits in the call `stuck_in`."""

    def __init__(self, number, loop):
        self.number = number
        self.loop = loop
        self.calls = []
        self.stuck_in = None
        self.calls_read = 0
        self.calls_noticed = 0
        self.read_at = loop.elapsed

    def call(self, *kinds, waits=False):
        if waits:
            self.stuck_in = len(self.calls)
        for kind in kinds:
            index = [SMALL, LARGE].index(kind)
            self.calls.append(("g", len(self.calls), index, self.loop.elapsed, None))

    def answer(self, look):
        has_moved, self.calls_noticed = self.calls_noticed < len(self.calls), len(self.calls)
        batch = waits_in = None
        if look.most_calls:
            new, self.calls_read = self.calls[self.calls_read :], len(self.calls)
            since, self.read_at = self.read_at, self.loop.elapsed
            batch = Batch(since, self.read_at, 0, False, {"g": []}, [SMALL, LARGE], new)
        if self.stuck_in is not None:
            waits_in = "g", self.stuck_in, SMALL, "a.py:1"
        unread = len(self.calls) - self.calls_read
        return RankAnswer(self.number, has_moved, False, unread, batch, waits_in, [], 0)


class FakeJob:
    """Three ranks on one host, with a warning after 60 seconds."""

    def __init__(self):
        self.loop = FakeLoop()
        self.ranks = [FakeRank(number, self.loop) for number in range(3)]
        self.is_paused = False
        self.said = []
        self.released = []
        self.long_waits = []  # Each comes with the mismatch that explains it, if any.
        stream = EventStream()
        stream.subscribe(self.on_event)
        spec = SimpleNamespace(warn_after=60, first_long_wait=60, trace=None)
        round = SimpleNamespace(spec=spec, hosts=[SimpleNamespace(size=3, nprocs=3)])
        peers = SimpleNamespace(round=round, ask_all=self.on_look)
        self.leader = Leader(self.loop, stream, peers, lambda *both: self.long_waits.append(both))

    def on_event(self, event):
        if isinstance(event.change, Notice):
            self.said.append(event.change.text)

    def on_look(self, look, expected, done, on_each=None):
        self.released += look.release
        answers = [rank.answer(look) for rank in self.ranks]
        done([HostAnswer(0, 0, 0, [0, 1, 2], answers, self.is_paused)])

    def take_last_look(self):
        self.leader.read_now()
        self.loop.run_until(lambda: self.leader.is_settled)


@pytest.fixture
def job():
    return FakeJob()


def test_a_wait_with_no_rank_absent_counts_from_the_last_arrival(job):
    for rank in job.ranks[:2]:
        rank.call(SMALL, waits=True)
    job.loop.advance(55)
    job.ranks[2].call(SMALL, waits=True)
    job.loop.advance(55)
    assert job.long_waits == []
    job.loop.advance(10)
    assert job.long_waits[0][0][:3] == ([0, 1, 2], "all_reduce(float32[4]) at a.py:1", [])


def test_a_waiting_rank_is_not_absent_because_its_batch_was_lost(job):
    for rank in job.ranks[:2]:
        rank.call(SMALL, waits=True)
    job.ranks[1].calls_read = 1
    job.loop.advance(65)
    wait, _ = job.long_waits[0]
    assert (wait.waiters, wait.absent) == ([0, 1], [2])


def test_a_mismatch_that_has_ended_does_not_explain_the_next_hang(job):
    job.ranks[0].call(LARGE)
    for rank in job.ranks[1:]:
        rank.call(SMALL)
    for rank in job.ranks[:2]:
        rank.call(SMALL, waits=True)
    job.loop.advance(65)
    wait, mismatch = job.long_waits[0]
    assert (wait.absent, mismatch) == ([2], None)
    assert len(job.said) == 1


@pytest.mark.parametrize("is_unfinished", [True, False])
def test_a_mismatch_explains_a_failure_while_it_is_unfinished_behind_later_calls(
    job, is_unfinished
):
    """DDP starts the calls for all of its buckets before the first has ended."""
    for rank, first in zip(job.ranks, [SMALL, LARGE, SMALL], strict=True):
        rank.call(first, SMALL, first, SMALL, waits=is_unfinished)
    job.take_last_look()
    mismatch = job.leader.current_mismatch()
    assert (mismatch and mismatch.astray) == ([1] if is_unfinished else None)


def test_the_last_look_waits_for_the_rank_that_decides_who_is_astray(job):
    job.ranks[0].call(LARGE, waits=True)
    job.ranks[1].call(SMALL, waits=True)
    job.loop.after(1, lambda: job.ranks[2].call(SMALL, waits=True))
    job.take_last_look()
    assert job.leader.current_mismatch().astray == [0]


@pytest.mark.parametrize(("is_debugging", "stragglers"), [(False, [2]), (True, [])])
def test_time_in_a_debugger_makes_no_straggler(job, is_debugging, stragglers):
    for _ in range(20):
        for rank in job.ranks[:2]:
            rank.call(SMALL)
        job.loop.clock.set_paused("debugger", is_debugging)
        job.loop.advance(5)
        job.loop.clock.set_paused("debugger", False)
        job.ranks[2].call(SMALL)
        job.loop.advance(1.5)
    assert [each.rank for each in job.leader.account.stragglers()] == stragglers


def test_a_debugger_on_another_host_keeps_a_wait_from_getting_long(job):
    job.ranks[0].call(SMALL, waits=True)
    job.is_paused = True
    job.loop.advance(200)
    job.is_paused = False
    job.loop.advance(55)
    assert job.long_waits == []
    job.loop.advance(10)
    assert job.long_waits[0][0].absent == [1, 2]


def test_an_answer_that_makes_no_sense_ends_the_watching_and_lets_all_ranks_go(job):
    job.ranks[1].calls.append(("unknown group", 0, 0, 0.0, None))
    job.take_last_look()
    job.loop.advance(10)
    assert job.said == [
        "warning: the job goes on unwatched, after this error: KeyError('unknown group')"
    ]
    assert job.released == [0, 1, 2]
