"""collectives.py BACKEND [CASES [SEED]]: the suite that holds every backend to NumPy's answers.

It ends by printing a digest of all results of all_reduce, to compare ranks, runs and backends by.
"""

import array
import ctypes
import hashlib
import math
import os
import sys
import warnings

import numpy as np
from cases import (
    BFLOAT16,
    LAYOUTS,
    OPAQUE,
    OPS,
    UFUNCS,
    assert_same,
    draw_shape,
    draw_values,
    gpu_layouts,
    has_bfloat16,
    pick,
    reduced,
    rounds,
)

import oarlock

DEFAULTS = "auto", 600, 0
given = sys.argv[1:]
backend, count, seed = *given, *DEFAULTS[len(given) :]
# HOSTS=0,0,1 has the ranks behave as if they were on those hosts.
if "HOSTS" in os.environ:
    os.environ["GROUP_RANK"] = os.environ["HOSTS"].split(",")[int(os.environ["RANK"])]
world = oarlock.init(backend)
HOSTS = world.all_gather_object(os.environ.get("GROUP_RANK"))
ON_GPU = world.backend == "nccl"
if ON_GPU:
    import cupy
digest = hashlib.sha256()
warnings.simplefilter("ignore", RuntimeWarning)

REDUCING = "all_reduce", "reduce", "reduce_scatter"
SPLITTING = "reduce_scatter", "scatter", "all_to_all"
IN_PLACE = "all_reduce", "reduce", "broadcast"
KINDS = sorted({*REDUCING, *SPLITTING, *IN_PLACE, "all_gather", "gather", "send"})


def answer(group, kind, everyones, op, root):
    """Return what a call must give on this rank. `everyones` has a row for each rank's input."""

    def block(whole):
        return np.split(whole, group.size)[group.rank]

    if kind == "all_reduce":
        hosts = {}
        if group.backend == "shm+tcp":
            for rank, member in enumerate(group.ranks):
                hosts.setdefault(HOSTS[member], []).append(rank)
        return reduced(everyones, op, list(hosts.values()))
    if kind == "reduce" and group.rank != root:
        return everyones[group.rank]
    if kind == "gather" and group.rank != root:
        return None
    return {
        "reduce": lambda: reduced(everyones, op),
        "broadcast": lambda: everyones[root, ...],
        "all_gather": lambda: everyones,
        "gather": lambda: everyones,
        "reduce_scatter": lambda: block(reduced(everyones, op)),
        "scatter": lambda: block(everyones[root]),
        "all_to_all": lambda: np.concatenate([block(theirs) for theirs in everyones]),
        "send": lambda: everyones[(group.rank - root) % group.size, ...],
    }[kind]()


def start(group, kind, everyones, op, root, own, on_gpu):
    """Make a call, and return a function that checks its result.

    `own` is a random generator for the choices that the ranks need not agree on. For a send, `root`
    is the distance to the receiver.
    """
    wanted = answer(group, kind, everyones, op, root)
    mine = everyones[group.rank, ...]

    def laid_out(values):
        layouts = LAYOUTS
        if on_gpu:
            layouts = gpu_layouts(cupy)
        if own.random() < 0.4:
            return pick(own, layouts.values())(values)
        return layouts["plain"](values)

    def on_host(array):
        if on_gpu:
            return array.get()
        return array

    x = laid_out(mine)
    wait = bool(own.random() < 0.7)
    options = {}
    sending = None
    if kind in REDUCING:
        options["op"] = op
    if kind in ("reduce", "gather"):
        options["dst"] = root
    if kind in ("broadcast", "scatter"):
        options["src"] = root
    if kind not in IN_PLACE and wanted is not None and (kind == "send" or own.random() < 0.5):
        options["out"] = laid_out(np.zeros_like(wanted))
    if kind == "send":
        sending = group.send(x, (group.rank + root) % group.size, wait=False)
        returned = group.recv(options["out"], (group.rank - root) % group.size, wait=wait)
    else:
        returned = getattr(group, kind)(x, **options, wait=wait)

    def check():
        result = returned
        if not wait:
            result = returned.wait()
        assert not sending or sending.wait() is None
        if wanted is None:
            assert result is None
        else:
            assert_same(on_host(result), wanted, op, ranks_in_any_order(group, on_gpu))
            assert result is options.get("out", result)
        if kind in IN_PLACE:
            assert result is x
        else:
            assert_same(on_host(x), mine)
        if kind == "all_reduce" and group is world:
            bits = np.array(on_host(result), wanted.dtype)
            if any_order(on_gpu):  # These libraries also choose which NaN wins.
                bits = bits[bits == bits]
            digest.update(bits.tobytes())

    return check


def any_order(on_gpu):
    """NCCL and the MPIs do not combine floats in the order of the ranks."""
    return on_gpu or world.backend == "mpi"


def ranks_in_any_order(group, on_gpu):
    """Return how many ranks' rounding a result may differ by."""
    if any_order(on_gpu):
        return group.size
    return 0


def goes_on_gpu(dtype):
    return ON_GPU and dtype in OPS and (dtype != BFLOAT16 or has_bfloat16(cupy))


def random_case(number, groups):
    """Return a title for a failure, and the arguments of `start`."""
    shared = np.random.default_rng([int(seed), number])
    own = np.random.default_rng([int(seed), number, world.rank])
    group = pick(shared, groups)
    kind = pick(shared, [*KINDS, "all_reduce", "all_reduce"])
    if kind in REDUCING:
        dtype = pick(shared, OPS)
        op = pick(shared, OPS[dtype])
    else:
        dtype = pick(shared, [*OPS, *OPAQUE])
        op = None
    shape = draw_shape(shared, dtype)
    if kind in SPLITTING:
        rows, *rest = shape or (1,)
        shape = (math.ceil(rows / group.size) * group.size, *rest)
    on_gpu = shared.random() < 0.8 and goes_on_gpu(dtype)
    everyones = draw_values(
        shared, dtype, (group.size, *shape), not (any_order(on_gpu) and rounds(dtype, op))
    )
    root = int(shared.integers(group.size))
    title = f"case {number}: {kind} {dtype}{shape} {op} {root} in {group}"
    return title, (group, kind, everyones, op, root, own, on_gpu)


def random_cases():
    backwards = world.subgroup(reversed(range(world.size)))
    assert (backwards.rank, backwards.ranks) == (world.size - 1 - world.rank, world.ranks[::-1])
    alternate = world.split(world.rank % 2)
    assert alternate.ranks == world.ranks[world.rank % 2 :: 2]
    checks = []
    for number in range(int(count)):
        title, case = random_case(number, [world, world, world, backwards, alternate])
        checks.append((title, start(*case)))
        # The checks lag behind, so that several calls are in progress at once.
        while checks and (len(checks) > 4 or number == int(count) - 1):
            title, check = checks.pop(0)
            try:
                check()
            except AssertionError as error:
                raise AssertionError(title) from error


def every_reduction():
    random = np.random.default_rng(1)

    def check(everyones, op, on_gpu):
        start(world, "all_reduce", everyones, op, 0, random, on_gpu)()

    for dtype, ops in OPS.items():
        for op in ops:
            for length in 5, 9_001:  # Even as bytes, the second is reduced in shares.
                extremes = not (any_order(goes_on_gpu(dtype)) and rounds(dtype, op))
                check(
                    draw_values(random, dtype, (world.size, length), extremes),
                    op,
                    goes_on_gpu(dtype),
                )
    for dtype in np.float16, BFLOAT16:
        every_half = np.arange(65536, dtype="uint16").view(dtype)
        for op in UFUNCS:
            everyones = np.stack([np.roll(every_half, 1237 * rank) for rank in range(world.size)])
            check(everyones, op, goes_on_gpu(np.dtype(dtype)) and op in ("max", "min"))


def shared_arrays():
    random = np.random.default_rng(2)
    for number in range(20):
        dtype = pick(random, OPS)
        op = pick(random, OPS[dtype])
        shape = draw_shape(random, dtype)
        everyones = draw_values(
            random, dtype, (world.size, *shape), not (any_order(False) and rounds(dtype, op))
        )
        row = 0
        if number % 2:  # The ranks' arrays are then at different offsets.
            row = world.rank
        x = world.empty((world.size + 1, *shape), dtype)[row, ...]
        if number % 5 == world.rank:  # One rank brings a plain array.
            x = np.empty_like(x)
        x[...] = everyones[world.rank]
        wanted = answer(world, "all_reduce", everyones, op, 0)
        assert_same(world.all_reduce(x, op), wanted, op, ranks_in_any_order(world, False))


def objects():
    for lengths in [0], [480, 490, 500], [3, 20_000], [1, 700, 300_000]:
        wanted = [{rank: "x" * lengths[rank % len(lengths)]} for rank in range(world.size)]
        assert world.all_gather_object(wanted[world.rank]) == wanted
        tasks = [world.broadcast_object(wanted[world.rank], src, wait=False) for src in world.ranks]
        assert [task.wait() for task in tasks] == wanted
    rank = world.rank
    assert world.broadcast_object(lambda: rank, world.size - 1)() == world.size - 1


def other_buffers():
    assert world.all_reduce(array.array("d", [1.5]), "sum")[0] == 1.5 * world.size
    assert world.all_reduce((ctypes.c_int * 1)(world.rank), "max")[0] == world.size - 1
    assert world.broadcast(x=bytearray([world.rank + 7]), src=np.int64(0)) == bytes([7])
    assert world.all_gather(b"ab").tolist() == [[97, 98]] * world.size
    assert world.all_gather(np.float32(world.rank)).tolist() == list(world.ranks)
    source = None
    if world.rank == 0:
        source = np.arange(world.size)
    assert world.scatter(source) == [world.rank]


def some_fields():
    records = np.full(3, world.rank, [("a", "i4"), ("b", "i4"), ("c", "i4")])
    world.broadcast(records[["a", "c"]])
    assert records.tolist() == [(0, world.rank, 0)] * 3


def overlapping_arguments():
    for length in 2, 100_000:
        table = np.repeat(np.arange(world.size) + world.rank * 100, length).reshape(world.size, -1)
        world.all_to_all(table, out=table)
        assert (np.arange(world.size) * 100 + world.rank == table.T).all()
        world.all_gather(table[world.rank], out=table)
        assert (np.arange(world.size) * 101 == table.T).all()
        for row in world.rank, 0:  # A rank's own row stays where it is, and another is copied.
            table[...] = -1
            table[row] = world.rank
            world.all_gather(table[row], out=table, wait=False).wait()
            assert (np.arange(world.size) == table.T).all()


def back_to_back():
    for step in range(1000):  # A rank that ran ahead would show here.
        assert world.all_reduce(np.full(1 + step % 40, step + world.rank), "min")[-1] == step
    chained = np.ones(20)[::2]  # Each call must read what the one before it wrote.
    tasks = [world.all_reduce(chained, wait=False) for _ in range(5)]
    assert (world.all_reduce(chained) == world.size**6).all()
    assert all(task.done() for task in tasks)


random_cases()
every_reduction()
shared_arrays()
objects()
other_buffers()
some_fields()
overlapping_arguments()
back_to_back()
print("all correct on", world.backend, digest.hexdigest())
