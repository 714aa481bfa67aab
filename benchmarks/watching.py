"""Measure what it costs to watch a stock PyTorch job."""

import statistics
from dataclasses import replace

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import OARLOCK_WITH_TORCH, Launcher
from benchmarks.startup import compare_jobs

UNWATCHED = replace(
    OARLOCK_WITH_TORCH,
    name="no watch",
    command_line=f"{OARLOCK_WITH_TORCH.command_line} --no-watch",
)
SECONDS = 20


def cost() -> None:
    def measure(launcher: Launcher) -> list[float]:
        return run(launcher.command(2, "ddp_loop.py", SECONDS)).result

    results = take_turns([OARLOCK_WITH_TORCH, UNWATCHED], measure, rounds=3)
    steps = {launcher: [each[0] for each in own] for launcher, own in results.items()}
    show("A DDP step with two collectives on Gloo, 2 ranks", "us", steps, "at most 1.01x")
    # The times of steps vary by more than watching costs, so its CPU time is the better measure.
    for launcher, own in results.items():
        in_rank, in_agent = (statistics.median(each[index] for each in own) for index in (1, 2))
        print(f"  {launcher.name:<10} CPU: {in_rank:.2%} in each rank, {in_agent:.2%} in the agent")
    compare_jobs("2 ranks on Gloo", [OARLOCK_WITH_TORCH, UNWATCHED], "no later")
