"""Time the start of a job, from the command line and from `spawn()`."""

from dataclasses import replace
from functools import partial

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import MPIS, OARLOCK, PADDLE, TORCHRUN, Launcher


def time_for_empty_job(launcher: Launcher) -> float:
    job = run(launcher.command(2, "empty.py"))
    return 1000 * (job.ended - job.began)


def empty_job() -> None:
    samples = take_turns([OARLOCK, TORCHRUN, PADDLE, *MPIS], time_for_empty_job, rounds=9)
    show("An empty job of 2 ranks", "ms", samples, "at most 0.1x torchrun")


def time_to_all_reduce(launcher: Launcher, ranks: int, oarlock_flags: str = "") -> float:
    """Return the milliseconds from the command until all ranks have finished an all-reduce."""
    flags = ""
    if launcher.name == OARLOCK.name:
        flags = oarlock_flags
    job = run(launcher.command(ranks, "first_all_reduce.py", launcher.library, ranks, flags=flags))
    return 1000 * (max(job.stamps) - job.began)


def first_all_reduce() -> None:
    measure = partial(time_to_all_reduce, ranks=2)
    samples = take_turns([OARLOCK, TORCHRUN, PADDLE, *MPIS], measure, rounds=9)
    title = "From the command to the first all-reduce, 2 ranks"
    show(title, "ms", samples, "at most 1.8x the fastest MPI")


def as_mpirun() -> None:
    """Time one mpi4py script under oarlock and under the launcher of the MPI that it uses."""
    measure = partial(time_to_all_reduce, ranks=2)
    for mpi in MPIS:
        python = mpi.python("")[0]
        ours = replace(OARLOCK, command_line=f"{OARLOCK.command_line} {python}", library="mpi")
        samples = take_turns([ours, mpi], measure, rounds=7)
        title = f"From the command to the first all-reduce of {mpi.name}, 2 ranks"
        show(title, "ms", samples, "at most 150 ms more than its own launcher")


def spawn() -> None:
    """Time `oarlock.spawn` against `torch.multiprocessing.spawn`."""

    def measure(launcher: Launcher) -> float:
        start, end = sorted(run(launcher.python("spawn_numpy.py", launcher.library)).stamps)
        return 1000 * (end - start)

    samples = take_turns([OARLOCK, replace(TORCHRUN, name="torch.mp")], measure, rounds=5)
    title = "One call of spawn, for a NumPy function on 2 ranks"
    show(title, "ms", samples, "at most 0.15x torch.multiprocessing.spawn")
