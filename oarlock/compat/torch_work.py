"""The handle that torch.distributed gets for each call of the oarlock backend."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from oarlock.compat.torch_backlog import backlog
from oarlock.compat.torch_errors import raise_for_torch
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

    def __init__(
        self, results: Tensors, task: Task[Any] | None = None, is_recv: bool = False
    ) -> None:
        super().__init__()
        self.task = self._own_task = task  # The profiler may put another task in the first place.
        self._results = list(results)
        self._is_recv = is_recv
        self._future: Any = None

    def before_wait(self) -> None:
        if self._own_task is not None:
            backlog.before_wait(self._own_task)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.task is None:
            return True
        seconds = None
        if timeout:  # To PyTorch, a timeout of zero means none.
            seconds = timeout.total_seconds()
            backlog.release()
        self.before_wait()
        try:
            self.task.wait(seconds)
        except Exception as error:
            raise_for_torch(error, self.advice)
        return True

    def is_completed(self) -> bool:
        backlog.release()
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
        if not self._is_recv or self._own_task is None:
            raise RuntimeError("only the work of a recv has a source rank")
        self.wait()
        return int(self._own_task.result()[1])

    source_rank = _source_rank

    def boxed(self) -> Any:
        """C++ would not keep a Python work alive, but this kind of work keeps its callback."""
        return torch._C._distributed_c10d.PythonCallbackWork(self.wait).boxed()

    def get_future(self) -> Any:
        if self._is_recv:  # Whoever waits for the future will not do the recv.
            backlog.release()
        if self._future is None:
            self._future = _future_of(self.task, self._results)
        return self._future


def _keep_work_for_reducer(reducer: Any, work: Any, *arguments: Any) -> None:
    """Under `join`, DDP's C++ reads the result of a work, which it cannot do for a Python one."""
    if isinstance(work, Work):
        work = torch._C._distributed_c10d._create_work_from_future(work.get_future())
    _keep_work(reducer, work, *arguments)


_keep_work = dist.Reducer._set_forward_pass_work_handle
dist.Reducer._set_forward_pass_work_handle = _keep_work_for_reducer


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
