"""Keeps calls in order, whether or not their callers wait for them."""

import atexit
import collections
import contextlib
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock import interrupts, limits
from oarlock.kernels import unseen_errors
from oarlock.kernels.cancellation import CancellableWork

if TYPE_CHECKING:
    from oarlock.kernels.tasks import Task

Work = Callable[[], Any]

# All of these are in seconds.
_BATCH_INTERVAL = 0.001  # An open batch looks for new jobs this often.
_LINGER = 0.02  # A batch stays open for this long after its last job.
_IDLE = 0.2  # After this long without work a queue's thread ends, so that its group can be freed.
_TIME_TO_CANCEL = 1.0  # An interrupted caller waits at most this long for its call to stop.


class _Item(NamedTuple):
    task: "Task[Any]"
    work: Work
    key: object  # its key in `_needed_at_exit`


class _Needed(NamedTuple):
    """Unfinished work that other ranks depend on, and that a script must finish before it ends."""

    queue: "WorkQueue"
    announce_exit: Callable[[], None]


_needed_at_exit: dict[object, _Needed] = {}
_work_finished = threading.Condition()


class WorkQueue:
    """Runs pieces of work one at a time, in the order in which they were given.

    The queue starts its thread when work is submitted, and ends it when idle. A `lasting` queue has
    its thread from the start and keeps it. That is for work that may first come at exit, when early
    releases of Python 3.12 start no threads.

    `on_queued` is told whether any work is pending, each time that this may have changed.
    """

    def __init__(
        self, on_queued: Callable[[bool], None] = lambda _: None, *, lasting: bool = False
    ) -> None:
        self._is_lasting = lasting
        self._is_closed = False
        self._on_queued = on_queued
        self._lock = threading.RLock()  # Callers defer signals while they hold it.
        self._items: queue.SimpleQueue[_Item | None] = queue.SimpleQueue()  # None only wakes.
        self._pending = 0
        self._on_next: Callable[[], None] | None = None
        self._thread: threading.Thread | None = None
        with self._lock:
            self._start_thread_if_needed()

    def run(self, work: Work) -> Any:
        """Do the work and return its result, on the calling thread unless earlier work is pending.

        An interrupt has the same effect on either thread. Work whose turn has not come is never
        done, and work that is waiting for other ranks is abandoned.
        """
        if not self._pending or self._is_own_thread():
            return work()
        cancellable = CancellableWork(work)
        task = None
        try:
            with interrupts.deferred:
                task = self.submit(cancellable)
            return task.wait()
        except BaseException:
            cancellable.is_cancelled = True
            if task is not None and cancellable.has_started:
                task._await_end(_TIME_TO_CANCEL)
            raise

    @interrupts.defer
    def submit(
        self,
        work: Work,
        at_exit: Callable[[], None] | None = None,
        on_next: Callable[[], None] | None = None,
    ) -> "Task[Any]":
        """Have the queue's thread do the work, and return its task.

        With `at_exit`, a script that ends normally calls that function and then waits for the work.
        `on_next`, which is for a Batch, is called as soon as other work is submitted behind this.
        """
        # Few scripts need this module, and importing it takes 10 ms.
        from oarlock.kernels.tasks import Task

        item = _Item(Task(self.step_aside), work, key=object())
        with self._lock:
            if not self._thread:  # This comes first, so that a failure leaves nothing queued.
                with limits.explained():
                    self._start_thread()
            self._on_queued(True)
            if self._on_next:
                self._on_next()
            self._on_next = on_next
            self._pending += 1
            if at_exit and not self._is_closed:
                _needed_at_exit[item.key] = _Needed(self, at_exit)
            self._items.put(item)
        return item.task

    def step_aside(self) -> None:
        """Hand the queue to a new thread, so that this one can run a task's callback.

        A callback may wait for a later task, which would otherwise never get its turn.
        """
        if self._is_own_thread():
            with self._lock:
                self._thread = None
                # If no thread can be started, this one goes on serving after the callback.
                with contextlib.suppress(RuntimeError):
                    self._start_thread_if_needed()

    @interrupts.defer
    def close(self) -> None:
        """Let the thread end as soon as it runs out of work, and wait for none of that at exit."""
        with self._lock:
            self._is_closed = True
            self._is_lasting = False
            self._items.put(None)
            self._start_thread_if_needed()
        for key, needed in _needed_at_exit.copy().items():
            if needed.queue is self:
                _needed_at_exit.pop(key, None)

    def join(self, deadline: float) -> None:
        """After `close`, wait until the thread has ended or `time.monotonic()` is at `deadline`."""
        while time.monotonic() < deadline:
            thread = self._thread
            if thread is None or thread is threading.current_thread():
                return
            thread.join(_IDLE)

    def _is_own_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def _start_thread_if_needed(self) -> None:
        if (self._pending or self._is_lasting) and not self._thread:
            self._start_thread()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="oarlock", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._thread = None
            raise

    def _serve(self) -> None:
        this_thread = threading.current_thread()
        while True:
            did_work = self._do_next_item()
            with self._lock:
                if self._thread is None:  # It stepped aside, and no other thread has taken over.
                    self._thread = this_thread
                if self._thread is not this_thread:
                    return
                if (self._is_closed or not did_work) and self._items.empty():
                    self._thread = None
                    return

    def _do_next_item(self) -> bool:
        """Wait for an item and do it. Return False if none came."""
        timeout: float | None = _IDLE
        if self._is_lasting:
            timeout = None
        try:
            item = self._items.get(timeout=timeout)
        except queue.Empty:
            return False
        if item is None:
            return False
        result = failure = None
        try:
            result = item.work()
        except BaseException as error:
            failure = error
        # This comes before the task is done, so that the task's waiter finds the queue free.
        with self._lock:
            self._pending -= 1
            self._on_queued(bool(self._pending))
        if failure is not None:
            item.task.set_exception(failure)
        else:
            item.task.set_result(result)
        # A framework's destructors must not run on this thread once the interpreter shuts down. So
        # the item's objects are let go before the exit hook stops waiting for it.
        key = item.key
        del item, result, failure
        unseen_errors.warn()
        with _work_finished:
            _needed_at_exit.pop(key, None)
            _work_finished.notify_all()
        return True


class WorkQueues:
    """A queue for each key. Work under one key stays in order, and holds up no other key's work.

    A queue exists only while its thread does, so any number of keys can be used over time.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_closed = False
        self._queues: dict[Hashable, weakref.ref[WorkQueue]] = {}

    def run(self, key: Hashable, work: Work) -> Any:
        """Do what `WorkQueue.run` does, on the key's queue."""
        work_queue = self._find(key)
        if work_queue is None:
            return work()
        return work_queue.run(work)

    @interrupts.defer
    def submit(self, key: Hashable, work: Work, at_exit: Callable[[], None] | None) -> "Task[Any]":
        """Do what `WorkQueue.submit` does, on the key's queue."""
        with self._lock:
            work_queue = self._find(key)
            if work_queue is None:
                work_queue = WorkQueue()
                self._queues = {each: queue for each, queue in self._queues.items() if queue()}
                self._queues[key] = weakref.ref(work_queue)
                if self._is_closed:
                    work_queue.close()
        return work_queue.submit(work, at_exit)

    def close(self) -> None:
        self._is_closed = True
        for work_queue in self._list():
            work_queue.close()

    def join(self, deadline: float) -> None:
        for work_queue in self._list():
            work_queue.join(deadline)

    def _find(self, key: Hashable) -> WorkQueue | None:
        reference = self._queues.get(key)
        if reference is None:
            return None
        return reference()

    def _list(self) -> list[WorkQueue]:
        with self._lock:
            return list(filter(None, map(self._find, self._queues)))


class Batch:
    """Many small jobs that keep their order among a queue's other work. Only NCCL needs this.

    Waking a thread for each job would cost the caller more than the job is worth. So a batch is one
    piece of the queue's work, which takes on jobs until they stop coming or other work is
    submitted. `handle` is called with lists of the jobs.
    """

    def __init__(
        self,
        work_queue: WorkQueue,
        first_job: Any,
        handle: Callable[[list[Any]], None],
        at_exit: Callable[[], None],
    ) -> None:
        self.jobs = collections.deque([first_job])
        self.is_open = True
        self._handle = handle
        self._lock = threading.Lock()
        self._closed = threading.Event()
        work_queue.submit(self._run, at_exit, on_next=self.close)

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
            self._closed.wait(_BATCH_INTERVAL)
            if self.jobs:
                self._handle([self.jobs.popleft() for _ in range(len(self.jobs))])
                closes_at = time.monotonic() + _LINGER
            elif time.monotonic() > closes_at:
                self.close()


def script_has_failed() -> bool:
    """At exit, say whether the script has ended with an exception, or with a code other than 0.

    Only the bootstrap sees such a code. It has told the agent, so the peers wait no longer.

    After an exception Python sets `sys.last_traceback`. But so do prompts, debuggers and test
    runners, for an error that they have handled. What counts is whether that error ended the
    outermost frame.
    """
    if getattr(sys, "_oarlock_exit_code", 0):
        return True
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or sys.flags.inspect:
        return False
    frame = traceback.tb_frame
    code = frame.f_code
    if frame.f_back is not None or code.co_name not in ("<module>", "_run_module_as_main"):
        return False
    if hasattr(sys, "ps1") and code.co_filename.startswith("<stdin"):  # Python's own prompt
        return False
    from opcode import opname

    # A frame that an error ends stops where that was raised, or where a handler passed it on.
    instruction = opname[code.co_code[frame.f_lasti]], code.co_code[frame.f_lasti + 1]
    was_passed_on = instruction[0] == "RERAISE" or instruction == ("RAISE_VARARGS", 0)
    return was_passed_on or frame.f_lasti == traceback.tb_lasti


def finish() -> bool:
    """At exit, wait for the work that other ranks depend on, and say whether all of it was done.

    A script that has failed waits for nothing.
    """
    if script_has_failed():
        return False
    for announce_exit in {needed.announce_exit for needed in _needed_at_exit.copy().values()}:
        announce_exit()
    with contextlib.suppress(KeyboardInterrupt), interrupts.deferred:
        while _needed_at_exit:
            interrupts.deliver()
            with _work_finished:
                _work_finished.wait_for(lambda: not _needed_at_exit, interrupts.DELIVERY_INTERVAL)
    return not _needed_at_exit


@atexit.register
def _finish_and_warn() -> None:
    finish()
    unseen_errors.warn(at_exit=True)


def forget() -> None:
    """Wait at exit for none of the work that has been queued so far."""
    _needed_at_exit.clear()


os.register_at_fork(after_in_child=forget)
