"""The rules of mismatches, hangs and stragglers, on made-up calls and made-up time."""

import json
import random
from types import SimpleNamespace

import pytest
from fake_time import FakeLoop

from oarlock.launcher import events
from oarlock.launcher.agent import timeline
from oarlock.launcher.agent.long_waits import LongWaits
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.requests import GetStatus, LongWait, RequestRouter
from oarlock.launcher.watching import mismatches
from oarlock.launcher.watching.clocks import Clocks
from oarlock.launcher.watching.hangs import HangFinder
from oarlock.launcher.watching.messages import Batch, HostAnswer, RankAnswer
from oarlock.launcher.watching.table import CallTable
from oarlock.launcher.watching.waits import WaitAccount
from oarlock.rendezvous.store.ranges import to_ranges


def kind(name="gloo:all_reduce", dtype="Float", inputs=((4,),), outputs=None):
    return name, dtype, inputs, inputs if outputs is None else outputs


def batch(calls, *, group="g", members=(), first=1, since=0.0, until=1.0, busy=0.0, messages=False):
    """`calls` are pairs of a kind and a start."""
    kinds = list(dict.fromkeys(each for each, _ in calls))
    rows = [(group, first + i, kinds.index(each), at, None) for i, (each, at) in enumerate(calls)]
    return Batch(since, until, busy, messages, {group: to_ranges(members)}, kinds, rows)


def disagreements(*kinds_by_rank):
    table, finder = CallTable(len(kinds_by_rank)), mismatches.MismatchFinder()
    for rank, kinds in enumerate(kinds_by_rank):
        table.add(rank, batch([(each, 0.0) for each in kinds]), 0)
    found = [finder.check(call, is_settled=True) for call in table.take_settled()]
    return [each for each in found if each]


@pytest.mark.parametrize(
    ("usual", "other", "differs"),
    [
        (kind(), kind(dtype="Int"), True),
        (kind(), kind(inputs=((8,),)), True),
        (kind(), kind("gloo:broadcast"), True),
        (kind(inputs=((2, 3),)), kind(inputs=((3, 2),)), True),
        (kind(inputs=((2, 3),)), kind(inputs=((6,),)), False),
        (kind(inputs=((),)), kind(inputs=((1,),)), False),
        (kind("gloo:gather", outputs=()), kind("gloo:gather", inputs=((9,),)), False),
        (kind("gloo:all_to_all"), kind("gloo:all_to_all", inputs=((9,),)), False),
        (kind("gloo:all_to_all"), kind("gloo:all_to_all", dtype="Half"), True),
        (kind("gloo:all_gather"), kind("gloo:all_gather", outputs=((3, 4),)), True),
        (
            kind("nccl:all_gather", outputs=((3, 4),)),
            kind("nccl:_all_gather_base", outputs=((12,),)),
            False,
        ),
        (
            kind("nccl:all_reduce_barrier", inputs=((1,),)),
            kind("nccl:all_reduce", inputs=((1,),)),
            True,
        ),
    ],
)
def test_which_calls_differ(usual, other, differs):
    found = disagreements([usual], [other], [usual])
    assert [each.astray for each in found] == [[1]] * differs


def test_of_two_ranks_the_one_that_leaves_the_routine_is_astray():
    small, large = kind(), kind(inputs=((9,),))
    first, *_ = disagreements([small, large] * 3, [small, large] * 2 + [large, small])
    assert (first.call.number, first.astray) == (5, [1])
    (without_history,) = disagreements([small], [large])
    described = mismatches.describe(without_history, {(0, "g", 1): "a.py:3"})
    assert (described.summary, described.astray) == (
        "ranks 0, 1 made different collective calls",
        [],
    )
    assert (
        described.calls
        == "  rank 1: all_reduce(float32[9])\n  rank 0: all_reduce(float32[4]) at a.py:3"
    )


@pytest.mark.parametrize("seed", range(5))
def test_equal_calls_never_differ_however_they_are_read(seed):
    """Ranks are read at different moments, and lose different calls."""
    dice = random.Random(seed)
    script = [kind(inputs=((dice.randrange(1, 9),),)) for _ in range(300)]
    table, finder, read, settled = CallTable(3), mismatches.MismatchFinder(), [0, 0, 0], []
    while min(read) < len(script):
        rank = dice.randrange(3)
        start = min(read[rank] + dice.choice([0, 0, 0, 5]), len(script) - 1)
        read[rank] = start + dice.randrange(1, 30)
        table.add(rank, batch([(each, 0.0) for each in script[start : read[rank]]], first=start), 0)
        settled += table.take_settled()
        assert not any(finder.check(call, False) for call in [*settled, *table.open_calls])
    assert not table.open_calls
    assert len({call.number for call in settled}) == len(settled) > 200


def account_for(work, *, buckets=(), busy=0.0, messages=False, steps=100):
    """Run made-up steps, in which each rank works for `work(rank, step)` seconds and then waits.

    `buckets` are the seconds of further work after each of some asynchronous calls. `busy` is the
    share of its time for which each rank is awake. Return the last shares and the stragglers.
    """
    table, account, now = CallTable(3), WaitAccount(too_long=60), 0.0
    calls_per_step = len(buckets) + 1
    for look in range(steps // 10):
        since, calls = now, [[], [], []]
        for step in range(10 * look, 10 * look + 10):
            for rank in range(3):
                at = now + work(rank, step)
                for seconds in (*buckets, 0):
                    calls[rank].append((kind(), at))
                    at += seconds
            now = max(own[-1][1] for own in calls) + 0.0001
        for rank in range(3):
            times = {"since": since, "until": now, "busy": busy * now}
            each = batch(calls[rank], first=10 * look * calls_per_step, messages=messages, **times)
            table.add(rank, each, 0)
            account.add_batch(rank, each, 0)
        shares = account.settle(list(table.take_settled()), {})
    return [round(shares[rank][1], 2) for rank in range(3)], account.stragglers()


def test_a_rank_that_is_three_times_slower_costs_two_thirds_of_the_time():
    shares, (straggler,) = account_for(lambda rank, step: 0.3 if rank == 1 else 0.1)
    assert shares == [0.67, 0, 0.67]
    assert straggler == pytest.approx((1, 20, 30), abs=0.1)


@pytest.mark.parametrize(("setup", "stragglers"), [(15, [1]), (1000, [])])
def test_a_long_setup_hides_a_straggler_only_if_it_is_nearly_all_of_the_run(setup, stragglers):
    def work(rank, step):
        return (0.15 if rank == 1 else 0.05) + setup * (step == 1)

    assert [each.rank for each in account_for(work, steps=30)[1]] == stragglers


def test_the_slow_starts_of_other_ranks_hide_no_straggler():
    def work(rank, step):
        return (0.15 if rank == 1 else 0.05) + 3 * (rank == step)

    assert [each.rank for each in account_for(work)[1]] == [1]


def test_a_delay_counts_once_in_a_step_of_many_asynchronous_calls():
    _, (straggler,) = account_for(lambda rank, step: 0.3 if rank == 1 else 0.1, buckets=[0.01] * 9)
    assert straggler.cost == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize(
    ("work", "options"),
    [
        pytest.param(lambda rank, step: 0.3 if rank == step % 3 else 0.1, {}, id="they take turns"),
        pytest.param(lambda rank, step: 0.11 if rank == 0 else 0.1, {}, id="a little slower"),
        pytest.param(
            lambda rank, step: 0.004 if rank == 0 else 0.001, {"steps": 1000}, id="tiny steps"
        ),
        pytest.param(
            lambda rank, step: 0.11 if rank else 0.12 + 30 * (step == 0), {}, id="a slow start"
        ),
        pytest.param(
            lambda rank, step: 0.1 + 99 * (rank == step % 5 == 0), {}, id="long evaluations"
        ),
        pytest.param(
            lambda rank, step: 0.01 + (rank == 0) * (0.01 + 2 * (step == 9)),
            {"steps": 30},
            id="a progress bar and a checkpoint in a short run",
        ),
        pytest.param(lambda rank, step: 0.1 + rank, {"messages": True}, id="a pipeline"),
        pytest.param(
            lambda rank, step: 0.14 if rank == 0 else 0.1,
            {"buckets": [0.05] * 19, "busy": 0.96},
            id="a little late for many buckets",
        ),
    ],
)
def test_these_are_no_stragglers(work, options):
    assert account_for(work, **options)[1] == []


def stand_still(hangs, table, rank, group, members, number=1):
    table.add(rank, batch([(kind(), 0.0)], group=group, members=members, first=number), 0)
    for has_moved in True, False:
        waits_in = group, number, kind(), "a.py:1"
        hangs.note(RankAnswer(rank, has_moved, False, 0, None, waits_in, [], 0))


def test_a_wait_is_followed_to_the_rank_that_waits_for_nobody():
    loop, table = FakeLoop(), CallTable(4)
    hangs = HangFinder(loop.clock, table)
    stand_still(hangs, table, 0, "world", [])
    stand_still(hangs, table, 1, "world", [])
    loop.advance(10)
    stand_still(hangs, table, 2, "pair", [2, 3])
    loop.clock.set_paused("debugger", True)
    loop.advance(1000)
    loop.clock.set_paused("debugger", False)
    loop.advance(55)
    ((_, wait),) = hangs.long_waits(60)
    assert wait[:3] == ([0, 1], "all_reduce(float32[4]) at a.py:1", [3])
    assert hangs.absent_for(0) == [2, 3]
    stand_still(hangs, table, 3, "other pair", [0, 3])
    assert hangs.long_waits(60)[0][1].absent == [2, 3]  # Now it is a deadlock.


@pytest.fixture
def long_waits():
    loop, stream, said = FakeLoop(), EventStream(), []
    stream.subscribe(lambda event: said.append(event.change.text))
    ranks = [Evidence(rank, "a") for rank in range(4)]

    def stacks(ranks, done):
        done(f"stacks of {ranks}")

    requests = RequestRouter()
    calls = ["barrier() at a.py:2", None, "barrier() at a.py:2", None]
    statuses = [SimpleNamespace(rank=rank, collective=call) for rank, call in enumerate(calls)]
    requests.on_query(GetStatus, lambda _, reply: reply(SimpleNamespace(ranks=statuses)))
    waits = LongWaits(loop, stream, requests, stacks, lambda: ranks, warn_after=60, timeout=3600)

    def wait_for(seconds, absent, call):
        for waited in range(60, seconds + 1, 5):
            for waiter in 0, 2:
                waits.note(LongWait([waiter], call, absent, waited))
            loop.advance(5)
        loop.advance(200)

    return waits, wait_for, said


def test_a_rank_is_named_once_for_each_place_unless_the_wait_gets_much_longer(long_waits):
    waits, wait_for, said = long_waits
    for size, seconds in enumerate([100, 150, 90, 300]):
        wait_for(seconds, [1], f"broadcast(int64[{size}]) at a.py:1")
    wait_for(60, [1, 3], "barrier() at a.py:2")
    wait_for(2000, [1], "broadcast(int64[1]) at a.py:1")
    assert said == [
        "warning: rank 0 has waited 60 s for rank 1 in broadcast(int64[0]) at a.py:1\nstacks of [1]",
        "warning: rank 0 has waited 60 s for ranks 1, 3 in barrier() at a.py:2\nstacks of [1, 3]",
        "warning: rank 0 has waited 20 min for rank 1 in broadcast(int64[1]) at a.py:1\nstacks of [1]",
    ]
    assert waits.failure is None


def test_the_timeout_blames_the_absent_rank(long_waits):
    waits, wait_for, _ = long_waits
    wait_for(3600, [3], "barrier() at a.py:2")
    failure = waits.failure
    assert (failure.rank, failure.exit_code, failure.detail) == (3, 124, "stacks of [3]")
    assert (failure.call, failure.victims) == ("barrier() at a.py:2", [0, 2])
    assert failure.stopped == [1]


def test_a_hosts_clock_is_found_from_its_quickest_round_trip():
    clocks, dice = Clocks(), random.Random(0)
    for sent_at in range(100):
        there, thinking, back = (0.0001 + dice.expovariate(500) for _ in range(3))
        asked_at = sent_at + there + 3600
        answer = HostAnswer(1, asked_at, asked_at + thinking, [], [])
        clocks.note(answer, sent_at, sent_at + there + thinking + back)
    assert clocks.offset(1) == pytest.approx(-3600, abs=0.0005)
    assert clocks.offset(0) == 0


def test_a_long_timeline_keeps_its_start_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "FIRST_CALLS", 3)
    monkeypatch.setattr(timeline, "LATEST_CALLS", 4)
    stream = EventStream()
    stream.subscribe(timeline.Timeline(stream, str(tmp_path / "trace")), bulk=True)
    stream.emit(events.AttemptStarted(0, "id", "instance", ["a"], 1))
    for first in range(0, 100, 2):
        calls = [events.SeenCall(0, "g", n, "op", '"op"', n, n + 1.5) for n in (first, first + 1)]
        stream.emit(events.CallsSeen(calls))
    stream.emit(events.JobEnded(None))
    trace = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    slices = [event for event in trace if event["ph"] == "X"]
    assert [event["args"]["number"] for event in slices] == [0, 1, 2, 96, 97, 98, 99]
    assert slices[0]["ts"] + slices[0]["dur"] == slices[1]["ts"]  # Perfetto drops what overlaps.
    assert "93 earlier calls are left out" in [event["name"] for event in trace]
