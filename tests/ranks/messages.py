"""messages.py BACKEND: checks tags, contexts, objects and the uneven all-to-all, around a ring."""

import os
import sys

import numpy as np
import pytest

import oarlock
from oarlock.kernels.p2p import Context

if "HOSTS" in os.environ:  # HOSTS=0,0,1 has the ranks behave as if they were on those hosts.
    os.environ["GROUP_RANK"] = os.environ["HOSTS"].split(",")[int(os.environ["RANK"])]
group = oarlock.init(sys.argv[1], timeout=120)
rank, size = group.rank, group.size
after = (rank + 1) % size
before = (rank - 1) % size
LENGTHS = 0, 3, 40_001  # No transport buffers the last, and on a GPU it goes by NCCL.

xp = np
if group.backend == "nccl":
    import cupy as xp


def numbers(length, start):
    return xp.asarray(np.arange(start, start + length))


def check(x, start):
    assert x.tolist() == list(range(start, start + x.size))


def wait_for(tasks):
    return [task.wait() for task in tasks]


def tags_are_received_in_any_order(length):
    tags = 7, -1, 7, 2**40
    sends = [
        group._send(numbers(length, rank + 10 * index), after, tag, wait=False)
        for index, tag in enumerate(tags)
    ]
    for index in 3, 0, 2, 1:  # Messages with the same tag keep their order.
        check(group._recv(xp.empty(length, int), before, tags[index]), before + 10 * index)
    wait_for(sends)


def a_waiting_recv_holds_up_no_other_tag(length):
    recvs = [group._recv(xp.empty(length, int), before, tag, wait=False) for tag in range(4)]
    for tag in reversed(range(4)):
        group._send(numbers(length, rank + tag), after, tag)
        check(recvs[tag].result(), before + tag)
        assert not any(recv.done() for recv in recvs[:tag])
        group.barrier()


def contexts_stay_apart(length):
    contexts = Context.USER, Context.TORCH
    sends = [
        group._send(numbers(length, int(context)), after, wait=False, context=context)
        for context in contexts
    ]
    blocks_may_differ(length)
    for context in reversed(contexts):
        check(group._recv(xp.empty(length, int), before, context=context), context)
    wait_for(sends)


def blocks_may_differ(length, wait=True):
    blocks = [numbers(length * peer + rank, 100 * rank + peer) for peer in range(size)]
    out = [xp.empty((length * rank + peer, 2), int)[:, 0] for peer in range(size)]
    result = group.all_to_all_v(blocks, out=out, wait=wait)
    if not wait:
        result = result.wait()
    for peer, block in enumerate(out):
        check(block, 100 * peer + rank)


def objects_travel_beside_arrays():
    values = [{"from": rank}, "x" * 10**6, None]
    sends = [group._send_object(value, after, 3, wait=False) for value in values]
    sends.append(group._send_object(lambda: rank, rank, wait=False))
    sends.append(group.send(numbers(2, rank), after, wait=False))
    check(group.recv(xp.empty(2, int), before), before)
    assert [group._recv_object(before, 3) for _ in values] == [{"from": before}, *values[1:]]
    assert group._recv_object(rank)() == rank
    wait_for(sends)


def mistakes_are_named_and_leave_the_group_usable():
    group._send_object(1, after, 4)
    with pytest.raises(oarlock.CollectiveMismatch, match=r"send\(dst=\d, an object, tag=4\)"):
        group._recv(xp.empty(1), before, 4)
    with pytest.raises(TypeError, match="cannot pickle"):
        group._send_object((each for each in ()), after)
    with pytest.raises(oarlock.CollectiveMismatch, match="cannot pickle"):
        group._recv_object(before)
    with pytest.raises(ValueError, match="tag must be"):
        group._send(xp.empty(1), after, "a")


objects_travel_beside_arrays()
mistakes_are_named_and_leave_the_group_usable()
for length in LENGTHS:
    tags_are_received_in_any_order(length)
    a_waiting_recv_holds_up_no_other_tag(length)
    contexts_stay_apart(length)
    blocks_may_differ(length, wait=False)
print("all matched on", group.backend)
