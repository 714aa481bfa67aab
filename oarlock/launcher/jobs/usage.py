"""Measures the CPU time and memory that each rank and all of its children use."""

import contextlib
import time
from typing import Any

import psutil

from oarlock import linux
from oarlock.env import nvidia
from oarlock.launcher.jobs import registry
from oarlock.launcher.jobs.status import RankStatus, Usage

_FIRST_INTERVAL = 0.2


class Meter:
    """Keep one for repeated readings, because CPU use is measured from one reading to the next."""

    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process] = {}

    def read(self) -> list[dict[str, Any]]:
        """Return all of this user's jobs, in the form that `oarlock ps --json` prints."""
        if not self._processes and self._read_jobs():
            time.sleep(_FIRST_INTERVAL)
        return self._read_jobs()

    def measure(self, ranks: list[RankStatus]) -> None:
        """Fill in the `usage` of ranks that are on this host."""
        earlier = self._processes
        self._processes = {}
        if not ranks:
            return
        children = linux.children_by_parent()
        gpu_memory = nvidia.memory_by_pid()
        for rank in ranks:
            if rank.returncode is not None:
                rank.usage = Usage(None, None, None)
                continue
            cpu = 0.0
            memory = 0
            pids = [rank.pid]
            for pid in pids:  # The list grows as the loop goes down the tree.
                pids.extend(child.pid for child in children[pid])
                with contextlib.suppress(psutil.Error):
                    process = earlier.get(pid) or psutil.Process(linux.pid_in_proc(pid))
                    self._processes[pid] = process
                    cpu += process.cpu_percent()
                    memory += process.memory_info().rss
            on_gpus = sum(gpu_memory.get(pid, 0) for pid in pids)
            rank.usage = Usage(round(cpu, 1), memory, on_gpus or None)

    def _read_jobs(self) -> list[dict[str, Any]]:
        # A job may have several agents on this host. It is listed once, with all their pids.
        jobs = {}
        pids: dict[str, list[int]] = {}
        for job in registry.running().values():
            if job.instance not in jobs:
                jobs[job.instance] = job
                pids[job.instance] = []
            pids[job.instance].append(job.pid)
        # The agents on other hosts have measured their own ranks.
        self.measure([rank for job in jobs.values() for rank in job.ranks if rank.usage is None])
        listed = []
        for job in jobs.values():
            ranks = [rank.to_dict() for rank in job.ranks]
            listed.append(job._asdict() | {"ranks": ranks, "pids": pids[job.instance]})
        return listed
