"""Writes from a thread, so that a slow reader or disk never holds up the agent's loop.

The console cannot be made non-blocking instead: that mode is shared with other programs.
"""

import os
import queue
import select
import threading
from collections.abc import Callable
from functools import partial

from oarlock.launcher.base.loop import Callback, Loop

_FULL = 2 << 20  # bytes in the queue


class Writer:
    def __init__(self, loop: Loop, on_error: Callable[[int, OSError], None]) -> None:
        self._loop = loop
        self._on_error = on_error
        self._queue: queue.SimpleQueue[tuple[Callback, int]] = queue.SimpleQueue()
        self._failed: set[int] = set()
        # Each thread changes only one of the two counts, so they need no lock.
        self._queued = self._written = 0
        self._waiting: list[Callback] = []

    @property
    def full(self) -> bool:
        return self._queued - self._written > _FULL

    @property
    def idle(self) -> bool:
        return self._queued == self._written

    def write(self, descriptor: int, data: bytes) -> None:
        """After an error, which is reported once, that descriptor's data is dropped."""
        if data:
            self.submit(partial(self._write, descriptor, data), len(data))

    def submit(self, job: Callback, size: int = 0) -> None:
        if not self._queued:
            threading.Thread(target=self._work, daemon=True).start()
        cost = size + 500  # a queued job takes memory too
        self._queued += cost
        self._queue.put((job, cost))

    def when_idle(self, callback: Callback) -> None:
        self._waiting.append(callback)
        self._loop.soon(self._notify)

    def wake_when_idle(self) -> None:
        if not self._waiting:
            self.when_idle(lambda: None)

    def _notify(self) -> None:
        while self.idle and self._waiting:
            self._waiting.pop(0)()

    def _work(self) -> None:
        while True:
            job, cost = self._queue.get()
            job()
            self._written += cost
            if self._waiting and self.idle:
                self._loop.soon(self._notify)

    def _write(self, descriptor: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest and descriptor not in self._failed:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:  # another program made it non-blocking
                select.select([], [descriptor], [])
            except OSError as error:
                self._failed.add(descriptor)
                self._loop.soon(partial(self._on_error, descriptor, error))
