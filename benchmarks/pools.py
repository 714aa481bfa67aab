"""Time a pool of two ranks beside ipyparallel, and see whether it grows."""

from benchmarks.harness import run, show, take_turns
from benchmarks.launchers import OARLOCK, Launcher

IPYPARALLEL = Launcher("ipyparallel", ("ipyparallel", "numpy"), "", library="ipyparallel")

# Each row has a figure's name in the result, its title, its unit, that unit's number in a second,
# and the target.
FIGURES = [
    ("start", "Start to first answer", "ms", 1e3, "0.15x"),
    ("empty", "An empty call", "µs", 1e6, "0.05x"),
    ("large", "A 100 MB array to both ranks", "ms", 1e3, "0.15x"),
]


def calls() -> None:
    samples = take_turns(
        [OARLOCK, IPYPARALLEL], lambda each: run(each.python("pool_calls.py", each.library)), 5
    )
    for name, title, unit, scale, target in FIGURES:
        times = {each: [one.result[name] * scale for one in runs] for each, runs in samples.items()}
        show(title, unit, times, f"at most {target} ipyparallel")


def growth() -> None:
    print(
        "\nA pool's growth over 10,000 calls and 1,000 errors, and its CPU at rest (target: flat)"
    )
    result = run(OARLOCK.python("pool_growth.py", 10_000, 1_000)).result
    for name, (memory, descriptors, share) in result.items():
        print(
            f"  {name:<7} {memory:+6.0f} KiB {descriptors:+3.0f} descriptors {share:6.1%} of a core"
        )
