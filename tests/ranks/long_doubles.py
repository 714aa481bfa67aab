"""long_doubles.py [MACHINE]: two ranks on different processors must refuse to share long doubles.

With MACHINE, rank 1 only pretends to be on such a processor.
"""

import os
import sys

import numpy as np

import oarlock

rank = int(os.environ["RANK"])
if rank and sys.argv[1:]:
    pretended = os.uname_result([*os.uname()[:-1], sys.argv[1]])
    os.uname = lambda: pretended


def refusal(call, *arguments):
    try:
        call(*arguments)
    except oarlock.CollectiveMismatch as error:
        return str(error)
    raise AssertionError(f"{call} was not refused")


for group in map(oarlock.init, ["shm", "tcp"]):
    machines = group.all_gather_object(os.uname().machine)
    for dtype in np.longdouble, np.clongdouble, [("a", "i4"), ("b", [("c", np.longdouble, 2)])]:
        x = np.zeros(2, dtype)
        for call in group.broadcast, group.all_gather, group.all_gather_v:
            error = refusal(call, x)
            assert all(f"{machine} {x.dtype}[" in error for machine in machines), error
        for room in x, None:
            if rank:
                group.send(x, 0)
            else:
                assert f"send({machines[1]} {x.dtype}[2]" in refusal(group.recv, room, 1)
    assert group.all_reduce(np.ones(1)) == 2
    if rank:
        group.scatter_v([x, x], 1)
    else:
        assert f"send({machines[1]} " in refusal(group.scatter_v, None, 1)
    oarlock.Store().barrier()
print("all refused")
