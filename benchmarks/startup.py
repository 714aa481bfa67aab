from benchmarks.launchers import MPIS, OARLOCK, PADDLE, TORCHRUN, Launcher
from benchmarks.race import race, run, show


def empty_job() -> None:
    def measure(launcher: Launcher) -> float:
        result = run(launcher.command(2, "empty.py"))
        return 1000 * (result.ended - result.began)

    samples = race([OARLOCK, TORCHRUN, PADDLE, *MPIS], measure, rounds=9)
    show("An empty job of 2 ranks", "ms", samples, "at most 0.1x torchrun")


def first_all_reduce() -> None:
    def measure(launcher: Launcher) -> float:
        result = run(launcher.command(2, "first_all_reduce.py", launcher.family))
        return 1000 * (max(result.stamps) - result.began)

    samples = race([OARLOCK, TORCHRUN, PADDLE, *MPIS], measure, rounds=9)
    show(
        "From the command to the first all-reduce, 2 ranks",
        "ms",
        samples,
        "at most 1.8x the fastest MPI",
    )
