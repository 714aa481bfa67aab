"""Recognises the errors that come from the machine, such as from a limit, and says what to do.

Its callers may have no memory or descriptor left with which to import anything, so they import
this module before they need it.
"""

import _thread
import contextlib
import errno
import os
import resource
import time
from collections.abc import Iterator

from oarlock import linux, paths
from oarlock.errors import Error, MachineError, UsageError
from oarlock.text import size_in_bytes

_SPARE_MEMORY = 32 << 20  # A process that cannot get this many more bytes has run out.
_THREAD_PATIENCE = 10  # A new thread that has not run after this many seconds never will.

# Python, shells, OpenBLAS, OpenMP and ZeroMQ write these when they get no thread or no process.
_NO_THREAD = (
    "can't start new thread",
    "pthread_create failed",
    "Thread creation failed",
    "src/thread.cpp",
    "fork: Resource temporarily unavailable",
    "fork: retry",
    "Cannot fork",
)
_NO_MEMORY = (
    "\nMemoryError",  # PyTorch's OutOfMemoryError is about a GPU.
    "ArrayMemoryError",
    "Cannot allocate memory",
    "can't allocate memory",
    "Memory allocation still failed",
    "failed to map segment",
    "std::bad_alloc",
)


def explain(error: BaseException) -> MachineError | None:
    """Return the cause and the fix of an error of this process, if the machine is at fault."""
    if isinstance(error, MachineError):
        return error
    number = getattr(error, "errno", None)  # ZeroMQ's errors have one, and are not OSErrors.
    if number == errno.EMFILE:
        return _out_of_files()
    if number == errno.ENFILE:
        return MachineError("this host has too many open files", "raise fs.file-max with sysctl")
    if number == errno.EFBIG:
        return _file_too_large()
    if number in (errno.ENOSPC, errno.EDQUOT):
        return MachineError(f"a disk is full ({error})", "make room on it")
    # Without memory an import may fail in almost any way, and a thread gets no stack.
    if number == errno.ENOMEM or isinstance(error, MemoryError) or not _can_allocate(_SPARE_MEMORY):
        return _out_of_memory()
    if number == errno.EAGAIN or _mentions(str(error), _NO_THREAD):
        return _no_thread_here()
    return _missing_file(error)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Raise what `explain` finds in the place of an error that has no explanation yet."""
    try:
        yield
    except (Error, UsageError):
        raise
    except Exception as error:
        if cause := explain(error):
            raise cause from error
        raise


def explain_output(text: str) -> MachineError | None:
    """Do what `explain` does for a child that has failed, given its last words."""
    has_memory_limit = bool(_memory_limits())
    if os.strerror(errno.EMFILE) in text:
        return _out_of_files()
    if os.strerror(errno.EFBIG) in text and _limit(resource.RLIMIT_FSIZE) is not None:
        return _file_too_large()
    if has_memory_limit and _mentions(f"\n{text}", _NO_MEMORY):
        return _out_of_memory()
    could_not_fork = "BlockingIOError" in text and _mentions(text, ("fork", "_execute_child"))
    if not could_not_fork and not _mentions(text, _NO_THREAD):
        return None
    no_thread = _out_of_threads()
    if has_memory_limit:  # A thread without room for its stack fails with the same words.
        memory = _out_of_memory()
        return MachineError(f"{memory.problem}, or {no_thread.problem}", "raise that limit")
    return no_thread


def check_room(threads: int, descriptors: int) -> None:
    """Raise MachineError unless this process can start so many threads and open so many files.

    This is for a library that would abort the process instead.
    """
    opened = []
    try:
        for _ in range(descriptors):
            opened.append(os.open("/", os.O_PATH))
        _try_threads(threads)
    except (OSError, RuntimeError, MemoryError) as error:
        cause = explain(error)
        if cause:
            raise cause from None
    finally:
        for descriptor in opened:
            os.close(descriptor)


def _try_threads(count: int) -> None:
    """Have so many threads run at once, and return when the kernel has stopped counting them."""
    started = _thread.allocate_lock()
    may_end = _thread.allocate_lock()
    ids = set()

    def run() -> None:
        ids.add(_thread.get_native_id())
        started.release()
        with may_end:
            pass

    started.acquire()
    with may_end:
        for _ in range(count):
            _thread.start_new_thread(run, ())
            if not started.acquire(timeout=_THREAD_PATIENCE):
                raise MemoryError
    # A thread counts against the limit for a moment after it can be joined, and no event ends that.
    ids.discard(_thread.get_native_id())  # Under gevent, all of them have run on this one.
    deadline = time.monotonic() + _THREAD_PATIENCE
    while any(map(linux.thread_exists, ids)) and time.monotonic() < deadline:
        time.sleep(0.00001)


def _missing_file(error: BaseException) -> MachineError | None:
    if isinstance(error, OSError) and error.filename == os.devnull:
        problem = f"cannot open {os.devnull} ({error.strerror})"
        return MachineError(problem, "mount /dev, or run: mknod -m 666 /dev/null c 1 3")
    if isinstance(error, ImportError) and not os.path.exists(__file__):
        problem = f"oarlock has been deleted from {paths.INSTALL_FOLDER} while it ran"
        return MachineError(problem, "install it in a folder that lasts")
    if not isinstance(error, FileNotFoundError):
        return None
    if "/proc/" in str(error) and not linux.can_list_processes():
        return MachineError("/proc is not mounted", "run: mount -t proc proc /proc")
    if paths.working_folder() is None:
        return MachineError("the working folder has been deleted", "cd to one that exists")
    return None


def _no_thread_here() -> MachineError:
    stack = _limit(resource.RLIMIT_STACK)
    if stack and not _can_allocate(stack):
        problem = f"there is no memory for a thread's stack (ulimit -s is {size_in_bytes(stack)})"
        return MachineError(problem, "lower that, or raise the limit on memory")
    return _out_of_threads()


def _out_of_threads() -> MachineError:
    limits = []
    of_user = _limit(resource.RLIMIT_NPROC)
    if of_user is not None:
        limits.append(f"ulimit -u is {of_user}")
    of_cgroup = linux.task_quota()
    if of_cgroup is not None:
        limits.append(f"the cgroup's pids.max is {of_cgroup}")
    problem = _listing("the limit on processes and threads has been reached", limits)
    return MachineError(problem, "raise it, or run fewer ranks or threads")


def _out_of_files() -> MachineError:
    problem = "the limit on open files has been reached"
    return MachineError(f"{problem} (ulimit -n is {_limit(resource.RLIMIT_NOFILE)})", "raise it")


def _file_too_large() -> MachineError:
    limit = _limit(resource.RLIMIT_FSIZE)
    if limit is None:
        return MachineError("a file is too large for its file system", "use another one")
    problem = "the limit on a file's size has been reached"
    return MachineError(f"{problem} (ulimit -f is {size_in_bytes(limit)})", "raise it")


def _out_of_memory() -> MachineError:
    limits = _memory_limits()
    if not limits:
        return MachineError("this host is out of memory", "free some, or run fewer ranks")
    return MachineError(_listing("the limit on memory has been reached", limits), "raise it")


def _memory_limits() -> list[str]:
    limits = []
    for flag, kind in ("-v", resource.RLIMIT_AS), ("-d", resource.RLIMIT_DATA):
        limit = _limit(kind)
        if limit is not None:
            limits.append(f"ulimit {flag} is {size_in_bytes(limit)}")
    return limits


def _can_allocate(size: int) -> bool:
    try:
        bytes(size)  # The pages are reserved, but never touched.
    except MemoryError:
        return False
    return True


def _limit(kind: int) -> int | None:
    soft, _ = resource.getrlimit(kind)
    if soft == resource.RLIM_INFINITY:
        return None
    return soft


def _listing(problem: str, limits: list[str]) -> str:
    if not limits:
        return problem
    return f"{problem} ({', and '.join(limits)})"


def _mentions(text: str, phrases: tuple[str, ...]) -> bool:
    return any(phrase in text for phrase in phrases)
