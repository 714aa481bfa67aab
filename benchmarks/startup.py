from functools import partial

from benchmarks.launchers import MPIS, OARLOCK, PADDLE, TORCHRUN, Launcher
from benchmarks.race import race, run, show


def empty_job() -> None:
    def measure(launcher: Launcher) -> float:
        result = run(launcher.command(2, "empty.py"))
        return 1000 * (result.ended - result.began)

    samples = race([OARLOCK, TORCHRUN, PADDLE, *MPIS], measure, rounds=9)
    show("An empty job of 2 ranks", "ms", samples, "at most 0.1x torchrun")


def time_to_all_reduce(ranks: int, flags: str, launcher: Launcher) -> float:
    """`flags` are for oarlock alone."""
    flags = flags if launcher.name == OARLOCK.name else ""
    result = run(
        launcher.command(ranks, "first_all_reduce.py", launcher.family, ranks, flags=flags)
    )
    return 1000 * (max(result.stamps) - result.began)


def first_all_reduce() -> None:
    samples = race([OARLOCK, TORCHRUN, PADDLE, *MPIS], partial(time_to_all_reduce, 2, ""), rounds=9)
    title = "From the command to the first all-reduce, 2 ranks"
    show(title, "ms", samples, "at most 1.8x the fastest MPI")
