"""--preload and spawn()."""

from dataclasses import replace
from functools import partial

from benchmarks.launchers import MPIS, OARLOCK, OARLOCK_WITH_TORCH, TORCHRUN, Launcher
from benchmarks.race import race, run, show
from benchmarks.startup import time_to_all_reduce


def preloaded_torch() -> None:
    measure = partial(time_to_all_reduce, 8, "--preload torch")
    samples = race([OARLOCK_WITH_TORCH, TORCHRUN], measure, rounds=3)
    title = "To the first all-reduce on Gloo, 8 PyTorch ranks, oarlock with --preload torch"
    show(title, "ms", samples, "at most 0.2x torchrun")


def preloaded_numpy() -> None:
    samples = race([OARLOCK, *MPIS], partial(time_to_all_reduce, 8, "--preload numpy"), rounds=7)
    title = "To the first all-reduce, 8 NumPy ranks, oarlock with --preload numpy"
    show(title, "ms", samples, "at most 0.6x the fastest MPI")


def restart() -> None:
    def measure(how: str, launcher: Launcher) -> float:
        flags = "--max-restarts 1" + " --preload torch" * (launcher is OARLOCK_WITH_TORCH)
        stamps = run(launcher.command(2, "restart.py", how, flags=flags)).stamps
        return 1000 * (max(stamps) - min(stamps))

    for how in "raises", "is killed":
        samples = race([OARLOCK_WITH_TORCH, TORCHRUN], partial(measure, how), rounds=5)
        title = f"From when a rank {how} until both have imported torch again, with --preload torch"
        show(title, "ms", samples, "at most 0.1x torchrun")


def spawn() -> None:
    def measure(launcher: Launcher) -> float:
        start, end = sorted(run(launcher.python("spawn_numpy.py", launcher.family)).stamps)
        return 1000 * (end - start)

    samples = race([OARLOCK, replace(TORCHRUN, name="torch.mp")], measure, rounds=5)
    title = "One call of spawn, for a NumPy function on 2 ranks"
    show(title, "ms", samples, "at most 0.15x torch.multiprocessing.spawn")
