"""Keeps calls in order, whether or not their callers wait for them."""

import atexit
import collections
import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oarlock.kernels.tasks import Task

_GATHER = 0.001  # seconds between looks at an open batch
_LINGER = 0.02  # seconds for which a batch stays open after its last job
_IDLE = 0.2  # seconds after which a lane's thread ends, and lets its group go

_unfinished: dict[object, Callable[[], None]] = {}  # the work that other ranks depend on
_finishing = threading.Condition()


class WorkQueue:
    """A blocking call runs on its caller's thread, unless earlier ones are still queued.

    A `lasting` lane has its thread from the start, and keeps it. It is for work that may first come
    at exit, when early releases of Python 3.12 start no threads.
    """

    def __init__(
        self, on_queued: Callable[[bool], None] = lambda _: None, *, lasting: bool = False
    ) -> None:
        self._lasting = lasting
        self._on_queued = on_queued
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Task, Callable[[], Any], object]] = queue.SimpleQueue()
        self._pending = 0
        self._on_next: Callable[[], None] | None = None
        self._thread: threading.Thread | None = None
        self._staff()

    def run(self, work: Callable[[], Any]) -> Any:
        if not self._pending or self._is_serving():
            return work()
        wanted = True
        try:
            return self.submit(lambda: wanted and work()).wait()
        finally:
            wanted = False  # a call that was interrupted before its turn was never made

    def submit(
        self,
        work: Callable[[], Any],
        at_exit: Callable[[], None] | None = None,
        on_next: Callable[[], None] | None = None,
    ) -> "Task":
        """With `at_exit`, a script that ends normally calls that, and then waits for the work.

        `on_next` is called as soon as other work is submitted behind this.
        """
        from oarlock.kernels.tasks import Task  # few scripts need it, and it takes 10 ms

        task, key = Task(self.step_aside), object()
        with self._lock:
            self._on_queued(True)
            if self._on_next:
                self._on_next()
            self._on_next = on_next
            self._pending += 1
            if at_exit:
                _unfinished[key] = at_exit
            self._queue.put((task, work, key))
            self._staff()
        return task

    def _is_serving(self) -> bool:
        with self._lock:
            return self._thread is threading.current_thread()

    def _staff(self) -> None:
        if (self._pending or self._lasting) and not self._thread:
            thread = threading.Thread(target=self._serve, name="oarlock", daemon=True)
            thread.start()
            self._thread = thread

    def step_aside(self) -> None:
        """Before a task's callback, which may wait for a later task."""
        with self._lock:
            if self._thread is threading.current_thread():
                self._thread = None
                with contextlib.suppress(RuntimeError):  # If none can start, this one goes on.
                    self._staff()

    def _serve(self) -> None:
        me = threading.current_thread()
        while True:
            idle = False
            try:
                self._do_next()
            except queue.Empty:
                idle = True
            with self._lock:
                self._thread = self._thread or me
                if self._thread is not me:
                    return
                if idle and not self._pending:
                    self._thread = None
                    return

    def _do_next(self) -> None:
        task, work, key = self._queue.get(timeout=None if self._lasting else _IDLE)
        result = failure = None
        try:
            result = work()
        except BaseException as error:
            failure = error
        with self._lock:  # before the task is done, so that its waiter finds the lane free
            self._pending -= 1
            self._on_queued(bool(self._pending))
        if failure:
            task.set_exception(failure)
        else:
            task.set_result(result)
        # A framework's destructors may not run on this thread once the interpreter shuts down.
        del task, work, result, failure
        with _finishing:
            _unfinished.pop(key, None)
            _finishing.notify_all()


class Batch:
    """Many small jobs for a lane, in their order among its other work.

    Waking a thread for each job would cost the caller more than the job is worth. So a batch is one
    piece of the lane's work, which takes on jobs until they stop coming or other work is submitted.
    `handle` gets lists of them.
    """

    def __init__(
        self,
        lane: WorkQueue,
        first_job: Any,
        handle: Callable[[list[Any]], None],
        at_exit: Callable[[], None],
    ) -> None:
        self.jobs = collections.deque([first_job])
        self.is_open = True
        self._handle = handle
        self._lock = threading.Lock()
        self._closed = threading.Event()
        lane.submit(self._run, at_exit, on_next=self.close)

    def add(self, job: Any) -> bool:
        """Add the job and return True, unless the batch has closed."""
        with self._lock:
            if self.is_open:
                self.jobs.append(job)
            return self.is_open

    def close(self) -> None:
        with self._lock:
            self.is_open = False
        self._closed.set()

    def _run(self) -> None:
        closes_at = time.monotonic() + _LINGER
        while self.is_open or self.jobs:
            self._closed.wait(_GATHER)
            if self.jobs:
                self._handle([self.jobs.popleft() for _ in range(len(self.jobs))])
                closes_at = time.monotonic() + _LINGER
            elif time.monotonic() > closes_at:
                self.close()


def script_has_failed() -> bool:
    """At exit, say whether the script has ended with an exception."""
    return hasattr(sys, "last_value")


@atexit.register
def finish() -> bool:
    """At exit, waits for the work that other ranks depend on. False if the script has failed."""
    if script_has_failed():
        return False
    for announce in set(_unfinished.copy().values()):
        announce()
    with contextlib.suppress(KeyboardInterrupt), _finishing:
        _finishing.wait_for(lambda: not _unfinished)
    return not _unfinished


def forget() -> None:
    """Nothing that is queued now will be waited for at exit."""
    _unfinished.clear()


os.register_at_fork(after_in_child=forget)
