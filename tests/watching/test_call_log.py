"""The log that Paddle's wrappers and oarlock's own groups write, and how the leader reads it."""

import math
from unittest import mock

from oarlock.launcher.bootstrap._oarlock_call_log import CallLog
from oarlock.launcher.watching.messages import Batch
from oarlock.launcher.watching.table import CallTable
from oarlock.rendezvous.store.ranges import to_ranges


def new_log(name="gloo pair"):
    log = CallLog(mock.Mock(), is_tracing=False)
    return log, log.add_group(name, [0])


def pass_on(log, table):
    calls = log.read()
    rows = [
        (group, number, index, *times) for index, (group, number, _, *times) in enumerate(calls)
    ]
    groups = {name: to_ranges(ranks) for name, ranks in log.groups.items()}
    table.add(0, Batch(0, 0, 0, False, groups, [call[2] for call in calls], rows), 0)
    return list(table.take_settled())


def test_a_call_that_is_read_while_under_way_gets_its_end_later():
    log, group = new_log()
    table = CallTable(1)
    group.begin("all_reduce", "paddle.float32", [2, 3], ("train.py", 7))
    (call,) = pass_on(log, table)
    assert (str(call.arrivals[0].kind), call.is_unfinished) == ("all_reduce(float32[2, 3])", True)
    assert (log.count(), len(log.unfinished), pass_on(log, table)) == ((1, 0), 1, [])
    group.end()
    assert (log.count(), pass_on(log, table), log.unfinished) == ((1, 1), [], [])
    assert call.arrivals[0].start <= call.arrivals[0].end < math.inf
    assert log.stacks() == {("gloo pair", 1): [("train.py", 7)]}


def test_the_log_keeps_the_latest_calls_and_leaves_none_unfinished():
    log, group = new_log()
    table = CallTable(1)
    group.begin("barrier")
    (first,) = pass_on(log, table)
    for _ in range(5000):
        group.begin("barrier")  # A backward pass that raises never ends its call.
    group.end()
    assert [call.number for call in pass_on(log, table)] == list(range(3002, 5002))
    assert (log.has_lost_calls, log.count(), first.is_unfinished) == (True, (5001, 5001), False)


def test_a_call_that_was_only_queued_on_a_gpu_has_no_known_end():
    log, group = new_log("nccl pair")
    group.begin("barrier")
    group.end()
    assert [end for *_, end in log.read()] == [None]
