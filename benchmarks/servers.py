"""The parameter server has no peer to run, so it races the least that its work could cost."""

from statistics import median

from benchmarks.launchers import OARLOCK
from benchmarks.race import run

MILLION = 1_000_000


def measure(*args: object) -> dict[str, float]:
    return run(OARLOCK.command(1, "push_pull.py", *args, flags="--server-num 1")).result


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    return {name: median(each[name] for each in runs) for name in runs[0]}


def dense() -> None:
    print("\nA dense push, SGD step and pull of 16 MiB (ms; target: at most 1.5x a bare echo)")
    for transport in "unix", "curve":
        found = medians([measure("dense", transport) for _ in range(3)])
        ours, bare = found["ours"], found["bare"]
        print(f"  {transport:<6} {ours:7.1f}, echo {bare:7.1f}: {ours / bare:.2f}x", flush=True)


def sparse() -> None:
    print("\nA pull and push of 10,000 ids, 16 floats each (ms; target: at most 3x NumPy)")
    for optimizer in "SGD", "Adam":
        runs = [[measure("sparse", optimizer, n * MILLION) for n in (1, 10)] for _ in range(3)]
        small, large = (medians(list(column)) for column in zip(*runs, strict=True))
        for rows, found in (1, small), (10, large):
            ours, bare = found["ours"], found["bare"]
            print(
                f"  {optimizer:<5}{rows:>3}M rows {ours:6.2f}, NumPy {bare:6.2f}: "
                f"{ours / bare:.2f}x; the server's peak memory is "
                f"{found['memory']:.2f}x its rows and state"
                f" ({found['growth']:.2f}x without the interpreter; target: 1.5x)"
            )
        print(f"  10M against 1M: {large['ours'] / small['ours']:.2f}x (target: 2x)", flush=True)
