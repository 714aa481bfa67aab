"""Limits how long a trial may wait, on a clock that runs slower when the machine is busy."""

import contextlib
import math
import os
import signal
import threading
import time
from pathlib import Path

_TICK = 0.1


class Late(BaseException):
    """This is no `Exception`, so that the code in which it is raised does not swallow it."""


class Deadline:
    """A thread keeps the time, and interrupts the main thread wherever that is waiting."""

    def __init__(self):
        self.longest_stall = 0.0  # For so long, the machine has not let the thread run.
        self._now = 0.0
        self._due = math.inf
        signal.signal(signal.SIGUSR2, self._raise)
        threading.Thread(target=self._keep_time, daemon=True).start()

    @contextlib.contextmanager
    def within(self, seconds):
        """Raise `Late` in the block, once it has taken what a quiet machine does in this time."""
        self._due = self._now + seconds
        try:
            yield
        finally:
            self._due = math.inf

    def _raise(self, *_):
        if self._now > self._due:
            self._due = self._now + 5  # Some waits, such as a pool's, end only at a second try.
            raise Late("it has taken too long")

    def _keep_time(self):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            before = time.monotonic()
            time.sleep(_TICK)
            self.longest_stall = max(self.longest_stall, time.monotonic() - before - _TICK)
            self._now += _TICK * _share_of_a_core()
            if self._now > self._due:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR2)


def _share_of_a_core():
    """Return how much of a core each thread gets that wants one right now."""
    runnable = int(Path("/proc/loadavg").read_text().split()[3].split("/")[0])
    return min(1, os.cpu_count() / runnable)
