"""Reads the limits and the counters of this process's cgroups, in version 1 or 2."""

import os
from collections.abc import Iterator

from oarlock.linux.kernel_files import read_text


def cpu_quota(proc: str = "/proc") -> float | None:
    """Return the cores' worth of CPU time that this process's cgroups grant, or None for all."""
    quotas = []
    for folder in _cgroup_folders("cpu", proc):
        # Version 2 of cgroups has both numbers in one file, and version 1 has a file for each.
        fields = read_text(f"{folder}/cpu.max").split()
        if not fields:
            fields = read_text(f"{folder}/cpu.cfs_quota_us").split()
            fields += read_text(f"{folder}/cpu.cfs_period_us").split()
        # A cgroup with no limit has "max" or -1 in place of its quota.
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            quota, period = map(int, fields)
            quotas.append(quota / period)
    return min(quotas, default=None)


def task_quota(proc: str = "/proc") -> int | None:
    """Return how many processes and threads this process's cgroups allow, or None for any."""
    quotas = [read_text(f"{folder}/pids.max").strip() for folder in _cgroup_folders("pids", proc)]
    return min((int(quota) for quota in quotas if quota.isdigit()), default=None)


def oom_kills(proc: str = "/proc") -> int:
    """Count the kernel's kills for lack of memory: in this process's cgroup, else on the host."""
    paths = []
    for folder in _cgroup_folders("memory", proc):
        paths += [f"{folder}/memory.events", f"{folder}/memory.oom_control"]
    paths.append(f"{proc}/vmstat")
    for path in paths:
        for line in read_text(path).splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _cgroup_folders(controller: str, proc: str) -> Iterator[str]:
    """Yield the folders of this process's cgroup and of its ancestors, the nearest first."""
    cgroups = _own_cgroups(controller, proc)
    for line in read_text(f"{proc}/self/mountinfo").splitlines():
        about_mount, _, about_file_system = line.partition(" - ")
        file_system, *_, options = about_file_system.split()
        if file_system not in cgroups:
            continue
        if file_system == "cgroup" and controller not in options.split(","):
            continue
        root, mount_point = about_mount.split()[3:5]
        parts = os.path.relpath(cgroups[file_system], root).split("/")
        if parts[0] in (".", ".."):  # In a container the mount's root is often the cgroup itself.
            parts = []
        for depth in range(len(parts), -1, -1):
            yield os.path.join(mount_point, *parts[:depth])


def _own_cgroups(controller: str, proc: str) -> dict[str, str]:
    """Return this process's cgroup by type of file system: "cgroup" (version 1) or "cgroup2"."""
    cgroups = {}
    for line in read_text(f"{proc}/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            cgroups["cgroup"] = path
        elif not controllers:
            cgroups["cgroup2"] = path
    return cgroups
