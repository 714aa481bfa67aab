"""The Task that a call returns with `wait=False`."""

import concurrent.futures
import logging
import math
import operator
import threading
import time
import weakref
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from oarlock import interrupts
from oarlock.kernels import unseen_errors
from oarlock.kernels.cancellation import GroupDropped

if TYPE_CHECKING:
    import typing_extensions

    # The default lets an annotation say just `Task`. Python's own TypeVar has one only from 3.13.
    Result = typing_extensions.TypeVar("Result", default=Any)
else:
    Result = TypeVar("Result")


class _Condition(threading.Condition):
    """Is entered and left without Python code, in which an interrupt could leave it locked."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class Task(concurrent.futures.Future[Result]):
    """A call in progress. It is a `concurrent.futures.Future` that cannot be cancelled."""

    def __init__(self, before_callback: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._condition = _Condition()
        # The bound method is held weakly. A WeakMethod would run Python code when that is freed.
        self._before_callback: tuple[Callable[[Any], None], weakref.ref[Any]] | None = None
        if isinstance(before_callback, MethodType):
            self._before_callback = before_callback.__func__, weakref.ref(before_callback.__self__)
        self._check_waiter: Callable[[], None] | None = None  # It raises if a wait could not end.
        self._is_seen = False
        # Callers wait for this lock, because `Condition.wait` does not survive an interrupt.
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        super().add_done_callback(_wake_waiters)
        # Marking the task as running forbids cancelling it, because the other ranks count on it.
        self.set_running_or_notify_cancel()

    def wait(self, timeout: float | None = None) -> Result:
        """Return or raise what the blocking call would. After a TimeoutError the call goes on."""
        if not self._await_end(timeout):
            raise TimeoutError(f"the call is still in progress after {timeout:g} s")
        return self.result()

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self._await_end(timeout):
            raise concurrent.futures.TimeoutError
        if self._exception is not None:
            self._needs_no_warning = True
        return self._exception

    def add_done_callback(self, fn: "Callable[[Task[Result]], object]") -> None:
        def call(task: Any) -> None:
            if task._before_callback is not None:
                function, reference = task._before_callback
                owner = reference()
                if owner is not None:
                    function(owner)
            fn(task)

        with interrupts.deferred, self._condition:
            if not self.done():
                super().add_done_callback(call)
                return
        try:
            call(self)
        except Exception as error:
            if interrupts.is_interrupt(error):
                raise
            logging.getLogger("concurrent.futures").exception("a callback of %r failed", self)

    def set_exception(self, exception: BaseException | None) -> None:
        # A rank that drops its groups means for their tasks to fail, and needs no warning.
        if exception is not None and not isinstance(exception, GroupDropped):
            unseen_errors.add(self, exception)
            if self._is_seen:
                unseen_errors.discard(self)
        super().set_exception(exception)

    @property
    def _needs_no_warning(self) -> bool:
        """Whether the user has seen the failure, or learns of any in another way."""
        return self._is_seen

    @_needs_no_warning.setter
    def _needs_no_warning(self, value: bool) -> None:
        self._is_seen = value
        unseen_errors.discard(self)

    def _await_end(self, timeout: float | None) -> bool:
        """Wait for the task to be done, and say whether it is."""
        if self.done():
            return True
        deadline = math.inf
        if timeout is not None:
            deadline = time.monotonic() + timeout
        # One long wait could sleep through Ctrl-C: if the signal came just before the sleep, or if
        # a library such as NVRTC has asked for system calls to restart.
        while not self.done():
            seconds = min(deadline - time.monotonic(), interrupts.DELIVERY_INTERVAL)
            if seconds <= 0:
                return False
            if self._check_waiter is not None:
                self._check_waiter()
            if self._unfinished.acquire(True, seconds):
                self._unfinished.release()
            else:
                interrupts.deliver()
        return True


def _wake_waiters(task: Any) -> None:
    task._unfinished.release()
