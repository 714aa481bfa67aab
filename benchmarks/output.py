from benchmarks.launchers import MPIS, OARLOCK, Launcher
from benchmarks.race import race, run, show

MEGABYTES = 50  # from each rank


def forwarding() -> None:
    def measure(launcher: Launcher) -> float:
        result = run(launcher.command(2, "chatter.py", MEGABYTES))
        if result.output_bytes < 2e6 * MEGABYTES:
            raise RuntimeError(f"{launcher.name} lost output")
        return 2 * MEGABYTES / (result.ended - min(result.stamps))

    samples = race([OARLOCK, *MPIS], measure, rounds=5)
    title = "Output of 2 ranks in 100-byte lines, into a pipe; only oarlock tags them"
    show(title, "MB/s", samples, "at least 3x Open MPI's mpirun")
