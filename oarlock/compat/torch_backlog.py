"""Holds back a call for a moment, so that the thread that is about to wait for it can do it itself.

Through shared memory a call is only work for the CPU, so another thread gains nothing while the
ranks have the cores busy. It even loses, because it must wait for a core and for the GIL. But
PyTorch starts every recv in the background, and so does DDP with the all-reduces of a backward
pass, although it is soon going to wait for them.

Whoever starts another recv or collective, or waits for any other call, must first `release` those
that are held.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from oarlock import interrupts
from oarlock.kernels.tasks import Task

# A call that has been held for this many seconds goes to the background after all. So it overlaps
# with a long computation, and no other rank can wait for it for good.
_PATIENCE = 0.02


class _Held(NamedTuple):
    task: Task[Any]
    run: Callable[[], Any]
    submit: Callable[[], Task[Any]]


class Backlog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._held: list[_Held] = []
        self._batch: object = None
        self._held_since = 0.0
        self._is_watched = False

    def hold(
        self, batch: object, run: Callable[[], Any], submit: Callable[[], Task[Any]]
    ) -> Task[Any]:
        """Return the task of a call that `run` would do at once, and `submit` in the background.

        Only calls of the same `batch` are held together. Whoever waits for one does them all.
        """
        task: Task[Any] = Task()
        with self._lock:
            if batch != self._batch:
                self.release()
            if not self._held:
                self._batch = batch
                self._held_since = time.monotonic()
            if not self._is_watched:
                threading.Thread(target=self._watch, name="oarlock", daemon=True).start()
                self._is_watched = True
            self._held.append(_Held(task, run, submit))
        return task

    def release(self) -> None:
        """Start the held calls in the background."""
        with self._lock:
            while self._held:
                with interrupts.deferred:
                    _submit(self._held.pop(0))

    def before_wait(self, task: Task[Any]) -> None:
        """Do the held calls on this thread if the task is among them, and else release them."""
        with self._lock:
            if not any(each.task is task for each in self._held):
                if not task.done():
                    self.release()
                return
            held, self._held = self._held, []
        try:
            while held:
                _run(held.pop(0))
        finally:
            for each in held:  # An interrupt has left these, and their tasks must still end.
                _submit(each)

    def _watch(self) -> None:
        """Release calls that have been held for too long, until no more have come for a while."""
        while True:
            time.sleep(_PATIENCE)
            with self._lock:
                age = time.monotonic() - self._held_since
                if age > _PATIENCE:
                    self.release()
                if age > 10 * _PATIENCE:
                    self._is_watched = False
                    return


def _run(held: _Held) -> None:
    try:
        result = held.run()
    except BaseException as error:
        held.task._needs_no_warning = True  # The caller is the one who waits for it.
        held.task.set_exception(error)
        if interrupts.is_interrupt(error):
            raise
    else:
        held.task.set_result(result)


def _submit(held: _Held) -> None:
    try:
        held.submit().add_done_callback(partial(_pass_outcome, held.task))
    except Exception as error:
        held.task.set_exception(error)


def _pass_outcome(task: Task[Any], done: Task[Any]) -> None:
    if error := done.exception():
        task.set_exception(error)
    else:
        task.set_result(done.result())


backlog = Backlog()
os.register_at_fork(after_in_child=backlog.reset)
