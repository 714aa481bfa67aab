"""The two ways in which one thread stops a call that another thread is waiting in.

Dropping the groups stops every call, with GroupDropped. An interrupt stops a single call, if its
caller had to hand it to a queue's thread; see `WorkQueue.run`.
"""

import threading
from collections.abc import Callable
from typing import Any

from oarlock.errors import Error


class GroupDropped(Error):
    """This rank has dropped its groups, and has not formed them again."""


class CallerInterrupted(BaseException):
    """Plays the part of the caller's interrupt, on the thread that is doing the caller's work."""


class CancellableWork:
    """Work that one thread does while another, its caller, waits for the result."""

    def __init__(self, work: Callable[[], Any]) -> None:
        self.has_started = False
        self.is_cancelled = False
        self._work = work

    def __call__(self) -> Any:
        # The caller sets `is_cancelled` and then reads `has_started`. The opposite order here means
        # that at least one of the two threads sees what the other has done.
        self.has_started = True
        _this_thread.work = self
        try:
            raise_if_cancelled()
            return self._work()
        except BaseException:
            if not self.is_cancelled:
                raise
            return None  # The caller has its own error already.
        finally:
            _this_thread.work = None


class _ThisThread(threading.local):
    work: CancellableWork | None = None


_this_thread = _ThisThread()


def raise_if_cancelled() -> None:
    """Raise CallerInterrupted if this thread is working for a caller that has stopped waiting."""
    work = _this_thread.work
    if work is not None and work.is_cancelled:
        raise CallerInterrupted
