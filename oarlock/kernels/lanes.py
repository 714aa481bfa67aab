"""Keeps calls in order, whether or not their callers wait for them."""

import atexit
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

_GATHER = 0.001  # seconds for which a batch stays open
_IDLE = 0.2  # seconds after which a lane's thread ends, and lets its group go

_unfinished: dict[object, Callable[[], None]] = {}  # the work that other ranks depend on
_finishing = threading.Condition()


class Lane:
    """A blocking call runs on its caller's thread, unless earlier ones are still queued."""

    def __init__(self, on_queued: Callable[[bool], None] = lambda _: None) -> None:
        self._on_queued = on_queued
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Task, Callable[[], Any], object]] = queue.SimpleQueue()
        self._pending = 0
        self.submitted = 0
        self._thread: threading.Thread | None = None

    def run(self, work: Callable[[], Any]) -> Any:
        if not self._pending:
            return work()
        wanted = True
        try:
            return self.submit(lambda: wanted and work()).wait()
        finally:
            wanted = False  # a call that was interrupted before its turn was never made

    def submit(self, work: Callable[[], Any], at_exit: Callable[[], None] | None = None) -> "Task":
        """With `at_exit`, a script that ends normally calls that, and then waits for the work."""
        from oarlock.kernels.tasks import Task  # few scripts need it, and it takes 10 ms

        task, key = Task(self._step_aside), object()
        with self._lock:
            self._on_queued(True)
            self.submitted += 1
            self._pending += 1
            if at_exit:
                _unfinished[key] = at_exit
            self._queue.put((task, work, key))
            self._staff()
        return task

    def _staff(self) -> None:
        if self._pending and not self._thread:
            self._thread = threading.Thread(target=self._serve, name="oarlock", daemon=True)
            self._thread.start()

    def _step_aside(self) -> None:
        """Before a task's callback, which may wait for a later task."""
        with self._lock:
            if self._thread is threading.current_thread():
                self._thread = None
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
        task, work, key = self._queue.get(timeout=_IDLE)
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


class Batches:
    """Many small jobs for a lane, in their order among its other work. A task each costs more."""

    def __init__(
        self, lane: Lane, handle: Callable[[Any], None], at_exit: Callable[[], None]
    ) -> None:
        self._lane = lane
        self._handle = handle
        self._at_exit = at_exit
        self._lock = threading.Lock()
        self._open: list[Any] | None = None
        self._place = 0  # of the open batch in the lane

    def add(self, item: Any) -> None:
        with self._lock:
            if self._open and self._place == self._lane.submitted:
                self._open.append(item)
            else:
                batch = [item]
                self._lane.submit(lambda: self._run(batch), self._at_exit)
                self._open, self._place = batch, self._lane.submitted

    def _run(self, batch: list[Any]) -> None:
        time.sleep(_GATHER)
        with self._lock:
            self._open = None if self._open is batch else self._open
        batch.reverse()
        while batch:
            self._handle(batch.pop())


@atexit.register
def finish() -> bool:
    """At exit, waits for the work that other ranks depend on. False if the script has failed."""
    if hasattr(sys, "last_value"):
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
