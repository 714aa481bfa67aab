"""Keeps calls in order, whether or not their callers wait for them."""

import atexit
import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from oarlock.errors import Error

if TYPE_CHECKING:
    from oarlock.kernels.tasks import Task

EXITING = "exiting"  # the scope that a rank gives up when its script has ended
_IDLE = 5.0  # seconds after which a lane's thread ends

_unfinished: dict[object, Callable[[], None]] = {}  # the work that other ranks depend on
_finishing = threading.Condition()


class Lane:
    """A blocking call runs on its caller's thread, unless earlier ones are still queued."""

    def __init__(self, on_queued: Callable[[bool], None] = lambda _: None) -> None:
        self._on_queued = on_queued
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[tuple[Task, Callable[[], Any], object]] = queue.SimpleQueue()
        self._pending = 0
        self._thread: threading.Thread | None = None

    def run(self, work: Callable[[], Any]) -> Any:
        if not self._pending:
            return work()
        if threading.current_thread() is self._thread:
            raise Error("a task's callback cannot wait for a later call; pass wait=False")
        return self.submit(work).wait()

    def submit(self, work: Callable[[], Any], at_exit: Callable[[], None] | None = None) -> "Task":
        """With `at_exit`, a script that ends normally calls that, and then waits for the work."""
        from oarlock.kernels.tasks import Task  # few scripts need it, and it takes 10 ms

        task, key = Task(), object()
        if at_exit:
            _unfinished[key] = at_exit
        with self._lock:
            self._pending += 1
            self._on_queued(True)
            self._queue.put((task, work, key))
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="oarlock", daemon=True)
                self._thread.start()
        return task

    def _serve(self) -> None:
        while True:
            try:
                self._do_next()
            except queue.Empty:
                with self._lock:
                    if not self._pending:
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


@atexit.register
def _finish_at_exit() -> None:
    if hasattr(sys, "last_value") or not _unfinished:  # the first means that the script failed
        return
    for announce in set(_unfinished.copy().values()):
        announce()
    with contextlib.suppress(KeyboardInterrupt), _finishing:
        _finishing.wait_for(lambda: not _unfinished)


os.register_at_fork(after_in_child=_unfinished.clear)
