"""Time `oarlock.recover`: one recovery, its cost in an unbroken job, and a job's useful work."""

import os
import statistics
from functools import partial

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import OARLOCK, OARLOCK_WITH_TORCH, TORCHRUN, Launcher

_RANKS = 4
_KILL_EVERY = 10
_CHECKPOINT_INTERVALS = 0.25, 1, 3  # seconds
_FLAGS = "--max-restarts 1000"
_WITH_TORCH = f"{_FLAGS} --preload torch"


def time_to_next_step(flags: str, launcher: Launcher) -> float:
    """Return the milliseconds from a kill until all ranks have finished another step."""
    if launcher is OARLOCK:
        command = launcher.command(_RANKS, "recovery_numpy.py", "kill", flags=flags)
    else:
        command = launcher.command(_RANKS, "recovery_torch.py", 2, 2, flags=flags)
    stamps = run(command).stamps
    return 1000 * (max(stamps) - min(stamps))


def one_recovery() -> None:
    cases = [
        ("NumPy", OARLOCK, _FLAGS, "at most 300"),
        ("NumPy, preloaded", OARLOCK, f"{_FLAGS} --preload numpy", "at most 300"),
        ("DDP on Gloo, preloaded", OARLOCK_WITH_TORCH, _WITH_TORCH, "at most 1,000"),
    ]
    for name, launcher, flags, target in cases:
        samples = take_turns([launcher], partial(time_to_next_step, flags), rounds=5)
        show(
            f"From a kill to the next finished step, {_RANKS} ranks, {name}", "ms", samples, target
        )

    # Two whole jobs differ by more than 1% from noise alone, so the added part is timed itself. A
    # rank for each core keeps the time of other ranks out of it.
    ranks = min(_RANKS, max(2, len(os.sched_getaffinity(0))))
    print(
        f"\nThe share of an unbroken job that `state.step += 1` takes, {ranks} ranks (target: 1%)"
    )
    numpy = OARLOCK.command(ranks, "recovery_numpy.py", "cost", flags=_FLAGS)
    step, added = map(statistics.median, zip(*(run(numpy).result for _ in range(3)), strict=True))
    print(f"  NumPy        {added / step:.2%}: {1e6 * added:.0f} us of {1e3 * step:.1f} ms")
    seconds = 8
    ddp = OARLOCK_WITH_TORCH.command(ranks, "recovery_torch.py", seconds, 0, flags=_WITH_TORCH)
    steps, added = run(ddp).result
    of_step = f"{1e6 * added / steps:.0f} us of {1e3 * seconds / steps:.1f} ms"
    print(f"  DDP on Gloo  {added / seconds:.2%}: {of_step}")


def useful_work() -> None:
    """Count the steps that stand once each rank has been killed. $SECONDS_PER_JOB sets the time."""
    seconds = float(os.environ.get("SECONDS_PER_JOB", _RANKS * _KILL_EVERY))

    def rate(launcher: Launcher, flags: str, length: float, *arguments: float) -> float:
        command = launcher.command(_RANKS, "recovery_torch.py", length, *arguments, flags=flags)
        steps, _ = run(command).result
        return float(steps / length)

    print(
        f"\nUseful steps a second, {_RANKS} DDP ranks on Gloo for {seconds:g} s, with a kill every "
        f"{_KILL_EVERY} s (target: 90% of the unbroken rate)"
    )
    # The machine's speed drifts, so half of the unbroken job comes before and half after.
    before = rate(OARLOCK_WITH_TORCH, _WITH_TORCH, seconds / 2, 0, 0)
    recovering = rate(OARLOCK_WITH_TORCH, _WITH_TORCH, seconds, _KILL_EVERY)
    after = rate(OARLOCK_WITH_TORCH, _WITH_TORCH, seconds / 2, 0, 0)
    unbroken = (before + after) / 2
    halves = f"({before:.1f} and {after:.1f})"
    print(f"  {'unbroken, without recover or checkpoints':<44} {unbroken:6.1f} {halves}")

    def compare(name: str, found: float) -> None:
        print(f"  {name:<44} {found:6.1f} {found / unbroken:5.0%}", flush=True)

    compare("oarlock.recover", recovering)
    for interval in _CHECKPOINT_INTERVALS:
        found = rate(TORCHRUN, _FLAGS, seconds, _KILL_EVERY, interval)
        compare(f"torchrun, with a checkpoint every {interval:g} s", found)
