"""Collectives on CPU, called from Python, against the MPIs and Gloo."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from benchmarks import plot
from benchmarks.launchers import (
    MPIS,
    OARLOCK,
    OARLOCK_WITH_TORCH,
    OPEN_MPI,
    TORCHRUN,
    Launcher,
)
from benchmarks.race import race, run, show

SIZES = [8, *(4**power for power in range(3, 13)), 128 << 20]  # 64 B to 16 MiB between
Times = dict[str, list[float]]  # by contestant, and then by size

EMPTY = replace(OARLOCK, name="group.empty", family="oarlock-empty")
TCP = replace(OARLOCK, name="oarlock tcp", family="oarlock-tcp")
GLOO = replace(TORCHRUN, name="Gloo")
OPEN_MPI_TCP = replace(
    OPEN_MPI,
    name="Open MPI tcp",
    words=OPEN_MPI.words.replace(
        " -n", " --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo -n"
    ),
)
MPI_NAMES = [mpi.name for mpi in MPIS]


def measure(
    contestants: Sequence[Launcher], kinds: Sequence[str], sizes: Sequence[int], ranks: int = 2
) -> dict[str, Times]:
    """By kind. Each figure is the median of 5 runs."""
    args = ",".join(kinds), ",".join(map(str, sizes))
    samples = race(
        contestants,
        lambda each: run(each.command(ranks, "collectives.py", each.family, *args)).result,
        rounds=5,
    )
    return {
        kind: {
            each.name: list(map(statistics.median, zip(*(r[kind] for r in runs), strict=True)))
            for each, runs in samples.items()
        }
        for kind in kinds
    }


def table(
    title: str, sizes: Sequence[int], times: Times, ratios: Mapping[str, Sequence[str]]
) -> None:
    """`ratios` says, for each of ours, whose best time to divide by."""
    columns = {
        f"{ours} / best": [t / min(times[p][i] for p in peers) for i, t in enumerate(times[ours])]
        for ours, peers in ratios.items()
    }
    print(f"\n{title}\n{'us':>8}", *(f"{name:>12}" for name in times), *columns, sep="  ")
    for i, size in enumerate(sizes):
        cells = [f"{column[i]:>12,.2f}" for column in times.values()]
        cells += [f"{column[i]:>{len(name)}.2f}" for name, column in columns.items()]
        print(f"{plot.label(size):>8}", *cells, sep="  ")
    for name, column in columns.items():
        print(f"  {name}: geometric mean {statistics.geometric_mean(column):.2f}", flush=True)


def all_reduce() -> None:
    contestants = [OARLOCK, EMPTY, *MPIS, TCP, OPEN_MPI_TCP, GLOO]
    times = measure(contestants, ["all_reduce"], SIZES)["all_reduce"]
    table(
        "all_reduce in shared memory, 2 ranks (target: at most 1x at each size and 0.6x in the "
        "mean; group.empty 0.3x from 1 MiB)",
        SIZES,
        {name: times[name] for name in (OARLOCK.name, EMPTY.name, *MPI_NAMES)},
        {OARLOCK.name: MPI_NAMES, EMPTY.name: MPI_NAMES},
    )
    for peer in GLOO, OPEN_MPI_TCP:
        table(
            "all_reduce over TCP (target: 0.2x Gloo up to 1 MiB; at most 1x both from 16 MiB)",
            SIZES,
            {name: times[name] for name in (TCP.name, peer.name)},
            {TCP.name: [peer.name]},
        )
    plot.draw(SIZES, times)


def other_collectives() -> None:
    kinds = "broadcast", "all_gather", "reduce_scatter", "all_to_all"
    for kind, times in measure([OARLOCK, *MPIS], kinds, SIZES).items():
        title = f"{kind}, 2 ranks (target: at most 1x in the mean)"
        table(title, SIZES, times, {OARLOCK.name: MPI_NAMES})


def crowded() -> None:
    sizes = SIZES[::2]
    times = measure([OARLOCK, *MPIS], ["all_reduce"], sizes, ranks=8)["all_reduce"]
    title = "all_reduce, 8 ranks (target on 2 cores: at most 1x in the mean)"
    table(title, sizes, times, {OARLOCK.name: MPI_NAMES})


def ddp() -> None:
    contestants = [OARLOCK_WITH_TORCH, replace(OARLOCK_WITH_TORCH, name="Gloo")]
    for width in 64, 1024:

        def step(each: Launcher, width: int = width) -> float:
            return run(each.command(2, "ddp.py", each.name.lower(), width)).result

        title = f"A DDP step of an MLP of width {width}, 2 ranks"
        show(title, "us", race(contestants, step, rounds=5), "at most 0.8x Gloo")
