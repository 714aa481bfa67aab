"""What oarlock's GPU code costs the host. On the simulated GPUs, no GPU's time is measured."""

import statistics

from benchmarks.launchers import ROOT, Launcher
from benchmarks.race import run

SIMULATED = Launcher(
    "oarlock",
    (f"{ROOT}[simulated-gpu]",),
    f"{{bin}}/python {ROOT}/tests/simulated_gpu {{bin}}/oarlock launch --device gpu -n {{ranks}}",
    "oarlock",
)
RUNS = 5


def overhead() -> None:
    results = [run(SIMULATED.command(2, "nccl_overhead.py")).result for _ in range(RUNS)]
    print(f"\nCPU time of a small call on 2 ranks (us, median of {RUNS}; target: all_reduce 5x)")
    for name in results[0]:
        caller, process = (statistics.median(each[name][i] for each in results) for i in (0, 1))
        ratios = sorted(each[name][0] / each["bare"][0] for each in results)
        spread = f"{statistics.median(ratios):.3g}x bare ({ratios[0]:.3g} to {ratios[-1]:.3g})"
        print(f"  {name:<24} caller {caller:6.2f}  {spread:<28} all threads {process:4.0f}")


def step() -> None:
    counts = run(SIMULATED.command(2, "gpu_step.py")).result
    print("\nOne data-parallel step of the digits example (target: no waits)")
    print(" ", ", ".join(f"{count} {name}" for name, count in counts.items()))
