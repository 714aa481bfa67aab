"""The agent's event loop. asyncio would do, but importing it takes as long as starting a rank."""

import contextlib
import heapq
import itertools
import os
import selectors
import signal
from collections import deque
from collections.abc import Callable

from oarlock.launcher.base.clock import Clock

Callback = Callable[[], object]

_LONGEST_SLEEP = 86400  # The system call overflows on a timeout of several weeks.


class Loop:
    """Runs callbacks for descriptors, timers and signals, all on the main thread.

    The agent's code reads from top to bottom: wherever it must wait, it calls `run_until`, and
    the callbacks run in the meantime.
    """

    def __init__(self) -> None:
        self.clock = Clock()
        self._selector = selectors.DefaultSelector()
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()  # This keeps timers that are due together in order.
        self._ready: deque[Callback] = deque()
        # Signals and other threads wake the loop by writing to this pipe.
        wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(wakeup_reader, lambda: os.read(wakeup_reader, 4096))
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)

    def watch(self, descriptor: int, on_readable: Callback) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def unwatch(self, descriptor: int) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)

    def write_and_close(self, descriptor: int, data: bytes) -> None:
        """Write to a pipe or a socket as fast as its reader allows, and then close the descriptor.

        It is made non-blocking, so it must not be one that another program writes to.
        """
        rest = memoryview(data)

        def write() -> None:
            nonlocal rest
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                return
            except OSError:  # The reader has gone.
                rest = rest[:0]
            if not rest:
                self.unwatch(descriptor)
                os.close(descriptor)

        os.set_blocking(descriptor, False)
        self._selector.register(descriptor, selectors.EVENT_WRITE, write)
        write()

    def on_signal(self, number: int, callback: Callback) -> None:
        signal.signal(number, lambda *_: self.soon(callback))

    def soon(self, callback: Callback) -> None:
        """Run a callback in the loop's next turn. Any thread may call this."""
        self._ready.append(callback)
        with contextlib.suppress(BlockingIOError):
            os.write(self._wakeup_writer, b"\0")

    def after(self, seconds: float, callback: Callback) -> None:
        """Run a callback after so many seconds of real time, even if the job's clock is paused."""
        heapq.heappush(self._timers, (self.clock.now() + seconds, next(self._order), callback))

    def run_until(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Run callbacks until `done()` is true. Return False if the timeout passes first.

        The timeout counts the job's time, so it cannot pass while the clock is paused.
        """
        start = self.clock.now()
        while not done():
            left = None
            if timeout is not None:
                left = timeout - self.clock.since(start)
                if left <= 0:
                    return False
            if self.clock.paused:
                left = None
            self.turn(left)
        return True

    def turn(self, timeout: float | None) -> None:
        """Wait for at most `timeout` seconds, and handle whatever is ready."""
        sleep: float = _LONGEST_SLEEP
        if timeout is not None:
            sleep = min(sleep, timeout)
        if self._timers:
            sleep = min(sleep, max(0.0, self._timers[0][0] - self.clock.now()))
        self._poll(sleep)
        while self._timers and self._timers[0][0] <= self.clock.now():
            _, _, callback = heapq.heappop(self._timers)
            callback()
        while self._ready:
            self._ready.popleft()()

    def _poll(self, seconds: float) -> None:
        watched = self._selector.get_map()
        for key, _ in self._selector.select(seconds):
            if watched.get(key.fd) is key:  # An earlier callback may have closed the descriptor.
                key.data()
