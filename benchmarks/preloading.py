"""Time whole jobs, starts and restarts with `--preload`."""

from functools import partial

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import MPIS, OARLOCK, OARLOCK_WITH_TORCH, TORCHRUN, Launcher
from benchmarks.startup import compare_jobs


def time_for_whole_job(launcher: Launcher) -> float:
    """Return the milliseconds from the command's start to its return, the ranks' exit included."""
    flags = ""
    if launcher is OARLOCK_WITH_TORCH:
        flags = "--preload torch"
    job = run(launcher.command(8, "first_all_reduce.py", "torch", 8, flags=flags))
    return 1000 * (job.ended - job.began)


def preloaded_torch() -> None:
    samples = take_turns([OARLOCK_WITH_TORCH, TORCHRUN], time_for_whole_job, rounds=3)
    title = "A whole job of one all-reduce on Gloo, 8 PyTorch ranks, oarlock with --preload torch"
    show(title, "ms", samples, "at most 0.2x torchrun")


def preloaded_numpy() -> None:
    title = "8 NumPy ranks, oarlock with --preload numpy"
    target = "at most 0.6x the fastest MPI"
    compare_jobs(title, [OARLOCK, *MPIS], target, ranks=8, oarlock_flags="--preload numpy")


def time_to_restart(how: str, launcher: Launcher) -> float:
    """Return the milliseconds from a rank's failure until both new ranks have imported torch."""
    flags = "--max-restarts 1"
    if launcher is OARLOCK_WITH_TORCH:
        flags += " --preload torch"
    stamps = run(launcher.command(2, "restart.py", how, flags=flags)).stamps
    return 1000 * (max(stamps) - min(stamps))


def restart() -> None:
    for how in "raises", "is killed":
        measure = partial(time_to_restart, how)
        samples = take_turns([OARLOCK_WITH_TORCH, TORCHRUN], measure, rounds=5)
        title = f"From when a rank {how} until both have imported torch again, with --preload torch"
        show(title, "ms", samples, "at most 0.1x torchrun")
