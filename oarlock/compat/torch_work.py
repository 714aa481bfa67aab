"""The handle that torch.distributed gets for each call of the oarlock backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from oarlock.kernels.tasks import Task

Tensors = Sequence[Any]


class Work(dist.Work):  # type: ignore[misc]
    """PyTorch's handle on a call. It has no task if the call was done at once."""

    def __init__(self, results: Tensors, task: Task[Any] | None = None) -> None:
        super().__init__()
        self._task = task
        self._results = list(results)
        self._future: Any = None
        # `wait` raises its errors inside this context, which may replace them.
        self.errors: Callable[[], AbstractContextManager[None]] = nullcontext

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = None
        if timeout:  # To PyTorch, a timeout of zero means none.
            seconds = timeout.total_seconds()
        if self._task is not None:
            with self.errors():
                self._task.wait(seconds)
        return True

    def is_completed(self) -> bool:
        return self._task is None or self._task.done()

    def exception(self) -> BaseException | None:
        if self._task is None or not self._task.done():
            return None
        return self._task.exception()

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> Tensors:
        return self._results

    def get_future(self) -> Any:
        if self._future is None:
            self._future = _future_of(self._task, self._results)
        return self._future


def _future_of(task: Task[Any] | None, results: Tensors) -> Any:
    done = torch.futures.Future()
    if task is None:
        done.set_result(results)
        return done

    def results_or_error(_: object) -> Tensors:
        task.result()
        return results

    # PyTorch's C++ sees a future as failed only if the error was raised inside `then`.
    future = done.then(results_or_error)
    task.add_done_callback(lambda _: done.set_result(None))
    return future
