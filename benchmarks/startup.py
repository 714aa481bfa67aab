"""Time the start of a job, from the command line and from `spawn()`."""

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.harness import Run, run, show, take_turns
from benchmarks.launchers import MPIS, OARLOCK, PADDLE, TORCHRUN, Launcher


def time_for_empty_job(launcher: Launcher) -> float:
    job = run(launcher.command(2, "empty.py"))
    return 1000 * (job.ended - job.began)


def empty_job() -> None:
    samples = take_turns([OARLOCK, TORCHRUN, PADDLE, *MPIS], time_for_empty_job, rounds=9)
    show("An empty job of 2 ranks", "ms", samples, "at most 0.1x torchrun")


def compare_jobs(
    title: str,
    launchers: Sequence[Launcher],
    target: str,
    *,
    ranks: int = 2,
    rounds: int = 7,
    oarlock_flags: str = "",
) -> None:
    """Time a job of one all-reduce until that call has finished, and until the command returns.

    The `target` is for the first of those times.
    """

    def measure(launcher: Launcher) -> Run:
        flags = ""
        if launcher.name == OARLOCK.name:
            flags = oarlock_flags
        arguments = "first_all_reduce.py", launcher.library, ranks
        return run(launcher.command(ranks, *arguments, flags=flags))

    to_all_reduce, whole = {}, {}
    for launcher, jobs in take_turns(launchers, measure, rounds).items():
        to_all_reduce[launcher] = [1000 * (max(job.stamps) - job.began) for job in jobs]
        whole[launcher] = [1000 * (job.ended - job.began) for job in jobs]
    show(f"{title}: to the first all-reduce", "ms", to_all_reduce, target)
    show(f"{title}: the whole job", "ms", whole, "none")


def first_all_reduce() -> None:
    launchers = [OARLOCK, TORCHRUN, PADDLE, *MPIS]
    compare_jobs("2 ranks", launchers, "at most 1.8x the fastest MPI", rounds=9)


def as_mpirun() -> None:
    """Time one mpi4py script under oarlock and under the launcher of the MPI that it uses."""
    for mpi in MPIS:
        python = mpi.python("")[0]
        ours = replace(OARLOCK, command_line=f"{OARLOCK.command_line} {python}", library="mpi")
        target = "at most 150 ms more than its own launcher"
        compare_jobs(f"2 ranks of {mpi.name}", [ours, mpi], target)


def spawn() -> None:
    """Time `oarlock.spawn` against `torch.multiprocessing.spawn`."""

    def measure(launcher: Launcher) -> float:
        start, end = sorted(run(launcher.python("spawn_numpy.py", launcher.library)).stamps)
        return 1000 * (end - start)

    samples = take_turns([OARLOCK, replace(TORCHRUN, name="torch.mp")], measure, rounds=5)
    title = "One call of spawn, for a NumPy function on 2 ranks"
    show(title, "ms", samples, "at most 0.15x torch.multiprocessing.spawn")
