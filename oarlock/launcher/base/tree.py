"""The processes below this one. As a subreaper it keeps even those that detach themselves."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Iterator

from oarlock import linux

# Long enough for helpers such as multiprocessing's resource tracker to clean up and leave.
PATIENCE = 1.0

Spare = Callable[[linux.Process], bool]


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def reap() -> Iterator[tuple[int, int]]:
    """The pid and return code (minus the signal, if one ended it) of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            yield found[0], os.waitstatus_to_exitcode(found[1])


def descendants(spare: Spare = lambda _: False) -> list[int]:
    """Parents come before their children. A spared child is left out with all that is below it."""
    if not has_children():
        return []
    children = linux.children_by_parent()
    found = [child.pid for child in children.pop(os.getpid(), ()) if not spare(child)]
    for pid in found:
        found.extend(child.pid for child in children.pop(pid, ()))
    return found


def send(pids: Iterable[int], number: int) -> None:
    """A negative pid means a process group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end(
    gone_within: Callable[[float], bool], patience: float, spare: Spare = lambda _: False
) -> list[int]:
    """Ask all descendants to end, then kill them. Returns those that even SIGKILL did not end."""
    if not (pids := descendants(spare)):
        return []
    send(pids, signal.SIGTERM)
    send(pids, signal.SIGCONT)
    if gone_within(patience):
        return []
    for _ in range(50):  # again and again, because they may be forking
        send(descendants(spare), signal.SIGKILL)
        if gone_within(0.1):
            return []
    return descendants(spare)
