"""uneven.py BACKEND CASES [LIBRARY]: checks the uneven collectives on seeded random cases."""

import importlib
import os
import random
import sys

import numpy as np
import pytest

import oarlock
from oarlock.kernels.arrays import dtypes, host

if "HOSTS" in os.environ:  # HOSTS=0,0,1 has the ranks behave as if they were on those hosts.
    os.environ["GROUP_RANK"] = os.environ["HOSTS"].split(",")[int(os.environ["RANK"])]
world = oarlock.init(sys.argv[1], timeout=120)
KINDS = "all_gather_v", "gather_v", "all_to_all_v", "scatter_v"
LENGTHS = 0, 0, 1, 2, 7, 20_001  # No transport buffers the last, and on a GPU it goes by NCCL.
DTYPES = ["float32", "int64", "uint8", "bool", "complex64"]

xp = np
if world.backend == "nccl":
    import cupy as xp
else:
    DTYPES += [">i4", "U2", "datetime64[s]", [("a", "i2"), ("b", "f8")], dtypes.bfloat16()]


def to_host(array):
    if host.on_gpu(array):
        return array.get()
    return array


def call(group, kind, blocks, root, **options):
    """Make any of the calls, given a block for each rank. The gathers send only the first."""
    if kind == "all_gather_v":
        return group.all_gather_v(blocks[0], **options)
    if kind == "gather_v":
        return group.gather_v(blocks[0], root, **options)
    if kind == "all_to_all_v":
        return group.all_to_all_v(blocks, **options)
    return group.scatter_v(blocks if group.rank == root else None, root, **options)


def start_random_case(group, seed):
    """Start a call, and return a function that checks its result."""
    shared, own = random.Random(seed), random.Random(f"{seed} {group.rank}")
    kind, root = KINDS[seed % 4], shared.randrange(group.size)
    dtype, row = np.dtype(shared.choice(DTYPES)), shared.choice([(), (), (3,), (2, 1), (0,)])
    values = np.random.default_rng(seed)
    ranks = range(group.size)
    table = [
        [values.integers(0, 99, (shared.choice(LENGTHS), *row)).astype(dtype) for _ in ranks]
        for _ in ranks
    ]
    expected = [blocks[0] for blocks in table]
    if kind in ("all_to_all_v", "scatter_v"):
        expected = [blocks[group.rank] for blocks in table]
    if kind == "scatter_v":
        expected = [expected[root]]

    def place(array):
        if own.random() < 0.3:  # This one is not contiguous.
            return xp.asarray(np.stack([array, array], -1))[..., 0]
        return xp.asarray(array)

    blocks = [place(block) for block in table[group.rank]]
    out = given = None
    if own.random() < 0.4:
        out = [place(np.zeros_like(block)) for block in expected]
        given = out[0] if kind == "scatter_v" else out
    wait = own.random() < 0.5
    started = call(group, kind, blocks, root, out=given, wait=wait)

    def check():
        result = started if wait else started.wait()
        if kind == "gather_v" and group.rank != root:
            assert result is None
            return
        if kind == "scatter_v":
            result = [result]
        assert type(result) is list
        for index, (got, wanted) in enumerate(zip(result, expected, strict=True)):
            assert type(got) is xp.ndarray
            assert got is out[index] if out else got.dtype == dtypes.native(dtype)
            assert np.array_equal(to_host(got), wanted), (seed, index)

    return check


def random_cases_match(group, count):
    for first in range(0, count, 4):
        checks = [start_random_case(group, seed) for seed in range(first, first + 4)]
        assert group.all_reduce(xp.ones(1)).item() == group.size
        for check in checks:
            check()


def mistakes_are_reported_on_every_rank(group):
    size, is_odd_one = group.size, group.rank == 1
    good = [xp.ones((2, 3))] * size

    def expect(error, text, kind, odd_kind=None, blocks=good, root=1, **options):
        """Rank 1 makes another call, and gets `error`. The others must learn why."""
        if is_odd_one:
            with pytest.raises(error, match=text):
                call(group, odd_kind or kind, blocks, root, **options)
        else:
            with pytest.raises(oarlock.CollectiveMismatch, match=text):
                call(group, kind, good, 1)

    mismatch = oarlock.CollectiveMismatch
    for kind, other in zip(KINDS, KINDS[1:] + KINDS[:1], strict=True):
        expect(mismatch, rf"rank 1: {other}\(", kind, other)
        expect(TypeError, "cannot reach the memory", kind, blocks=["text"] * size)
        expect(TypeError, "holds pointers", kind, blocks=[np.array([None])] * size)
        expect(ValueError, "with an axis 0", kind, blocks=[xp.ones(())] * size)
        short = xp.zeros((1, 3))
        out = short if kind == "scatter_v" else [short] * size
        expect(ValueError, r"is float64\[2, 3\], so its array in out", kind, out=out)
        assert not short.any()
    for kind in KINDS[:3]:
        expect(mismatch, r"float32\[\*, 3\]", kind, blocks=[xp.ones((2, 3), "float32")] * size)
        expect(mismatch, r"float64\[\*, 4\]", kind, blocks=[xp.ones((0, 4))] * size)
    for kind, name in ("gather_v", "dst"), ("scatter_v", "src"):
        expect(mismatch, rf"rank 1: {kind}\({name}=0", kind, root=0)
        expect(ValueError, f"{name} must be a rank", kind, root=size)
    for kind in KINDS[2:]:
        expect(ValueError, f"needs {size} items", kind, blocks=good[1:])
        expect(TypeError, "must be a list", kind, blocks=None)
        expect(ValueError, "differ only in the length", kind, blocks=[*good[1:], xp.ones(2)])


def a_call_without_wait_waits_for_no_rank(group):
    """Each rank makes the call only once the rank before it has returned from its own."""
    for kind in KINDS:
        if group.rank:
            group.recv(np.ones(1), group.rank - 1)
        task = call(group, kind, [xp.ones(20_000)] * group.size, group.size - 1, wait=False)
        if group.rank + 1 < group.size:
            group.send(np.ones(1), group.rank + 1)
        task.wait()


def calls_take_effect_in_order(group):
    x = xp.ones(20_000)
    group.all_reduce(x, wait=False)
    gathering = group.all_gather_v(x, wait=False)
    group.all_reduce(x)
    assert {*to_host(xp.concatenate(gathering.wait())).tolist()} == {group.size}


def unread_messages_are_in_nobodys_way(group):
    others = [rank for rank in range(group.size) if rank != group.rank]
    sends = [group.send(np.full(10**6, group.rank), rank, wait=False) for rank in others]
    assert len(group.all_gather_v(xp.ones(20_000))) == group.size
    for rank in others:
        assert group.recv(np.empty(10**6, int), rank)[-1] == rank
    for send in sends:
        send.wait()


def results_may_overwrite_the_blocks(group):
    blocks = [xp.full(20_000, 10 * group.rank + peer) for peer in range(group.size)]
    result = group.all_to_all_v(blocks, out=blocks[::-1])
    for peer, block in enumerate(result):
        assert {*to_host(block).tolist()} == {10 * peer + group.rank}


def a_gpu_group_also_takes_host_arrays(group):
    for kind in KINDS:
        result = call(group, kind, [np.ones(2)] * group.size, 0)
        assert result is None or type(result[0]) in (np.ndarray, np.float64)


def objects_go_only_where_they_are_needed(group):
    values = [{"for": rank, "text": "x" * 10**5 * rank} for rank in range(group.size)]
    is_root = group.rank == 1
    mine = group.scatter_object(values if is_root else None, 1, wait=False).wait()
    assert mine == values[group.rank]
    assert group.gather_object(mine, 1) == (values if is_root else None)
    with pytest.raises(TypeError if is_root else oarlock.CollectiveMismatch, match="cannot pickle"):
        group.scatter_object([sys.stdin] * group.size, 1)
    gather = group.gather_object if is_root else group.gather_v
    with pytest.raises(oarlock.CollectiveMismatch, match=r"rank 1: gather_object\(dst=0\)"):
        gather(np.ones(1, np.uint8))


def tensors_give_tensors(group, library):
    for dtype in library.float32, library.bfloat16:
        blocks = [library.ones([group.rank, 2], dtype=dtype)] * group.size
        results = [*group.all_gather_v(blocks[0]), *group.all_to_all_v(blocks)]
        results.append(group.scatter_v(blocks, 1))
        assert all(type(each) is library.Tensor and each.dtype == dtype for each in results)
        lengths = [*range(group.size), *range(group.size), 1]
        values = [each.float().tolist() for each in results]
        assert values == [[[1, 1]] * length for length in lengths]


cases = int(sys.argv[2])
mistakes_are_reported_on_every_rank(world)
random_cases_match(world, cases)
random_cases_match(world.split(world.rank == 1, -world.rank), cases // 4)  # One group has one rank.
a_call_without_wait_waits_for_no_rank(world)
calls_take_effect_in_order(world)
unread_messages_are_in_nobodys_way(world)
results_may_overwrite_the_blocks(world)
a_gpu_group_also_takes_host_arrays(world)
objects_go_only_where_they_are_needed(world)
for name in sys.argv[3:]:
    tensors_give_tensors(world, importlib.import_module(name))
print("all matched on", world.backend)
