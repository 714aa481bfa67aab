"""Holds every call that is special to Linux. Another system needs its own such package.

Callers write `linux.NAME`, whichever of its files has the name.
"""

import contextlib
import io
import os
import socket
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from oarlock.linux.cgroups import cpu_quota as cpu_quota
from oarlock.linux.cgroups import oom_kills as oom_kills
from oarlock.linux.cgroups import task_quota as task_quota
from oarlock.linux.kernel_files import read_text
from oarlock.linux.processes import Families as Families
from oarlock.linux.processes import Machine as Machine
from oarlock.linux.processes import Process as Process
from oarlock.linux.processes import can_list_processes as can_list_processes
from oarlock.linux.processes import children_by_parent as children_by_parent
from oarlock.linux.processes import in_background as in_background
from oarlock.linux.processes import is_exiting as is_exiting
from oarlock.linux.processes import pid_in_proc as pid_in_proc
from oarlock.linux.processes import program_of as program_of
from oarlock.linux.processes import seconds_since_boot as seconds_since_boot
from oarlock.linux.processes import start_of as start_of
from oarlock.linux.processes import this_machine as this_machine
from oarlock.linux.processes import variables_of as variables_of

if TYPE_CHECKING:
    import mmap

_PR_SET_CHILD_SUBREAPER = 36
_MEMFD_CREATE_BY_MACHINE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}  # system call numbers
_MFD_CLOEXEC = 1


def adopt_orphans() -> None:
    """Make descendants that lose their parent this process's children, instead of init's."""
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def has_children() -> bool:
    """Say whether this process has a child, be it running or not yet waited for."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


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


def is_own_user(connection: socket.socket) -> bool:
    """Say whether the process at the other end of a Unix socket is this user's."""
    _, uid = peer_of(connection)
    return uid == os.geteuid()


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
        boot = read_text("/proc/sys/kernel/random/boot_id")
        return f"{os.uname().nodename} {boot} {network}"
    return os.uname().nodename


def unix_socket_paths() -> set[str]:
    """Return the paths to which a Unix socket is bound on this host."""
    paths = set()
    for line in read_text("/proc/net/unix").splitlines()[1:]:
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


class WriteCounter:
    """Counts the bytes that this process, and the children that it has waited for, have written."""

    def __init__(self) -> None:
        self._descriptor = -1
        with contextlib.suppress(OSError):
            self._descriptor = os.open("/proc/self/io", os.O_RDONLY)

    def read(self) -> int | None:
        """Return None if the kernel keeps no such count."""
        try:
            return int(os.pread(self._descriptor, 64, 0).split()[3])
        except (OSError, IndexError):
            return None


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


def shared_mappings() -> set[str]:
    """Return the lines of /proc/self/maps for the memory that is both writable and shared."""
    return {line for line in read_text("/proc/self/maps").splitlines() if line.split()[1] == "rw-s"}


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
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def allowed_core_ids() -> set[int]:
    """Return the cores in this process's affinity mask."""
    return os.sched_getaffinity(0)


def allowed_cores() -> int:
    return len(allowed_core_ids())
