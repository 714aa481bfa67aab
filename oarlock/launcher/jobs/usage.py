"""Adds to each rank's status what it and all of its children use."""

import contextlib
import time
from typing import Any

import psutil

from oarlock import linux
from oarlock.env import nvidia
from oarlock.launcher.jobs import registry

_FIRST_INTERVAL = 0.2


class Meter:
    """CPU use is measured from one reading to the next."""

    def __init__(self) -> None:
        self._known: dict[int, psutil.Process] = {}

    def read(self) -> list[dict[str, Any]]:
        if not self._known and self._sample():
            time.sleep(_FIRST_INTERVAL)
        return self._sample()

    def _sample(self) -> list[dict[str, Any]]:
        merged: dict[str, dict[str, Any]] = {}
        for job in registry.running().values():  # it may have several agents here
            merged.setdefault(job["instance"], job | {"pids": []})["pids"].append(job["pid"])
        statuses = list(merged.values())
        # Agents on other hosts have measured their own.
        self.measure([r for job in statuses for r in job["ranks"] if "cpu_percent" not in r])
        return statuses

    def measure(self, ranks: list[dict[str, Any]]) -> None:
        children = linux.children_by_parent()
        on_gpus = nvidia.memory_by_pid() if ranks else {}
        known, self._known = self._known, {}
        for rank in ranks:
            pids = [rank["pid"]] if rank["pid"] and rank["returncode"] is None else []
            cpu, memory = 0.0, 0
            for pid in pids:
                pids += (child.pid for child in children[pid])
                with contextlib.suppress(psutil.Error):
                    measured = self._known[pid] = known.get(pid) or psutil.Process(pid)
                    cpu += measured.cpu_percent()
                    memory += measured.memory_info().rss
            rank["cpu_percent"] = round(cpu, 1) if pids else None
            rank["memory_bytes"] = memory if pids else None
            rank["gpu_memory_bytes"] = sum(on_gpus.get(pid, 0) for pid in pids) or None
