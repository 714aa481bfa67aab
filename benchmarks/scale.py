"""Measure what the launcher's own processes cost: when idle, with many ranks, with many hosts."""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import run
from benchmarks.launchers import ENVIRON, OARLOCK, install

Phases = dict[str, dict[str, float]]  # the figures of many_hosts.py, by phase and by name


class LauncherPids(NamedTuple):
    keeper: int
    agent: int


@contextlib.contextmanager
def _waiting_job(ranks: int) -> Iterator[LauncherPids]:
    """Start a job, and enter the block once all ranks have passed a barrier. Then stop the job."""
    with subprocess.Popen(
        OARLOCK.command(ranks, "wait.py"),
        env=ENVIRON,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as keeper:
        assert keeper.stdout
        try:
            # The ranks print the agent's pid after their barrier.
            agent_pid = int(keeper.stdout.readline().split()[-1])
            yield LauncherPids(keeper.pid, agent_pid)
        finally:
            keeper.terminate()


def _cpu_seconds(pid: int) -> float:
    """Return the CPU time of the process's living threads, which is exact to the nanosecond."""
    nanoseconds = 0
    for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        nanoseconds += int(path.read_text().split()[0])
    return nanoseconds / 1e9


def _resident_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = int(status.partition("VmRSS:")[2].split()[0])
    return kibibytes * 1024 / 1e6


def idle_agent() -> None:
    """Measure the launcher's memory and CPU time while the ranks print a little."""
    seconds = 10
    with _waiting_job(2) as pids:
        before = sum(map(_cpu_seconds, pids))
        time.sleep(seconds)
        share = (sum(map(_cpu_seconds, pids)) - before) / seconds
        keeper_mb = _resident_megabytes(pids.keeper)
        agent_mb = _resident_megabytes(pids.agent)
    print("\nWhile 2 ranks print 10 lines a second each (target: under 50 MB and 1% of a core)")
    print(
        f"  resident: agent {agent_mb:.0f} MB, keeper {keeper_mb:.0f} MB; CPU of both: {share:.2%}"
    )


def many_ranks() -> None:
    """Measure how starting and stopping a job grows with its number of ranks."""
    print("\nRanks that join and pass a barrier (target: the agent grows no faster than the count)")
    print("  ranks   start s   stop s   agent CPU ms   per rank   agent MB")
    install(OARLOCK.packages)  # The installation must not count as start-up time.
    for ranks in 4, 16, 64, 256:
        began = time.monotonic()
        with _waiting_job(ranks) as pids:
            ready = time.monotonic()
            cpu_ms = 1000 * _cpu_seconds(pids.agent)
            agent_mb = _resident_megabytes(pids.agent)
        ended = time.monotonic()
        print(
            f"  {ranks:5} {ready - began:9.2f} {ended - ready:8.2f} {cpu_ms:14.0f} "
            f"{cpu_ms / ranks:10.1f} {agent_mb:10.1f}"
        )


def many_hosts() -> None:
    """Measure how the hub's and the leader's costs grow from 100 hosts to 1,000."""
    jobs: dict[int, list[Phases]] = {100: [], 1000: []}
    for _ in range(3):
        for hosts, results in jobs.items():
            results.append(run(OARLOCK.python("many_hosts.py", hosts)).result)
    small, large = _medians(jobs[100]), _medians(jobs[1000])
    print("\nJobs of 100 and 1,000 hosts with 8 ranks, all but one of them simulated (median of 3;")
    print("target: the hub grows at most 12-fold, and stays under 150 MB)")
    columns = {
        "hub_ms": "hub CPU ms",
        "net_ms": "less heartbeats",
        "hub_mb": "hub peak MB",
        "leader_ms": "leader CPU ms",
        "leader_mb": "leader peak MB",
    }
    print(" " * 14 + "".join(f"{title:>19}" for title in columns.values()))
    for phase in small:
        pairs = [(small[phase][name], large[phase][name]) for name in columns]
        cells = [f"{few:6.0f} {many:5.0f} {many / max(few, 1):5.1f}x" for few, many in pairs]
        print(f"  {phase:12}{''.join(cells)}")


def _medians(jobs: list[Phases]) -> Phases:
    for job in jobs:
        # One process plays all hosts in turn, so a phase lasts longer with more of them. The hub
        # meanwhile pays for their heartbeats, at the rate that it does when idle.
        idle_rate = job["idle 2 s"]["hub_ms"] / job["idle 2 s"]["seconds"]
        for figures in job.values():
            figures["net_ms"] = figures["hub_ms"] - idle_rate * figures["seconds"]
    return {
        phase: {name: median(job[phase][name] for job in jobs) for name in figures}
        for phase, figures in jobs[0].items()
    }
