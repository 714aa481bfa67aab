"""Time the parameter server.

There is no comparable tool to run, so the baseline is the least work that could do the same job.
"""

from statistics import median

from benchmarks.harness import run
from benchmarks.launchers import OARLOCK

RUNS = 3

# What one run of programs/push_pull.py reports, by name.
Figures = dict[str, float]


def measure(*args: object) -> Figures:
    """Run programs/push_pull.py with these arguments, on one trainer and one server."""
    return run(OARLOCK.command(1, "push_pull.py", *args, flags="--server-num 1")).result


def medians(runs: list[Figures]) -> Figures:
    return {name: median(figures[name] for figures in runs) for name in runs[0]}


def dense() -> None:
    print("\nA dense push, SGD step and pull of 16 MiB (ms; target: at most 1.5x a bare echo)")
    for transport in "unix", "curve":
        figures = medians([measure("dense", transport) for _ in range(RUNS)])
        ours = figures["ours"]
        bare = figures["bare"]
        print(f"  {transport:<6} {ours:7.1f}, echo {bare:7.1f}: {ours / bare:.2f}x", flush=True)


def sparse() -> None:
    print("\nA pull and push of 10,000 ids, 16 floats each (ms; target: at most 3x NumPy)")
    for optimizer in "SGD", "Adam":
        small_runs = []
        large_runs = []
        for _ in range(RUNS):
            small_runs.append(measure("sparse", optimizer, 1_000_000))
            large_runs.append(measure("sparse", optimizer, 10_000_000))
        small = medians(small_runs)
        large = medians(large_runs)
        _show_sparse(optimizer, 1, small)
        _show_sparse(optimizer, 10, large)
        print(f"  10M against 1M: {large['ours'] / small['ours']:.2f}x (target: 2x)", flush=True)


def _show_sparse(optimizer: str, million_rows: int, figures: Figures) -> None:
    ours = figures["ours"]
    bare = figures["bare"]
    print(
        f"  {optimizer:<5}{million_rows:>3}M rows {ours:6.2f}, NumPy {bare:6.2f}: "
        f"{ours / bare:.2f}x; the server's peak memory is "
        f"{figures['memory']:.2f}x its rows and state"
        f" ({figures['growth']:.2f}x without the interpreter; target: 1.5x)"
    )
