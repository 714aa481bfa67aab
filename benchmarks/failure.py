from functools import partial

from benchmarks.launchers import MPIS, OARLOCK, TORCHRUN, Launcher
from benchmarks.race import race, run, show


def crash_to_exit() -> None:
    def measure(how: str, launcher: Launcher) -> float:
        result = run(launcher.command(2, "crash.py", launcher.family, how), fails=True)
        return 1000 * (result.ended - max(result.stamps))

    # MPICH and Intel MPI are left out where a rank raises: its peer would wait for ever.
    for how, title, peers in (
        ("raise", "a plain script raises while its peer sleeps", [TORCHRUN, MPIS[0]]),
        ("kill", "a rank is killed while its peer is in a barrier", [TORCHRUN, *MPIS]),
    ):
        samples = race([OARLOCK, *peers], partial(measure, how), rounds=7)
        show(
            f"From crash to the launcher's exit: {title}",
            "ms",
            samples,
            "at most 0.25x Open MPI's mpirun",
        )
