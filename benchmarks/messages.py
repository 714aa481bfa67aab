"""Time `send` and `recv` against the MPIs. All are called from Python."""

from benchmarks.collectives import (
    OARLOCK_TCP,
    OPEN_MPI_TCP,
    SIZES,
    measure,
    measure_in_pairs,
    show_pairs,
    show_table,
)
from benchmarks.launchers import MPIS, OARLOCK, OPEN_MPI

PROGRAM = "messages.py"  # It describes the patterns.


def ping_pong() -> None:
    patterns = ["echo", "fixed"]
    for pattern, pairs in measure_in_pairs(OARLOCK, MPIS, patterns, SIZES, PROGRAM).items():
        target = "at most 1x at each size, and 0.7x in the mean"
        show_pairs(f"Ping-pong, {pattern} (target: {target})", SIZES, pairs)
    patterns = ["any source", "object"]
    for pattern, pairs in measure_in_pairs(OARLOCK, [OPEN_MPI], patterns, [8], PROGRAM).items():
        show_pairs(f"Ping-pong, {pattern}", [8], pairs)
    sizes = SIZES[:-1:2]
    times = measure([OARLOCK_TCP, OPEN_MPI_TCP], ["echo"], sizes, program=PROGRAM)["echo"]
    show_table("Ping-pong over TCP", sizes, times, {OARLOCK_TCP.name: [OPEN_MPI_TCP.name]})
