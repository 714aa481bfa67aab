"""An event loop whose time is made up, so that a test of a deadline neither waits nor races."""

import itertools
from collections import deque

from oarlock.launcher.base.clock import Clock
from oarlock.launcher.base.loop import Loop

START = 1000.0


class FakeLoop(Loop):
    """Where the real loop would sleep, this one moves its clock forward.

    A test scripts what happens with `loop.after(seconds, callback)`. `loop.elapsed` says how much
    made-up time has passed.
    """

    def __init__(self):
        self.elapsed = 0.0
        self.clock = Clock(lambda: START + self.elapsed)
        self._timers = []
        self._order = itertools.count()
        self._ready = deque()

    def soon(self, callback):
        self._ready.append(callback)

    def advance(self, seconds):
        """Let so many seconds pass, running the timers that fall due, even while paused."""
        passed = []
        self.after(seconds, lambda: passed.append(True))
        self.run_until(lambda: passed)

    def _poll(self, seconds):
        if not self._ready:
            # The tiny step keeps rounding from leaving a deadline forever just out of reach.
            self.elapsed += seconds + 1e-9
        assert self.elapsed < 1e6, "the code under test is waiting for something that never comes"
