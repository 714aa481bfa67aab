"""The agent's event loop. asyncio would do, but importing it takes as long as starting a rank."""

import contextlib
import heapq
import itertools
import os
import selectors
import signal
import time
from collections import deque
from collections.abc import Callable

Callback = Callable[[], object]


class Clock:
    """The job's time, which stands still while the job is suspended or in a debugger."""

    def __init__(self) -> None:
        self._reasons: set[str] = set()
        self._pauses: list[tuple[float, float]] = []
        self._paused_at = 0.0

    @property
    def paused(self) -> bool:
        return bool(self._reasons)

    def set_paused(self, reason: str, paused: bool) -> None:
        was_paused = self.paused
        (self._reasons.add if paused else self._reasons.discard)(reason)
        if self.paused and not was_paused:
            self._paused_at = time.monotonic()
        elif was_paused and not self.paused:
            self._pauses.append((self._paused_at, time.monotonic()))

    def since(self, start: float) -> float:
        """For how long the job has run since a reading of time.monotonic()."""
        now = self._paused_at if self.paused else time.monotonic()
        idle = sum(end - max(start, begin) for begin, end in self._pauses if end > start)
        return max(0.0, now - start - idle)


class Loop:
    def __init__(self) -> None:
        self.clock = Clock()
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._ready: deque[Callback] = deque()
        alarm, self._ring = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(alarm, lambda: os.read(alarm, 4096))
        signal.set_wakeup_fd(self._ring, warn_on_full_buffer=False)

    def watch(self, descriptor: int, on_readable: Callback) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def unwatch(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)

    def on_signal(self, number: int, callback: Callback) -> None:
        signal.signal(number, lambda *_: self.soon(callback))

    def soon(self, callback: Callback) -> None:
        """Safe to call from any thread."""
        self._ready.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._ring, b"\0")

    def after(self, seconds: float, callback: Callback) -> None:
        """In real time, whether the job's clock runs or not."""
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def run_until(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """False if `timeout` seconds of the job's time pass first."""
        start = time.monotonic()
        while not done():
            left = None if timeout is None else timeout - self.clock.since(start)
            if left is not None and left <= 0:
                return False
            self.turn(None if self.clock.paused else left)
        return True

    def turn(self, timeout: float | None) -> None:
        """Wait for at most `timeout` seconds, and handle whatever is ready."""
        if self._timers:
            due = max(0.0, self._timers[0][0] - time.monotonic())
            timeout = due if timeout is None else min(timeout, due)
        watched = self._selector.get_map()
        for key, _ in self._selector.select(None if timeout is None else min(timeout, 86400)):
            if watched.get(key.fd) is key:  # an earlier callback may have closed it
                key.data()
        while self._timers and self._timers[0][0] <= time.monotonic():
            heapq.heappop(self._timers)[2]()
        while self._ready:
            self._ready.popleft()()
