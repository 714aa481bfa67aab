"""Writes from a thread, so that a slow reader or disk never holds up the agent's loop.

The console cannot be made non-blocking instead, because that mode is shared with other programs.
"""

import errno
import os
import queue
import select
import threading
from collections.abc import Callable
from functools import partial

from oarlock.launcher.base.loop import Callback, Loop

_QUEUE_LIMIT = 2 << 20  # bytes
_BYTES_PER_TASK = 500  # the memory that a queued task takes, besides its data


class Writer:
    """A queue of writes, and the thread that does them in order.

    Call its methods only from the loop's thread. Its callbacks, `on_error` included, run there too.

    After an error, a descriptor's later data is dropped. With `of_lines` it is tried all the same,
    because a full disk may get room again, and lines make sense without those before them.
    """

    def __init__(
        self, loop: Loop, on_error: Callable[[int, OSError], None], of_lines: bool = False
    ) -> None:
        self._of_lines = of_lines
        self._loop = loop
        self._on_error = on_error
        self._queue: queue.SimpleQueue[tuple[Callback, int]] = queue.SimpleQueue()
        self._failed_descriptors: set[int] = set()
        self._torn_descriptors: set[int] = set()  # An error has cut their last line short.
        self._idle_callbacks: list[Callback] = []
        # Each thread changes only one of these two totals, so they need no lock.
        self._bytes_queued = 0
        self._bytes_written = 0
        # The thread starts now, because the ranks may later use up the limit on threads.
        threading.Thread(target=self._run_tasks, daemon=True).start()

    @property
    def full(self) -> bool:
        """Whether callers should stop writing for now. The queue itself never refuses anything."""
        return self._bytes_queued - self._bytes_written > _QUEUE_LIMIT

    @property
    def idle(self) -> bool:
        """Whether everything that was queued is done."""
        return self._bytes_queued == self._bytes_written

    def write(self, descriptor: int, data: bytes) -> None:
        """Queue a write. Only a descriptor's first error is reported."""
        if data:
            self.submit(partial(self._write_all, descriptor, data), len(data))

    def submit(self, job: Callback, size: int = 0) -> None:
        """Queue any function that may block. `size` is the number of bytes that it holds on to."""
        cost = size + _BYTES_PER_TASK
        self._bytes_queued += cost
        self._queue.put((job, cost))

    def when_idle(self, callback: Callback) -> None:
        """Call `callback` once, the next time that the writer is idle."""
        self._idle_callbacks.append(callback)
        self._loop.soon(self._run_idle_callbacks)

    def wake_when_idle(self) -> None:
        """Make the loop turn when the writer is idle, for a caller that waits in `run_until`."""
        if not self._idle_callbacks:
            self.when_idle(lambda: None)

    def _run_idle_callbacks(self) -> None:
        while self.idle and self._idle_callbacks:
            callback = self._idle_callbacks.pop(0)
            callback()

    # The methods below run on the writer's own thread.

    def _run_tasks(self) -> None:
        while True:
            task, cost = self._queue.get()
            task()
            self._bytes_written += cost
            if self._idle_callbacks and self.idle:
                self._loop.soon(self._run_idle_callbacks)

    def _write_all(self, descriptor: int, data: bytes) -> None:
        has_failed = descriptor in self._failed_descriptors
        if has_failed and not self._of_lines:
            return
        if descriptor in self._torn_descriptors:
            data = b"\n" + data
        done = 0
        try:
            while done < len(data):
                done += _write_some(descriptor, memoryview(data)[done:])
        except OSError as error:
            if done and not data.endswith(b"\n", 0, done):
                self._torn_descriptors.add(descriptor)
                done = 0
            if not has_failed:
                self._failed_descriptors.add(descriptor)
                self._loop.soon(partial(self._on_error, descriptor, error))
        if done:
            self._torn_descriptors.discard(descriptor)


def advice(error: OSError) -> str:
    """Return what the user can do about a write that has failed."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "make room on that disk"
    if error.errno == errno.EFBIG:
        return "raise the limit on a file's size (ulimit -f)"
    return "check that it can be written"


def _write_some(descriptor: int, data: memoryview) -> int:
    try:
        return os.write(descriptor, data)
    except BlockingIOError:  # The descriptor is non-blocking, perhaps because of another program.
        writable = select.poll()
        writable.register(descriptor, select.POLLOUT)
        writable.poll()
        return 0
