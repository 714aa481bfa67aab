"""Every call that is special to Linux. Another system needs its own version of this module."""

import contextlib
import math
import os
import socket
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import mmap

_PR_SET_CHILD_SUBREAPER = 36
_MEMFD_CREATE, _MFD_CLOEXEC = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}, 1


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    session: int


def _processes() -> Iterator[Process]:
    for name in os.listdir("/proc"):
        if name.isdigit() and (stat := _read(f"/proc/{name}/stat")):
            # The command's name comes before these fields and may hold anything.
            parent, group, session = stat.rpartition(")")[2].split()[1:4]
            yield Process(int(name), int(parent), int(group), int(session))


def children_by_parent() -> defaultdict[int, list[Process]]:
    children = defaultdict(list)
    for process in _processes():
        children[process.parent].append(process)
    return children


def in_background(pid: int) -> bool:
    """Whether a process has a terminal that is now another process group's."""
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return bool(fields) and fields[5] not in ("-1", fields[2])


def adopt_orphans() -> None:
    """Make descendants that lose their parent this process's children, instead of init's."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def override_exit_code(code: int) -> None:
    """For an exit hook, which Python gives no say. The interpreter still shuts down in full."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(code), None)
    libc["__cxa_atexit"](libc.fflush, None, None)  # the last to register runs first


def kill_group_on_hangup(read_end: int, group: int) -> None:
    """Have the kernel kill a process group once this pipe has no writer.

    Unlike PR_SET_PDEATHSIG, it reaches past a shell wrapper and needs no code between fork and
    exec. Some process must keep `read_end` open.
    """
    import fcntl
    import signal

    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The pid and uid at the other end of a Unix socket."""
    layout = struct.Struct("iII")
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, layout.size)
    pid, uid, _ = layout.unpack(answer)
    return pid, uid


def fileless_address(name: str) -> str:
    """The address of a Unix socket that has no file, and so cannot leave one behind."""
    return f"\0{name}"


def host_identity() -> str:
    """The same for processes that can reach each other's Unix sockets."""
    with contextlib.suppress(OSError):
        network = os.readlink("/proc/self/ns/net")
        return f"{os.uname().nodename} {_read('/proc/sys/kernel/random/boot_id')} {network}"
    return os.uname().nodename


def unix_socket_paths() -> set[str]:
    rows = (line.split(None, 7) for line in _read("/proc/net/unix").splitlines()[1:])
    return {row[7] for row in rows if len(row) == 8}


def anonymous_memory(size: int = 0, *, reserve: bool = True) -> int:
    """A descriptor of shared memory with no name. Using what was reserved cannot SIGBUS."""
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
    """conda's Pythons are built for a C library so old that `os` lacks it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    import ctypes

    number = _MEMFD_CREATE[os.uname().machine]
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(number, name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def prefer_huge_pages(memory: "mmap.mmap") -> None:
    import mmap

    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def replace_file(path: str, data: bytes) -> None:
    """Whenever this process or its host dies, the path holds either the old file or the new."""
    folder, name = os.path.split(os.path.realpath(path))
    os.makedirs(folder, exist_ok=True)
    draft = f".{name[:50]}.{os.urandom(6).hex()}"
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, home := os.open(folder, os.O_RDONLY))
        try:  # with no name until it is whole, so that a kill leaves nothing
            descriptor, named = os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), False
        except OSError:  # such as on NFS
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            descriptor, named = os.open(os.path.join(folder, draft), flags, 0o666), True
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
                if not named:
                    os.link(reopen(descriptor), draft, dst_dir_fd=home)
            os.replace(os.path.join(folder, draft), os.path.join(folder, name))
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft, dir_fd=home)
            raise
        os.fsync(home)


def reopen(descriptor: int, pid: int | str = "self") -> str:
    """A path that opens a process's file again, with a position of its own."""
    return f"/proc/{pid}/fd/{descriptor}"


def open_files() -> dict[int, str]:
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own has been closed
            found[descriptor] = os.readlink(reopen(descriptor))
    return found


def shared_mappings() -> set[str]:
    """This process's writable ones."""
    return {line for line in _read("/proc/self/maps").splitlines() if line.split()[1] == "rw-s"}


def thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def allow_descriptors(count: int) -> None:
    """The usual soft limit of 1,024 is too low for connections to many ranks."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def allowed_core_ids() -> set[int]:
    return os.sched_getaffinity(0)


def allowed_cores() -> int:
    return len(allowed_core_ids())


def cpu_quota(proc: str = "/proc") -> float | None:
    """The cores' worth of time that this process's cgroups grant, if they limit it."""
    quota = math.inf
    for folder in _cgroup_folders("cpu", proc):
        fields = _read(f"{folder}/cpu.max").split() or [
            _read(f"{folder}/cpu.cfs_{part}_us").strip() for part in ("quota", "period")
        ]
        if len(fields) == 2 and all(field.isdigit() for field in fields):
            quota = min(quota, int(fields[0]) / int(fields[1]))
    return None if quota == math.inf else quota


def oom_kills(proc: str = "/proc") -> int:
    """How often the kernel has killed for lack of memory: in our cgroup, else on the host."""
    counters = [
        f"{folder}/memory.{name}"
        for folder in _cgroup_folders("memory", proc)
        for name in ("events", "oom_control")
    ]
    for path in [*counters, f"{proc}/vmstat"]:
        for line in _read(path).splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def _cgroup_folders(controller: str, proc: str) -> Iterator[str]:
    """This process's cgroup and its ancestors, nearest first, in both cgroup versions."""
    paths = {}
    for line in _read(f"{proc}/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            paths["cgroup"] = path
        elif not controllers:
            paths["cgroup2"] = path
    for line in _read(f"{proc}/self/mountinfo").splitlines():
        mount, _, source = (part.split() for part in line.partition(" - "))
        if source[0] not in paths:
            continue
        if source[0] == "cgroup" and controller not in source[-1].split(","):
            continue
        # In a container the mount's root is often the cgroup itself.
        below = os.path.relpath(paths[source[0]], mount[3]).split("/")
        below = [] if below[0] in (".", "..") else below
        for depth in range(len(below), -1, -1):
            yield os.path.join(mount[4], *below[:depth])


def _read(path: str) -> str:
    """A kernel file's text; empty if it is absent or its process has just gone."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())
    return ""
