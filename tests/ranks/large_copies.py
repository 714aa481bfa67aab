"""large_copies.py MIB: checks every collective on `shm` at the edges of its pieces and copy loops.

The arrays start at many places in a page, and have guard bytes around them. The last round gives
each rank's arrays about MIB mebibytes, at which results may be written past the cache.
"""

import sys

import numpy as np

import oarlock

group = oarlock.init("shm")
rank, size = group.rank, group.size
own = np.random.default_rng(rank)
GUARD, PAGE = 0xA5, 4096
# A period that is prime shows any piece that lands in the wrong place.
PATTERN = np.random.default_rng(99).integers(0, 256, 65521, "uint8")


def values(sender, length):
    return np.resize(PATTERN * np.uint8(2 * sender + 1), length)


def guarded(content):
    """Return a copy of the array, and a function that checks the bytes on both sides of it."""
    memory = np.full(content.size + 3 * PAGE, GUARD, "uint8")
    # NumPy puts a large array 16 bytes into a page.
    offset = own.choice([16, 16, 16, 0, 32, 2048 + 16, own.integers(PAGE)])
    start = PAGE + (offset - memory.ctypes.data) % PAGE
    array = memory[start : start + content.size].reshape(content.shape)
    array[...] = content

    def check():
        assert (memory[:start] == GUARD).all()
        assert (memory[start + content.size :] == GUARD).all()

    return array, check


def check_call(kind, source, wanted, **options):
    x, check_x = guarded(source)
    if kind in ("all_reduce", "reduce", "broadcast"):
        assert np.array_equal(getattr(group, kind)(x, **options), wanted), (kind, x.size)
    elif wanted is None:
        assert getattr(group, kind)(x, **options) is None
    else:
        out, check_out = guarded(~wanted)
        getattr(group, kind)(x, out=out, **options)
        assert np.array_equal(out, wanted), (kind, x.size)
        assert np.array_equal(x, source), (kind, x.size)
        check_out()
    check_x()


def check_all(block):
    root = block % size
    wholes = np.stack([values(sender, size * block) for sender in range(size)])
    total = wholes.sum(axis=0, dtype="uint8")
    mine = slice(rank * block, (rank + 1) * block)
    check_call("all_reduce", wholes[rank], total)
    check_call("reduce", wholes[rank], total if rank == root else wholes[rank], dst=root)
    check_call("broadcast", wholes[rank], wholes[root], src=root)
    check_call("reduce_scatter", wholes[rank], total[mine])
    check_call("all_to_all", wholes[rank], wholes[:, mine].ravel())
    check_call("scatter", wholes[rank], wholes[root, mine], src=root)
    blocks = wholes[:, :block]
    check_call("all_gather", blocks[rank], blocks)
    check_call("gather", blocks[rank], blocks if rank == root else None, dst=root)
    table, check_table = guarded(~blocks)
    table[rank] = blocks[rank]
    assert np.array_equal(group.all_gather(table[rank], out=table), blocks), block
    check_table()


for edge in 2 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20:
    for extra in -1, 0, 1, 2048 + 63:
        check_all(edge + extra)
for extra in 0, 67:
    check_all((int(sys.argv[1]) << 20) // size + extra)
print("all correct")
