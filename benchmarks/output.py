"""Measure how fast a launcher forwards the output of its ranks."""

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import MPIS, OARLOCK, Launcher

MEGABYTES_PER_RANK = 50


def megabytes_per_second(launcher: Launcher) -> float:
    job = run(launcher.command(2, "chatter.py", MEGABYTES_PER_RANK))
    megabytes = 2 * MEGABYTES_PER_RANK
    if job.output_bytes < 1e6 * megabytes:
        raise RuntimeError(f"{launcher.name} lost output")
    return megabytes / (job.ended - min(job.stamps))


def forwarding() -> None:
    samples = take_turns([OARLOCK, *MPIS], megabytes_per_second, rounds=5)
    title = "Output of 2 ranks in 100-byte lines, into a pipe; only oarlock tags them"
    show(title, "MB/s", samples, "at least 3x Open MPI's mpirun")
