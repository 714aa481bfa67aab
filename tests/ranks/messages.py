"""messages.py BACKEND: checks tags, contexts, objects, probes and any source."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import oarlock
from oarlock.kernels.p2p import Context

if "HOSTS" in os.environ:  # HOSTS=0,0,1 has the ranks behave as if they were on those hosts.
    os.environ["GROUP_RANK"] = os.environ["HOSTS"].split(",")[int(os.environ["RANK"])]
group = oarlock.init(sys.argv[1])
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


def probe(src, tag):
    info = group.probe(src, tag)
    assert isinstance(info, oarlock.MessageInfo)
    return info.src, info.tag, info.shape, info.dtype


def wait_for(tasks):
    return [task.wait() for task in tasks]


def tags_are_received_in_any_order(length):
    tags = 7, -1, 7, 2**40
    sends = [
        group.send(numbers(length, rank + 10 * index), after, tag, wait=False)
        for index, tag in enumerate(tags)
    ]
    for index in 3, 0, 2, 1:  # Messages with the same tag keep their order.
        check(group.recv(xp.empty(length, int), before, tags[index]), before + 10 * index)
    wait_for(sends)


def a_waiting_recv_holds_up_no_other_tag(length):
    recvs = [group.recv(xp.empty(length, int), before, tag, wait=False) for tag in range(4)]
    for tag in reversed(range(4)):
        group.send(numbers(length, rank + tag), after, tag)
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
    sends = [group.send_object(value, after, 3, wait=False) for value in values]
    sends.append(group.send_object(lambda: rank, rank, wait=False))
    sends.append(group.send(numbers(2, rank), after, wait=False))
    check(group.recv(xp.empty(2, int), before), before)
    assert [group.recv_object(before, 3) for _ in values] == [{"from": before}, *values[1:]]
    assert group.recv_object(rank)() == rank
    wait_for(sends)


def mistakes_are_named_and_leave_the_group_usable():
    group.send_object(1, after, 4)
    with pytest.raises(oarlock.CollectiveMismatch, match=r"send\(dst=\d, an object, tag=4\)"):
        group.recv(xp.empty(1), before, 4)
    with pytest.raises(TypeError, match="cannot pickle"):
        group.send_object((each for each in ()), after)
    with pytest.raises(oarlock.CollectiveMismatch, match="cannot pickle"):
        group.recv_object(before)
    with pytest.raises(ValueError, match="tag must be"):
        group.send(xp.empty(1), after, "a")


def new_arrays_take_the_senders_layout(length):
    sent = [numbers(length, rank), numbers(6, rank).reshape(2, 3).T.astype("f2"), numbers(1, 5)[0]]
    if xp is np:
        fields = np.dtype([("a", ">i2"), ("b", "f8", 2)], align=True)
        sent += [np.ones(2, dtype) for dtype in ("U3", "M8[s]", fields, ml_dtypes.bfloat16)]
    sent.append(np.arange(3.0))  # It is on the host on any backend.
    for dst, src in (after, before), (rank, rank):
        sends = [group.send(x, dst, 5, wait=False) for x in sent]
        for index, x in enumerate(sent):
            dtype = x.dtype.newbyteorder("=")
            assert probe(src, 5) == (src, 5, x.shape, dtype)
            new = group.recv(None, src, 5, wait=False).wait()
            assert (new.shape, new.dtype, isinstance(new, xp.ndarray)) == (
                x.shape,
                dtype,
                isinstance(x, xp.ndarray) or xp is np,
            )
            if index == 0:
                check(new, src)
            new[...] = new  # It is writable.
        wait_for(sends)


def any_source_keeps_each_senders_order(length):
    sends = [group.send(numbers(length + 1, 100 * rank + n), 0, 6, wait=False) for n in range(6)]
    if rank == 0:
        tasks = [group.recv(xp.empty(length + 1, int), tag=6, wait=False) for _ in range(size)]
        arrived = wait_for(tasks)
        for _ in range(size):
            info = group.probe(tag=6)
            x, src = group._recv(None, None, 6, with_src=True)
            assert src == info.src == x[0].item() // 100
            arrived += [x, group.recv(tag=6)]
        with ThreadPoolExecutor(3) as threads:
            rest = list(threads.map(lambda _: group.recv(tag=6), range(3 * size)))
        starts = [x[0].item() for x in arrived] + sorted(x[0].item() for x in rest)
        for src in range(size):
            assert [n - 100 * src for n in starts if n // 100 == src] == list(range(6))
        for x in arrived + rest:
            check(x, x[0].item())
    wait_for(sends)
    group.barrier()


def any_source_takes_turns():
    for _ in range(5):
        group.send_object(rank, 0, 7)
    if rank == 0:
        for src in range(size):
            assert probe(src, 7) == (src, 7, None, None)
    group.barrier()
    if rank == 0:
        sources = [group.recv_object(tag=7) for _ in range(2 * size)]
        assert sorted(sources[:size]) == list(range(size))
        wait_for([group.recv_object(tag=7, wait=False) for _ in range(3 * size)])
    group.barrier()


def the_first_recv_gets_the_first_message():
    sources = [before, None, before, None, None, before]
    tasks = [group.recv(None, src, 8, wait=False) for src in sources]
    group.barrier()
    for n in range(len(sources) + 1):
        group.send(numbers(1, n), after, 8)
    check(group.recv(tag=8), len(sources))
    assert [x.item() for x in wait_for(tasks)] == list(range(len(sources)))


def a_probe_may_take_any_tag():
    for tag in 3, 1, 2, 9:
        group.send_object(tag, after, tag)
    assert group.recv_object(before, 2) == 2
    for tag in 3, 1, 9:
        assert group.probe(before, None).tag == group.recv_object(before, tag) == tag
    group.send_object(0, after)
    with pytest.raises(oarlock.CollectiveMismatch, match=r"an object.*\n.*recv\(src=\d\)"):
        group.recv(src=before)


any_source_takes_turns()
the_first_recv_gets_the_first_message()
a_probe_may_take_any_tag()
objects_travel_beside_arrays()
mistakes_are_named_and_leave_the_group_usable()
for length in LENGTHS:
    tags_are_received_in_any_order(length)
    a_waiting_recv_holds_up_no_other_tag(length)
    contexts_stay_apart(length)
    new_arrays_take_the_senders_layout(length)
    any_source_keeps_each_senders_order(length)
    blocks_may_differ(length, wait=False)
print("all matched on", group.backend)
