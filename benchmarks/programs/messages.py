"""Time a ping-pong of float32 arrays between two ranks.

Usage: messages.py LIBRARY PATTERNS SIZES

LIBRARY is oarlock, oarlock-tcp or mpi. PATTERNS and SIZES (in bytes) are lists with commas. For
each pattern, the result lists the microseconds of one message, or half a round trip, at each size.

In the pattern `echo`, each rank sends back the array that it has received. In `fixed`, it sends an
array that never changes and receives into another, so the data may stay in the receiver's cache.
"""

import json
import os
import statistics
import sys
import timeit

import numpy as np

library, _, variant = sys.argv[1].partition("-")
if library == "oarlock":
    import oarlock

    if variant == "tcp":  # Ranks that know they share a host would use a Unix socket.
        os.environ["GROUP_RANK"] = os.environ["RANK"]
    group = oarlock.init(variant or "shm")
    rank = group.rank
    agree = group.broadcast_object
    SEND, RECV = "group.send(x, other)", "group.recv(y, other)"
else:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank = world.rank
    agree = world.bcast
    SEND, RECV = "world.Send(x, other)", "world.Recv(y, other)"
other = 1 - rank


def microseconds_per_message(pattern, length):
    x = y = np.ones(length, np.float32)
    if pattern == "fixed":
        y = np.ones(length, np.float32)
    statement = f"{SEND}; {RECV}"
    if rank == 1:
        statement = f"{RECV}; {SEND}"
    timer = timeit.Timer(statement, globals=globals() | {"x": x, "y": y})
    timer.timeit(2)  # These round trips warm up.
    count = agree(max(1, min(int(0.01 / timer.timeit(1)), 5000)))  # A sample takes about 10 ms.
    return 1e6 * statistics.median(timer.timeit(count) / count / 2 for _ in range(5))


results = {
    pattern: [microseconds_per_message(pattern, int(size) // 4) for size in sys.argv[3].split(",")]
    for pattern in sys.argv[2].split(",")
}
if rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
