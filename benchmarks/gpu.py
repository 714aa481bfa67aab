"""Measure what oarlock's GPU code costs the host.

These benchmarks run on the simulated GPUs, so they do not measure the speed of any device.
"""

from statistics import median

from benchmarks.harness import run
from benchmarks.launchers import ROOT, Launcher

SIMULATED = Launcher(
    name="oarlock",
    packages=(f"{ROOT}[simulated-gpu]",),
    command_line=(
        f"{{bin}}/python {ROOT}/tests/simulated_gpu "
        "{bin}/oarlock launch --device gpu -n {ranks}"
    ),
    library="oarlock",
)
RUNS = 5


def overhead() -> None:
    """Compare the CPU time of oarlock's small calls with that of a bare NCCL call."""
    command = SIMULATED.command(2, "nccl_overhead.py", "500", "41")
    results = [run(command).result for _ in range(RUNS)]
    print(f"\nCPU time of a small call on 2 ranks (us, median of {RUNS}; target: all_reduce 5x)")
    for call in results[0]:
        caller = median(result[call]["caller"] for result in results)
        all_threads = median(result[call]["all_threads"] for result in results)
        ratios = [result[call]["caller"] / result["bare"]["caller"] for result in results]
        spread = f"{median(ratios):.3g}x bare ({min(ratios):.3g} to {max(ratios):.3g})"
        print(f"  {call:<24} caller {caller:6.2f}  {spread:<28} all threads {all_threads:4.0f}")


def step() -> None:
    """Count the kernel launches, uploads and waits of one training step."""
    counts = run(SIMULATED.command(2, "gpu_step.py")).result
    print("\nOne data-parallel step of the digits example (target: no waits)")
    print(" ", ", ".join(f"{count} {name}" for name, count in counts.items()))
