"""Has SIGTERM unwind a rank's stack, because the next attempt will use the same locks.

A rank that only waits, as in a queue's `get` or at a barrier, would otherwise block that attempt.

multiprocessing's objects survive an exception while they wait, but not between their other steps.
A condition may have counted a sleeper that will never wake, a lock may have been acquired with
nothing yet to release it, or a message may be half read. A rank that gets the signal at such a
moment exits when the method returns. The method may begin to wait instead, so a timer also sends
the signal again.
"""

import linecache
import signal
import sys
import threading
from multiprocessing import connection, queues, sharedctypes, synchronize
from types import FrameType
from typing import Any, NoReturn

_PAUSE = 0.005  # seconds
_MOST_TRIES = 200  # What lasts so long is a wait after all, or the user's action for a barrier.
_HEADER_SIZE = 4  # Each message in a pipe begins with so many bytes for its length.
_FRAGILE_CLASSES = (
    connection.Connection,
    queues.Queue,
    queues.SimpleQueue,
    sharedctypes.SynchronizedBase,
    synchronize.Barrier,
    synchronize.Condition,
    synchronize.Event,
    synchronize.SemLock,
)


def exit_on_sigterm() -> None:
    """Make SIGTERM raise SystemExit, unless the program has its own plans for that signal."""
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _Handler().on_signal)


class _Handler:
    def __init__(self) -> None:
        self._tries = 0
        self._last_method: FrameType | None = None  # The last try has found the rank in this call.
        self._ignores_timer = False

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._ignores_timer:
            self._ignores_timer = False
            return
        self._tries += 1
        method = _innermost_method(frame)
        if method is None or self._is_waiting(method) or self._tries >= _MOST_TRIES:
            self._exit()
        timer = threading.Timer(_PAUSE, signal.pthread_kill, [threading.get_ident(), number])
        timer.daemon = True
        timer.start()
        self._last_method = method
        sys.setprofile(self._on_call_or_return)

    def _on_call_or_return(self, frame: FrameType, event: str, argument: object) -> None:
        # After `__enter__`, an exception would come too early for `with` to release the lock.
        if event != "return" or frame.f_code.co_name == "__enter__":
            return
        if _is_method(frame) and _innermost_method(frame.f_back) is None:
            self._ignores_timer = True  # Its signal would interrupt the program's clean-up.
            self._exit()

    def _exit(self) -> NoReturn:
        if self._last_method is not None:
            sys.setprofile(None)
        self._tries, self._last_method = 0, None
        sys.exit(128 + signal.SIGTERM)

    def _is_waiting(self, method: FrameType) -> bool:
        """Say whether a method is at a place where it may block, and has changed nothing yet."""
        code, variables = method.f_code, method.f_locals
        owner: Any = variables["self"]
        if code is synchronize.SemLock.__enter__.__code__:
            return not owner._semlock._is_mine()
        if code is synchronize.Condition.wait.__code__:
            return "_wait_semaphore" in linecache.getline(code.co_filename, method.f_lineno)
        if code.co_name == "_poll":
            return True
        # In the other places, a wait that has just ended looks the same, so it takes two looks.
        if method is not self._last_method:
            return False
        if code is queues.Queue.get.__code__:
            return not owner._rlock._semlock._is_mine()
        if code.co_name == "_recv":
            return bool(variables["size"] == variables.get("remaining") == _HEADER_SIZE)
        return code.co_name == "put" and isinstance(owner, queues.Queue)


def _innermost_method(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not _is_method(frame):
        frame = frame.f_back
    return frame


def _is_method(frame: FrameType) -> bool:
    """Say whether a frame runs a method of one of multiprocessing's shared objects."""
    return issubclass(type(frame.f_locals.get("self")), _FRAGILE_CLASSES)
