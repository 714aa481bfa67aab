"""Lists and describes processes, even where /proc belongs to an outer PID namespace."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from oarlock.linux.kernel_files import read_text

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")
_REREAD_AFTER = 60.0  # seconds
_PF_EXITING = 0x4  # This is one of a thread's flags in /proc/PID/stat.


class Process(NamedTuple):
    """A process's id, the ids of its parent, its process group and its session, and its use."""

    pid: int
    parent: int
    group: int
    session: int
    started: float  # This is in seconds since the machine's start.
    cpu_seconds: float  # This includes the children that it has waited for.
    memory_bytes: int  # This is what is resident.


class Machine(NamedTuple):
    """Where a process runs. A field is empty if this machine does not tell it."""

    machine: str  # This stays the same when the machine restarts.
    boot: str
    pid_namespace: str


def children_by_parent() -> defaultdict[int, list[Process]]:
    """List every process that this one can see, under the pid of its parent."""
    return _by_parent(_processes(_numbers_in_proc()).values())


class Families:
    """Lists some processes with their descendants, again and again.

    On a busy machine, reading about all processes would be most of what an idle launcher does. So a
    process that is outside these families is passed over. That holds only for a minute, because its
    pid may go to a new member between two listings.
    """

    def __init__(self) -> None:
        self._roots: set[int] = set()
        self._outsiders: set[int] = set()
        self._read_all_at = 0.0

    def of(self, roots: set[int]) -> list[list[Process]]:
        """Return the family of each of these pids that exists, with that process first."""
        now = time.monotonic()
        if roots != self._roots or now > self._read_all_at + _REREAD_AFTER or _namespace_depth():
            self._roots, self._outsiders, self._read_all_at = roots, set(), now
        numbers = _numbers_in_proc()
        processes = _processes(numbers - self._outsiders).values()
        children = _by_parent(processes)
        families = [[process] for process in processes if process.pid in roots]
        for family in families:
            for process in family:  # The list grows as the loop goes down the tree.
                family += children[process.pid]
        if len(families) == len(roots):  # Otherwise this process may have run out of descriptors.
            members = {process.pid for family in families for process in family}
            self._outsiders = numbers - members
        return families


def _by_parent(processes: Iterable[Process]) -> defaultdict[int, list[Process]]:
    children = defaultdict(list)
    for process in processes:
        children[process.parent].append(process)
    return children


def can_list_processes() -> bool:
    return os.path.exists("/proc/self/stat")


def pid_in_proc(pid: int) -> int:
    """Return the number under which /proc has a process, or 0 if it has none.

    That is its pid, unless /proc belongs to an outer PID namespace, as after `unshare -pf`.
    """
    if not _namespace_depth():
        return pid
    for number, process in _processes(_numbers_in_proc()).items():
        if process.pid == pid:
            return number
    return 0


def _numbers_in_proc() -> set[int]:
    if not can_list_processes():
        return set()
    return set(map(int, filter(str.isdigit, os.listdir("/proc"))))


def _processes(numbers: set[int]) -> dict[int, Process]:
    """Describe those of these processes that are in this PID namespace, or in one inside it."""
    processes = {}
    for number in sorted(numbers):
        if fields := _stat_fields(number):
            processes[number] = _describe(number, fields)
    if depth := _namespace_depth():
        return _seen_from_inside(processes, depth)
    return processes


def _describe(pid: int, stat_fields: list[str]) -> Process:
    parent, group, session = map(int, stat_fields[1:4])
    cpu_seconds = sum(map(int, stat_fields[11:15])) / _TICKS_PER_SECOND
    started = int(stat_fields[19]) / _TICKS_PER_SECOND
    memory_bytes = int(stat_fields[21]) * _PAGE_SIZE
    return Process(pid, parent, group, session, started, cpu_seconds, memory_bytes)


def seconds_since_boot() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def start_of(pid: int) -> float | None:
    """Return when a process started, which tells it from a later one with the same pid.

    None is returned if it has exited, even if nobody has reaped it.
    """
    fields = _stat_fields(pid_in_proc(pid))
    if not fields or fields[0] == "Z":
        return None
    return _describe(pid, fields).started


def this_machine() -> Machine:
    # Hosts that were cloned from one image share the id, and two clusters may share a name.
    name = f"{os.uname().nodename} {read_text('/etc/machine-id')[:8]}".strip()
    return Machine(
        name, read_text("/proc/sys/kernel/random/boot_id").strip(), _pid_namespace("self")
    )


def _seen_from_inside(outer: dict[int, Process], depth: int) -> dict[int, Process]:
    """Keep what belongs to our PID namespace, `depth` levels below that of /proc, with our ids."""
    ours = _pid_namespace("self")
    members = [number for number in outer if _pid_namespace(number) == ours]
    for number in members:  # The list grows by the processes of the namespaces inside ours.
        members += [n for n in outer if outer[n].parent == number and n not in members]
    ids = {}
    for number in members:
        status = _status(number)
        with contextlib.suppress(KeyError, IndexError):  # The process has just gone.
            ids[number] = [int(status[name][depth]) for name in ("NSpid", "NSpgid", "NSsid")]
    inside = {}
    for number, (pid, group, session) in ids.items():
        parent, *_ = ids.get(outer[number].parent, [0])
        inside[number] = outer[number]._replace(
            pid=pid, parent=parent, group=group, session=session
        )
    return inside


def _namespace_depth() -> int:
    """Return by how many levels this process's PID namespace lies below that of /proc."""
    return len(_status("self").get("NSpid", [""])) - 1


def _pid_namespace(pid: int | str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return ""


def _status(pid: int | str) -> dict[str, list[str]]:
    """Return the words of each line of /proc/PID/status, or nothing if the process has gone."""
    lines = [line.partition(":") for line in read_text(f"/proc/{pid}/status").splitlines()]
    return {name: words.split() for name, _, words in lines}


def in_background(pid: int) -> bool:
    """Say whether a process has a terminal on which another process group is in the foreground."""
    fields = _stat_fields(pid_in_proc(pid))
    if not fields:
        return False
    _state, _parent, group, _session, _terminal, foreground_group = fields[:6]
    has_terminal = foreground_group != "-1"
    return has_terminal and foreground_group != group


def is_exiting(pid: int) -> bool:
    """Say whether all threads of a process have begun to exit, so that no signal can affect it.

    A process reaches this state before its sockets close, and so before a peer can notice.
    """
    folder = f"{pid_in_proc(pid)}/task"
    try:
        threads = os.listdir(f"/proc/{folder}")
    except OSError:
        return False
    for thread in threads:
        fields = _stat_fields(f"{folder}/{thread}")
        if fields and not int(fields[6]) & _PF_EXITING:
            return False
    return True


def _stat_fields(pid: int | str) -> list[str]:
    """Return the fields of /proc/PID/stat from the state on, or none if the process has gone."""
    # The command's name comes before them in parentheses, and may hold any character.
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def program_of(pid: int) -> str:
    """Return the name of the file that a process runs. Raises OSError if it cannot be seen."""
    return os.path.basename(os.readlink(f"/proc/{pid_in_proc(pid)}/exe"))


def variables_of(pid: int) -> dict[str, str]:
    """Return the variables with which a process's program was started, if they can be seen."""
    text = read_text(f"/proc/{pid_in_proc(pid)}/environ")
    entries = [entry.partition("=") for entry in text.split("\0")]
    return {name: value for name, _, value in entries}
