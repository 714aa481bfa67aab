"""What a call returns with `wait=False`."""

import concurrent.futures
import sys
import weakref
from collections.abc import Callable
from typing import Any


class Task(concurrent.futures.Future[Any]):
    """A call in progress. It is a `concurrent.futures.Future` that cannot be cancelled."""

    def __init__(self, before_callback: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._before_callback = before_callback and weakref.WeakMethod(before_callback)
        self._unseen: BaseException | None = None
        self._needs_no_warning = False  # if it fails while nobody waits for it
        self.set_running_or_notify_cancel()  # the other ranks count on it

    def wait(self, timeout: float | None = None) -> Any:
        """What the blocking call would return or raise. After a TimeoutError the call goes on."""
        if timeout is not None and not concurrent.futures.wait([self], timeout).done:
            raise TimeoutError(f"the call is still in progress after {timeout:g} s")
        return self.result()

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._unseen = None
        return error

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        def call(task: Any) -> None:
            if task._before_callback and (before := task._before_callback()):
                before()
            fn(task)

        super().add_done_callback(call)

    def set_exception(self, exception: BaseException | None) -> None:
        self._unseen = exception
        super().set_exception(exception)

    def __del__(self) -> None:
        if (error := self._unseen) and not self._needs_no_warning:
            print(
                f"oarlock: warning: nobody waited for a call that failed: "
                f"{type(error).__name__}: {error}",
                file=sys.stderr,
            )
