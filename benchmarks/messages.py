"""Time `send` and `recv` against the MPIs. All are called from Python."""

import statistics
from collections.abc import Sequence

from benchmarks.collectives import MPI_NAMES, OARLOCK_TCP, OPEN_MPI_TCP, SIZES, Times, show_table
from benchmarks.harness import run, take_turns
from benchmarks.launchers import MPIS, OARLOCK, Launcher

# programs/messages.py describes these.
PATTERNS = {"echo": "sending back what came", "fixed": "sending an array that never changes"}


def measure(launchers: Sequence[Launcher], patterns: Sequence[str]) -> dict[str, Times]:
    """Return the times of one message in each pattern. Each time is the median of 3 runs."""

    def run_once(launcher: Launcher) -> dict[str, list[float]]:
        args = launcher.library, ",".join(patterns), ",".join(map(str, SIZES))
        return run(launcher.command(2, "messages.py", *args)).result

    times: dict[str, Times] = {pattern: {} for pattern in patterns}
    for launcher, results in take_turns(launchers, run_once, rounds=3).items():
        for pattern in patterns:
            samples_by_size = zip(*(result[pattern] for result in results), strict=True)
            times[pattern][launcher.name] = [statistics.median(each) for each in samples_by_size]
    return times


def ping_pong() -> None:
    for pattern, times in measure([OARLOCK, *MPIS], list(PATTERNS)).items():
        title = f"Ping-pong, {PATTERNS[pattern]} (target: at most 1x, and 0.7x in the mean)"
        show_table(title, SIZES, times, {OARLOCK.name: MPI_NAMES})
    times = measure([OARLOCK_TCP, OPEN_MPI_TCP], ["echo"])["echo"]
    show_table("Ping-pong over TCP", SIZES, times, {OARLOCK_TCP.name: [OPEN_MPI_TCP.name]})
