"""What the launcher's own two processes cost."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.launchers import ENVIRON, OARLOCK
from benchmarks.race import run


@contextlib.contextmanager
def _waiting_job(ranks: int) -> Iterator[tuple[int, int]]:
    """The pids of the keeper and the agent, once all ranks have passed a barrier."""
    with subprocess.Popen(
        OARLOCK.command(ranks, "wait.py"),
        env=ENVIRON,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as keeper:
        assert keeper.stdout
        try:
            yield keeper.pid, int(keeper.stdout.readline().split()[-1])
        finally:
            keeper.terminate()


def _cpu_seconds(pid: int) -> float:
    """Of all its live threads, to the nanosecond."""
    return (
        sum(
            int(path.read_text().split()[0])
            for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


def _megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6


def idle_agent() -> None:
    seconds = 10
    with _waiting_job(2) as pids:
        before = sum(map(_cpu_seconds, pids))
        time.sleep(seconds)
        share = (sum(map(_cpu_seconds, pids)) - before) / seconds
        keeper, agent = map(_megabytes, pids)
    print("\nWhile 2 ranks print 10 lines a second each (target: under 50 MB and 1% of a core)")
    print(f"  resident: agent {agent:.0f} MB, keeper {keeper:.0f} MB; CPU of both: {share:.2%}")


def many_ranks() -> None:
    print("\nRanks that join and pass a barrier (target: the agent grows no faster than the count)")
    print("  ranks   start s   stop s   agent CPU ms   per rank   agent MB")
    for ranks in 4, 16, 64, 256:
        OARLOCK.command(ranks, "wait.py")  # install before the clock starts
        began = time.monotonic()
        with _waiting_job(ranks) as (_, agent):
            ready, cpu, memory = time.monotonic(), 1000 * _cpu_seconds(agent), _megabytes(agent)
        stop = time.monotonic() - ready
        print(
            f"  {ranks:5} {ready - began:9.2f} {stop:8.2f} {cpu:14.0f} "
            f"{cpu / ranks:10.1f} {memory:10.1f}"
        )


def many_hosts() -> None:
    print(
        "\nSimulated agents join and pass a barrier (ms, median of 5; target: 2x bare, and linear)"
    )
    for count in 100, 300, 1000, 3000:
        runs = [
            [run(OARLOCK.python("many_agents.py", kind, count)).result for kind in ("hub", "bare")]
            for _ in range(5)
        ]
        ours, bare = (
            statistics.median(each["ms"] for each in column) for column in zip(*runs, strict=True)
        )
        last = runs[-1][0]
        print(
            f"  {count:5} agents {ours:6.0f} ({ours / count:.2f} each), bare clients {bare:6.0f}: "
            f"{ours / bare:.2f}x; the hub takes {last['cpu_ms']:.0f} ms of CPU and "
            f"{last['mb']:.0f} MB, and sends each a roster of {last['roster']:,} bytes",
            flush=True,
        )
