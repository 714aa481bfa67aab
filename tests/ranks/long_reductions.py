"""long_reductions.py BACKEND...: reduces every dtype at each length that takes a path of its own.

A long array repeats a short one, whose result is checked against NumPy's. The long result must
repeat the short one bit for bit, which is far quicker to check.
"""

import os
import sys
import warnings

import numpy as np
from cases import OPS, assert_same, draw_values, reduced

import oarlock

PERIOD = 1009  # A period that is prime shows any piece that lands in the wrong place.
# In bytes. On three ranks the first fits into a post of `shm`, and the second into a slot. The
# third is reduced in shares that outgrow the first cache, and the fourth in shares on `tcp` too.
# The last takes several chunks everywhere, and several pieces if it is widened to float32.
LENGTHS = 48, 4_000, 60_000, 150_000, 2_200_000

hosts = {}
if "HOSTS" in os.environ:  # HOSTS=0,0,1 has the ranks behave as if they were on those hosts.
    names = os.environ["HOSTS"].split(",")
    os.environ["GROUP_RANK"] = names[int(os.environ["RANK"])]
    for rank, name in enumerate(names):
        hosts.setdefault(name, []).append(rank)
warnings.simplefilter("ignore", RuntimeWarning)


def check(group, dtype, op):
    everyones = draw_values(np.random.default_rng(0), dtype, (group.size, PERIOD))
    mine = everyones[group.rank]
    by_host = group.all_reduce(mine.copy(), op)
    assert_same(by_host, reduced(everyones, op, list(hosts.values())), op)
    in_order = group.broadcast(group.reduce(mine.copy(), 0, op))
    assert_same(in_order, reduced(everyones, op), op)

    for length in LENGTHS:
        count = length // dtype.itemsize
        x = np.resize(mine, count)
        shared = group.empty(count, dtype)
        shared[...] = x
        for array in x.copy(), shared:
            assert group.all_reduce(array, op).tobytes() == np.resize(by_host, count).tobytes()
        wanted = np.resize(in_order, count)
        result = group.reduce(x.copy(), 1, op)
        assert group.rank != 1 or result.tobytes() == wanted.tobytes()
        even = count - count % group.size
        block = np.split(wanted[:even], group.size)[group.rank]
        assert group.reduce_scatter(x[:even], op).tobytes() == block.tobytes()


for group in map(oarlock.init, sys.argv[1:]):
    # The reducers of all operators are tried by collectives.py, so here they take turns.
    for turn, (dtype, ops) in enumerate(OPS.items()):
        check(group, dtype, ops[turn % len(ops)])
    print("all correct on", group.backend)
