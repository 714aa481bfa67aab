"""The handle that torch.distributed gets for each call of the oarlock backend."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from oarlock.compat.torch_errors import for_torch
from oarlock.kernels.tasks import Task

Tensors = Sequence[Any]
_Class = TypeVar("_Class", bound=type)


def never_compiled(kind: _Class) -> _Class:
    """Keep `torch.compile` out of a class's methods and all that they call, as if they were C++.

    `torch.compiler.disable` would import the compiler, which takes a second or two.
    """
    if torch.__version__ >= "2.7":  # PyTorch's string compares as a version.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for member in vars(kind).values():
            function = getattr(member, "fget", member)
            if hasattr(function, "__code__"):
                frames.set_code_exec_strategy(function.__code__, skip)
    return kind


@never_compiled
class Work(dist.Work):  # type: ignore[misc]
    """PyTorch's handle on a call. It has no task if the call was done at once."""

    advice = ""  # for an error of the call itself
    source: Callable[[], int] | None = None  # For a recv, this returns the rank that has sent.

    def __init__(self, results: Tensors, task: Task[Any] | None = None) -> None:
        super().__init__()
        self.task = task
        self._results = list(results)
        self._future: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.task is not None:
            seconds = None
            if timeout:  # To PyTorch, a timeout of zero means none.
                seconds = timeout.total_seconds()
            try:
                self.task.wait(seconds)
            except Exception as error:
                raise for_torch(error, self.advice) from error.__cause__
        return True

    def is_completed(self) -> bool:
        return self.task is None or self.task.done()

    def exception(self) -> BaseException | None:
        if self.task is None or not self.task.done():
            return None
        return self.task.exception()

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> Tensors:
        return self._results

    def _source_rank(self) -> int:
        if self.source is None:
            raise RuntimeError("only the work of a recv has a source rank")
        self.wait()
        return self.source()

    source_rank = _source_rank

    def get_future(self) -> Any:
        if self._future is None:
            self._future = _future_of(self.task, self._results)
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


def profiled(title: str, inputs: Tensors, start: Callable[[], Work]) -> Work:
    """Start a call, and show it to PyTorch's profiler as an event that lasts until it is done.

    The event ends on another thread, as Gloo's do. The profiler then knows that it may overlap the
    caller's later operators, and does not take it for their parent.
    """
    event = torch.autograd._record_function_with_args_enter(title, *inputs)
    ended = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
    try:
        work = start()
    except BaseException:
        ended.set_result(None)
        raise
    call = work.task
    # Whoever waits for the work also waits for the event, which must end before the profiler does.
    work.task = both = Task()

    def end_event() -> None:
        error = None
        if call is not None:
            error = call.exception()
        ended.set_result(None)
        if error is None:
            both.set_result(None)
        else:
            both.set_exception(error)

    threading.Thread(target=end_event, name="oarlock", daemon=True).start()
    return work
