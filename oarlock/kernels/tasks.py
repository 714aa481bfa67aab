"""The Task that a call returns with `wait=False`."""

import concurrent.futures
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from oarlock.kernels.cancellation import GroupDropped

if TYPE_CHECKING:
    import typing_extensions

    # The default lets an annotation say just `Task`. Python's own TypeVar has one only from 3.13.
    Result = typing_extensions.TypeVar("Result", default=Any)
else:
    Result = TypeVar("Result")

# A wait without a timeout can sleep through Ctrl-C: if the signal comes just before the sleep, or
# if a library such as NVRTC has asked for system calls to restart. So waits are cut into pieces of
# this many seconds.
_SIGNAL_CHECK = 0.25


class Task(concurrent.futures.Future[Result]):
    """A call in progress. It is a `concurrent.futures.Future` that cannot be cancelled."""

    def __init__(self, before_callback: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._before_callback = None
        if before_callback is not None:
            self._before_callback = weakref.WeakMethod(before_callback)
        self._unseen_error: BaseException | None = None
        self._needs_no_warning = False  # True if the user learns of a failure in another way.
        # Marking the task as running forbids cancelling it, because the other ranks count on it.
        self.set_running_or_notify_cancel()

    def wait(self, timeout: float | None = None) -> Result:
        """Return or raise what the blocking call would. After a TimeoutError the call goes on."""
        if timeout is not None and not concurrent.futures.wait([self], timeout).done:
            raise TimeoutError(f"the call is still in progress after {timeout:g} s")
        return self.result()

    def result(self, timeout: float | None = None) -> Result:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout is None:
            with self._condition:
                while not self.done():
                    self._condition.wait(_SIGNAL_CHECK)
        error = super().exception(timeout)
        self._unseen_error = None
        return error

    def add_done_callback(self, fn: "Callable[[Task[Result]], object]") -> None:
        def call(task: Any) -> None:
            if task._before_callback is not None:
                before_callback = task._before_callback()
                if before_callback is not None:
                    before_callback()
            fn(task)

        super().add_done_callback(call)

    def set_exception(self, exception: BaseException | None) -> None:
        # A rank that drops its groups means for their tasks to fail, and needs no warning.
        if not isinstance(exception, GroupDropped):
            self._unseen_error = exception
        super().set_exception(exception)

    def __del__(self) -> None:
        # An interrupt can leave a task whose constructor has not finished.
        error = getattr(self, "_unseen_error", None)
        if error is not None and not self._needs_no_warning:
            print(
                f"oarlock: warning: nobody waited for a call that failed: "
                f"{type(error).__name__}: {error}",
                file=sys.stderr,
            )
