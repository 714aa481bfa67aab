"""Time how long a launcher takes to exit after one of its ranks has crashed."""

from functools import partial

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import MPIS, OARLOCK, OPEN_MPI, TORCHRUN, Launcher


def time_to_exit(how: str, launcher: Launcher) -> float:
    """Return the milliseconds from the crash to the launcher's exit. `how` is raise or kill."""
    job = run(launcher.command(2, "crash.py", launcher.library, how), fails=True)
    return 1000 * (job.ended - max(job.stamps))


def crash_to_exit() -> None:
    cases = [
        # MPICH and Intel MPI are left out here, because the other rank would wait for ever.
        ("raise", "a plain script raises while its peer sleeps", [TORCHRUN, OPEN_MPI]),
        ("kill", "a rank is killed while its peer is in a barrier", [TORCHRUN, *MPIS]),
    ]
    for how, description, others in cases:
        samples = take_turns([OARLOCK, *others], partial(time_to_exit, how), rounds=7)
        title = f"From crash to the launcher's exit: {description}"
        show(title, "ms", samples, "at most 0.25x Open MPI's mpirun")
