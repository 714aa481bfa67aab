"""Time a ping-pong of float32 arrays between two ranks.

Usage: messages.py LIBRARIES PATTERNS SIZES

All three are lists with commas. A library is oarlock, oarlock-tcp or mpi, and the sizes are in
bytes. mpi may follow one of oarlock's, and the two then take turns. For each library and pattern,
the result lists the microseconds of one message, or half a round trip, at each size.

In the pattern `echo`, each rank sends back the array that it has received. In `fixed`, it sends an
array that never changes and receives into another, so the data may stay in the receiver's cache.
`any source` and `object` are like `echo`, but name no sender or pickle a small tuple.
"""

import json
import math
import os
import statistics
import sys
import timeit

import numpy as np

SAMPLE_SECONDS = 0.004  # A sample takes about this long, unless one round trip takes longer.

libraries = sys.argv[1].split(",")
patterns = sys.argv[2].split(",")
sizes_in_bytes = [int(text) for text in sys.argv[3].split(",")]

STATEMENTS = {}  # a send and a receive, by library and pattern
if libraries[0].startswith("oarlock"):
    import oarlock

    variant = libraries[0].partition("-")[2]
    if variant == "tcp":  # Ranks that know they share a host would use a Unix socket.
        os.environ["GROUP_RANK"] = os.environ["RANK"]
    group = oarlock.init(variant or "shm")
    rank = group.rank
    agree = group.broadcast_object
    STATEMENTS[libraries[0]] = {
        "echo": ("group.send(x, other)", "group.recv(x, other)"),
        "fixed": ("group.send(x, other)", "group.recv(y, other)"),
        "any source": ("group.send(x, other)", "group.recv(x)"),
        "object": ("group.send_object((1, 'a'), other)", "group.recv_object(other)"),
    }
if "mpi" in libraries:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank = world.rank
    agree = world.bcast
    FLOAT = MPI.FLOAT  # mpi4py is faster on small arrays if it is told their type.
    STATEMENTS["mpi"] = {
        "echo": ("world.Send((x, FLOAT), other)", "world.Recv((x, FLOAT), other)"),
        "fixed": ("world.Send((x, FLOAT), other)", "world.Recv((y, FLOAT), other)"),
        "any source": ("world.Send((x, FLOAT), other)", "world.Recv((x, FLOAT))"),
        "object": ("world.send((1, 'a'), other)", "world.recv(source=other)"),
    }
other = 1 - rank


def round_trip(send, receive):
    if rank == 0:
        return f"{send}; {receive}"
    return f"{receive}; {send}"


def microseconds_per_message(pattern, length):
    """Time the libraries in turns, with arrays of `length` floats. Return a dict of the times."""
    arrays = {"x": np.ones(length, np.float32), "y": np.empty(length, np.float32)}
    timers, counts = {}, {}
    for library in libraries:
        statement = round_trip(*STATEMENTS[library][pattern])
        timers[library] = timer = timeit.Timer(statement, globals=globals() | arrays)
        timer.timeit(1)  # This round trip warms up.
        counts[library] = agree(math.ceil(SAMPLE_SECONDS / timer.timeit(1)))
    samples = {library: [] for library in libraries}
    for _ in range(3):
        for library, count in counts.items():
            if count > 1:  # The library before has left the caches in its own state.
                timers[library].timeit(math.ceil(count / 4))
            samples[library].append(1e6 * timers[library].timeit(count) / count / 2)
    return {library: statistics.median(samples[library]) for library in libraries}


results = {library: {pattern: [] for pattern in patterns} for library in libraries}
for pattern in patterns:
    for size in sizes_in_bytes:
        for library, time in microseconds_per_message(pattern, size // 4).items():
            results[library][pattern].append(time)
if rank == 0:
    with open("result", "w") as file:
        json.dump(results, file)
