"""Holds every call that is special to Linux. Another system needs its own version of this file."""

import contextlib
import io
import os
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import mmap

_PR_SET_CHILD_SUBREAPER = 36
_MEMFD_CREATE_BY_MACHINE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}  # system call numbers
_MFD_CLOEXEC = 1
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")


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
    children = defaultdict(list)
    for process in _processes().values():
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
    for number, process in _processes().items():
        if process.pid == pid:
            return number
    return 0


def _processes() -> dict[int, Process]:
    """Return the processes of this PID namespace and of those in it, by their numbers in /proc."""
    if not can_list_processes():
        return {}
    processes = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        fields = _stat_fields(name)
        if fields:
            processes[int(name)] = _describe(int(name), fields)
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
    name = f"{os.uname().nodename} {_read('/etc/machine-id')[:8]}".strip()
    return Machine(name, _read("/proc/sys/kernel/random/boot_id").strip(), _pid_namespace("self"))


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
    lines = [line.partition(":") for line in _read(f"/proc/{pid}/status").splitlines()]
    return {name: words.split() for name, _, words in lines}


def in_background(pid: int) -> bool:
    """Say whether a process has a terminal on which another process group is in the foreground."""
    fields = _stat_fields(pid_in_proc(pid))
    if not fields:
        return False
    _state, _parent, group, _session, _terminal, foreground_group = fields[:6]
    has_terminal = foreground_group != "-1"
    return has_terminal and foreground_group != group


def _stat_fields(pid: int | str) -> list[str]:
    """Return the fields of /proc/PID/stat from the state on, or none if the process has gone."""
    # The command's name comes before them in parentheses, and may hold any character.
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def adopt_orphans() -> None:
    """Make descendants that lose their parent this process's children, instead of init's."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def override_exit_code(code: int) -> None:
    """Make this process exit with `code`, once the interpreter has shut down in full.

    This is for `atexit` hooks, which Python gives no way to change the exit code.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    # The C library runs its hooks in reverse order, so it flushes before it exits.
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(code), None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def kill_group_on_hangup(read_end: int, group: int) -> None:
    """Have the kernel kill a process group once this pipe has no writer.

    Unlike PR_SET_PDEATHSIG, this reaches past a shell wrapper and needs no code between fork and
    exec. Some process must keep `read_end` open.
    """
    import fcntl
    import signal

    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Return the pid and uid of the process at the other end of a Unix socket."""
    layout = struct.Struct("iII")
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    pid, uid, _ = layout.unpack(answer)
    return pid, uid


def fileless_address(name: str) -> str:
    """Return the address of a Unix socket that has no file, and so cannot leave one behind."""
    return f"\0{name}"


def is_own_folder(path: str) -> bool:
    """Say whether a folder exists and is this user's. Anyone may take a name that /tmp has lost."""
    try:
        return os.lstat(path).st_uid == os.geteuid()
    except OSError:
        return False


def host_identity() -> str:
    """Return a text that is the same in all processes that can reach each other's Unix sockets."""
    with contextlib.suppress(OSError):
        network = os.readlink("/proc/self/ns/net")
        boot = _read("/proc/sys/kernel/random/boot_id")
        return f"{os.uname().nodename} {boot} {network}"
    return os.uname().nodename


def unix_socket_paths() -> set[str]:
    """Return the paths to which a Unix socket is bound on this host."""
    paths = set()
    for line in _read("/proc/net/unix").splitlines()[1:]:
        columns = line.split(None, 7)
        if len(columns) == 8:  # The last column is the path, which an unbound socket lacks.
            paths.add(columns[-1])
    return paths


def anonymous_memory(size: int = 0, *, reserve: bool = True) -> int:
    """Return a descriptor of `size` bytes of shared memory that has no name.

    With `reserve` the pages are allocated at once, so that touching one later cannot raise SIGBUS.
    """
    descriptor = _memfd_create("oarlock")
    try:
        if size and reserve:
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _memfd_create(name: str) -> int:
    """Call memfd_create, even on conda's Pythons, whose C library is so old that `os` lacks it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes

    number = _MEMFD_CREATE_BY_MACHINE[os.uname().machine]
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(number, name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def prefer_huge_pages(memory: "mmap.mmap") -> None:
    """Ask the kernel to back this memory with huge pages, if it can."""
    import mmap

    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def reopen(descriptor: int, pid: int | str = "self") -> str:
    """Return a path that opens a process's open file again, with a file position of its own."""
    if isinstance(pid, int):
        pid = pid_in_proc(pid)
    return f"/proc/{pid}/fd/{descriptor}"


def open_files() -> dict[int, str]:
    """Return what each of this process's descriptors refers to, such as a path or 'pipe:[7]'."""
    targets = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        # One of the descriptors was that of the listing itself, and has been closed.
        with contextlib.suppress(OSError):
            targets[descriptor] = os.readlink(reopen(descriptor))
    return targets


class Pipe(NamedTuple):
    """A pipe that another process has open."""

    path: str
    inode: int


def find_pipe(pid: int, mode: int) -> Pipe | None:
    """Return a process's pipe that has these permissions. Raises OSError if it cannot be seen."""
    folder = f"/proc/{pid_in_proc(pid)}/fd"
    for name in reversed(os.listdir(folder)):
        path = f"{folder}/{name}"
        with contextlib.suppress(OSError):
            # Only pipes are examined, because a file on a dead server would block the caller.
            if os.readlink(path).startswith("pipe:"):
                status = os.stat(path)
                if status.st_mode & 0o7777 == mode:
                    return Pipe(path, status.st_ino)
    return None


def open_pipe(pipe: Pipe) -> io.FileIO:
    """Open both ends, without blocking. Raises OSError if its process no longer has the pipe."""
    if os.readlink(pipe.path) != f"pipe:[{pipe.inode}]":
        raise FileNotFoundError(pipe.path)
    return io.FileIO(os.open(pipe.path, os.O_RDWR | os.O_NONBLOCK), "r+")


def program_of(pid: int) -> str:
    """Return the name of the file that a process runs. Raises OSError if it cannot be seen."""
    return os.path.basename(os.readlink(f"/proc/{pid_in_proc(pid)}/exe"))


def shared_mappings() -> set[str]:
    """Return the lines of /proc/self/maps for the memory that is both writable and shared."""
    return {line for line in _read("/proc/self/maps").splitlines() if line.split()[1] == "rw-s"}


def thread_count() -> int:
    """Count this process's threads, including those that Python does not know of."""
    return len(os.listdir("/proc/self/task"))


def thread_exists(native_id: int) -> bool:
    """Say whether the kernel still knows a thread, which it does for a moment after its end."""
    try:
        os.getpriority(os.PRIO_PROCESS, native_id)
    except OSError:
        return False
    return True


def fill_standard_descriptors(mode: int = os.O_RDWR) -> None:
    """Open /dev/null for any of 0, 1 and 2 that is closed, or our next file would become it."""
    while (descriptor := os.open(os.devnull, mode)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def allow_descriptors(count: int) -> None:
    """Raise the soft limit on open files to `count`, or as far as the hard limit allows.

    The usual soft limit of 1,024 is too low for connections to many ranks.
    """
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


@contextlib.contextmanager
def all_descriptors() -> Iterator[None]:
    """Raise the soft limit on open files to the hard limit for a while."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # The hard limit may be above fs.nr_open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    finally:
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Another process may have changed it.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard), hard))


def physical_memory() -> int:
    """Return the size of this host's memory in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * _PAGE_SIZE


def allowed_core_ids() -> set[int]:
    """Return the cores in this process's affinity mask."""
    return os.sched_getaffinity(0)


def allowed_cores() -> int:
    return len(allowed_core_ids())


def cpu_quota(proc: str = "/proc") -> float | None:
    """Return the cores' worth of CPU time that this process's cgroups grant, or None for all."""
    quotas = []
    for folder in _cgroup_folders("cpu", proc):
        # Version 2 of cgroups has both numbers in one file, and version 1 has a file for each.
        fields = _read(f"{folder}/cpu.max").split()
        if not fields:
            fields = _read(f"{folder}/cpu.cfs_quota_us").split()
            fields += _read(f"{folder}/cpu.cfs_period_us").split()
        # A cgroup with no limit has "max" or -1 in place of its quota.
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            quota, period = map(int, fields)
            quotas.append(quota / period)
    return min(quotas, default=None)


def task_quota(proc: str = "/proc") -> int | None:
    """Return how many processes and threads this process's cgroups allow, or None for any."""
    quotas = [_read(f"{folder}/pids.max").strip() for folder in _cgroup_folders("pids", proc)]
    return min((int(quota) for quota in quotas if quota.isdigit()), default=None)


def oom_kills(proc: str = "/proc") -> int:
    """Count the kernel's kills for lack of memory: in this process's cgroup, else on the host."""
    paths = []
    for folder in _cgroup_folders("memory", proc):
        paths += [f"{folder}/memory.events", f"{folder}/memory.oom_control"]
    paths.append(f"{proc}/vmstat")
    for path in paths:
        for line in _read(path).splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _cgroup_folders(controller: str, proc: str) -> Iterator[str]:
    """Yield the folders of this process's cgroup and of its ancestors, the nearest first."""
    cgroups = _own_cgroups(controller, proc)
    for line in _read(f"{proc}/self/mountinfo").splitlines():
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
    for line in _read(f"{proc}/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            cgroups["cgroup"] = path
        elif not controllers:
            cgroups["cgroup2"] = path
    return cgroups


def _read(path: str) -> str:
    """Return the text of a kernel's file, or '' if it is absent or its process has just gone."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
    return ""
