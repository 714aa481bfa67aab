"""Checks how CPU quotas and counts of OOM kills are read, under both versions of cgroups."""

import pytest

from oarlock import linux

# Each layout is the text of /proc/self/cgroup, and then that of /proc/self/mountinfo.
V2 = "0::/a/b", "1 1 0:1 / {mount} rw - cgroup2 cgroup2 rw"
V1 = "2:cpu,cpuacct,memory:/a/b\n0::/", "1 1 0:1 / {mount} rw - cgroup cgroup rw,cpu,cpuacct,memory"
CONTAINER = "2:cpu:/docker/x", "1 1 0:1 /docker/x {mount} rw shared:1 - cgroup cgroup rw,cpu"


def mock_proc(folder, layout, files):
    """Fill `folder` so that it can stand for /proc, with the cgroups mounted at its sys/."""
    cgroup, mountinfo = layout
    contents = {"self/cgroup": cgroup, "self/mountinfo": mountinfo.format(mount=folder / "sys")}
    contents |= files
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    return str(folder)


@pytest.mark.parametrize(
    ("layout", "files", "quota"),
    [
        (V2, {"sys/a/b/cpu.max": "200000 100000"}, 2),
        (V2, {"sys/a/b/cpu.max": "max 100000"}, None),
        (V2, {"sys/a/b/cpu.max": "800000 100000", "sys/a/cpu.max": "150000 100000"}, 1.5),
        (V1, {"sys/a/b/cpu.cfs_quota_us": "300000", "sys/a/b/cpu.cfs_period_us": "100000"}, 3),
        (V1, {"sys/a/b/cpu.cfs_quota_us": "-1", "sys/a/b/cpu.cfs_period_us": "100000"}, None),
        (CONTAINER, {"sys/cpu.cfs_quota_us": "50000", "sys/cpu.cfs_period_us": "100000"}, 0.5),
    ],
)
def test_the_tightest_quota_counts(tmp_path, layout, files, quota):
    assert linux.cpu_quota(mock_proc(tmp_path, layout, files)) == quota


@pytest.mark.parametrize(
    ("layout", "files", "kills"),
    [
        (V2, {"sys/a/b/memory.events": "oom 5\noom_kill 2", "vmstat": "oom_kill 9"}, 2),
        (V1, {"sys/a/b/memory.oom_control": "oom_kill_disable 0\noom_kill 3"}, 3),
        (V2, {"vmstat": "oom_kill 9"}, 9),
        (V2, {}, 0),
    ],
)
def test_the_nearest_count_of_oom_kills_is_used(tmp_path, layout, files, kills):
    assert linux.oom_kills(mock_proc(tmp_path, layout, files)) == kills
