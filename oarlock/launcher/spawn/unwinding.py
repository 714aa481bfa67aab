"""Has SIGTERM unwind a rank's stack, because the next attempt will use the same locks.

A rank that only waits, as in a queue's `get` or at a barrier, would otherwise block that attempt.

multiprocessing's objects survive an exception while they wait, but not between their other steps.
A condition may have counted a sleeper that will never wake, or a lock may have been acquired with
nothing yet to release it. A signal that comes at such a moment is sent again a little later.
"""

import linecache
import signal
import sys
import threading
from multiprocessing import connection, queues, sharedctypes, synchronize
from types import FrameType
from typing import Any

_PAUSE = 0.005  # seconds
_MOST_TRIES = 200  # What lasts so long is a wait after all, or the user's action for a barrier.
_CLASSES_WITH_LOCKS = (
    sharedctypes.SynchronizedBase,
    synchronize.Barrier,
    synchronize.Condition,
    synchronize.Event,
    synchronize.SemLock,
)


def exit_on_sigterm() -> None:
    """Make SIGTERM raise SystemExit, unless the program has its own plans for that signal."""
    tries = 0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal tries
        tries += 1
        if tries >= _MOST_TRIES or not _is_between_steps(frame):
            tries = 0
            sys.exit(128 + number)
        timer = threading.Timer(_PAUSE, signal.pthread_kill, [threading.get_ident(), number])
        timer.daemon = True
        timer.start()

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, handle)


def _is_between_steps(frame: FrameType | None) -> bool:
    """Say whether an exception would damage an object, judging by its innermost method."""
    while frame is not None:
        code = frame.f_code
        owner: Any = frame.f_locals.get("self")
        if issubclass(type(owner), connection.Connection):  # A queue waits in its pipe.
            return False
        if code is queues.Queue.get.__code__:
            return bool(owner._rlock._semlock._is_mine())
        if code is synchronize.SemLock.__enter__.__code__:
            return bool(owner._semlock._is_mine())
        if code is synchronize.Condition.wait.__code__:
            return "_wait_semaphore" not in linecache.getline(code.co_filename, frame.f_lineno)
        if issubclass(type(owner), _CLASSES_WITH_LOCKS):
            return True
        frame = frame.f_back
    return False
