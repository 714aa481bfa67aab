"""Lists, signals and ends the processes below this one.

The keeper and the agent are subreapers, so even a process that detaches itself stays below them.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Iterator

from oarlock import linux

# These many seconds let helpers such as multiprocessing's resource tracker clean up and leave.
PATIENCE = 1.0

# This says whether to leave a process alone, together with everything below it.
Spare = Callable[[linux.Process], bool]


def reap() -> Iterator[tuple[int, int]]:
    """Yield the pid and return code of each child that has ended. Signal N gives the code -N."""
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            yield pid, os.waitstatus_to_exitcode(status)


def descendants(spare: Spare = lambda _: False) -> list[int]:
    """Return the pids below this process, with parents before their children."""
    if not linux.has_children():
        return []
    children = linux.children_by_parent()
    found = [os.getpid()]
    for pid in found:  # The list grows as the loop goes down the tree.
        found.extend(child.pid for child in children.pop(pid, ()) if not spare(child))
    return found[1:]


def is_shm_manager(process: linux.Process) -> bool:
    """Say whether this is PyTorch's helper that removes files in /dev/shm, and then exits.

    It does so two seconds after its last client has gone. A signal would leave the files behind.
    """
    try:
        return linux.program_of(process.pid) == "torch_shm_manager"
    except OSError:
        return False


def send(pids: Iterable[int], number: int) -> None:
    """Send a signal to those processes that still exist. A negative pid means a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end(
    gone_within: Callable[[float], bool], patience: float, spare: Spare = lambda _: False
) -> list[int]:
    """Ask all descendants to end, then kill them. Return those that even SIGKILL did not end.

    `gone_within(seconds)` is the caller's way to wait, and says whether all of them have gone.
    """
    pids = descendants(spare)
    if not pids:
        return []
    send(pids, signal.SIGTERM)
    send(pids, signal.SIGCONT)
    if gone_within(patience):
        return []
    for _ in range(50):  # One round is not enough for processes that keep forking.
        send(descendants(spare), signal.SIGKILL)
        if gone_within(0.1):
            return []
    return descendants(spare)
