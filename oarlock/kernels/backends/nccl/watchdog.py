"""Follows a group's collectives on the GPU, and aborts them when the group fails.

This takes two threads. One waits for the GPU, and CUDA may block it for as long as a kernel is
stuck. The other keeps the deadline, and makes no CUDA call before it aborts.

Each time that a background thread takes the GIL, the script's own calls get slower. So the first
thread waits only for the last of several launches on one stream. If that takes long, the second
has them awaited one by one, to learn which call is the slow one.
"""

import collections
import contextlib
import copy
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from cupy.cuda import runtime

from oarlock.kernels.backends.nccl.communicator import FAULTS, Communicator
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.tasks import Task
from oarlock.kernels.work_queue import WorkQueue

FINISHED = "finished on the GPU"  # the scope that a rank gives up once all its GPU work is done

_POLL = 0.0002
_STALL = 0.05  # seconds without progress, after which launches are awaited one by one

# Events are never destroyed, so all groups on a device share them, across generations too.
_spare_events: dict[int, list[int]] = {}


class GpuTask(Task):
    def __init__(self, before_callback: Callable[[], None]) -> None:
        super().__init__(before_callback)
        # This makes the current stream wait for the call, and returns the call's result.
        self._join: Callable[[], Any] | None = None
        self._has_callbacks = False

    def wait(self, timeout: float | None = None) -> Any:
        """With no timeout, only the caller's current stream waits, and not the caller."""
        if timeout is None and (join := self._join):
            self._needs_no_warning = True  # An error reaches this caller in another way.
            return join()
        return super().wait(timeout)

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        self._has_callbacks = True
        super().add_done_callback(fn)


@dataclass(slots=True)
class Launch:
    """One collective, from its call until the GPU has done it. repeater.c has a twin of this."""

    number: int  # The group's collectives on the GPU count from 1.
    call: Call
    stream: int
    signature: int = 0
    event: int | None = None  # a CUDA event behind the call's work, once all of that is queued
    task: GpuTask | None = None
    result: Any = None
    kept: object = None  # whatever holds arrays that must outlive the work
    waiters: int = 0  # threads that are waiting for its event


def new_event() -> int:
    """A thread that waits for this event sleeps, where by default it would keep a core busy."""
    return int(runtime.eventCreateWithFlags(runtime.eventDisableTiming | runtime.eventBlockingSync))


class Watchdog:
    def __init__(
        self, members: Members, communicator: Communicator, fail: Callable[[Exception, Call], None]
    ) -> None:
        self.finished = 0  # the number of the last launch that the GPU has done
        self._members = members
        self._communicator = communicator
        self._fail = fail
        self._device = communicator.device
        self._changed = threading.Condition(threading.RLock())
        # After a failure launches stay here, because the GPU may yet write to their arrays.
        self._launches: collections.deque[Launch] = collections.deque()
        self._failure: BaseException | None = None
        self._failed = threading.Event()
        self.spare_events = _spare_events.setdefault(self._device, [])
        self._awaited: list[tuple[int, threading.Event]] = []  # by callers of `await_launch`
        self._callbacks = WorkQueue(lasting=True)
        threading.Thread(target=self._await_gpu, name="oarlock-gpu", daemon=True).start()
        if members.size > 1:
            threading.Thread(target=self._keep_deadline, name="oarlock-gpu", daemon=True).start()

    def new_task(self) -> GpuTask:
        return GpuTask(self._callbacks.step_aside)

    def record_event(self, stream: int) -> int:
        """Return an event that is done once the stream's present work is.

        Events are used again and never destroyed. Destroying one is a CUDA call, which could block
        whichever thread happened to drop it.
        """
        try:
            event = self.spare_events.pop()
        except IndexError:
            event = new_event()
        runtime.eventRecord(event, stream)
        return event

    def hand_over(self, event: int, stream: int) -> None:
        """Make the stream wait for an event from `record_event`, which is then free again."""
        runtime.streamWaitEvent(stream, event)
        self.spare_events.append(event)

    def wait_in_stream(self, launch: Launch, stream: int) -> None:
        """Make the stream wait for a launch that is all queued."""
        with self._event_of(launch) as event:
            if event:
                runtime.streamWaitEvent(stream, event)

    def follow(self, launches: Iterable[Launch]) -> None:
        """Take on launches whose check is over. The last may not be all queued yet."""
        with self._changed:
            self._launches.extend(launches)
            self._changed.notify_all()
            if self._failure:
                self.abort(self._failure)

    def abort(self, failure: BaseException) -> None:
        """Fail every unfinished task now, and have the communicator aborted."""
        with self._changed:
            self._failure = failure
            self._communicator.failure, self._communicator.ended = failure, True
            for launch in self._launches:
                if launch.task:
                    self.complete(launch.task, failure=failure)
            self._changed.notify_all()
            self._wake_callers()
        self._failed.set()

    def complete(
        self, task: GpuTask, result: Any = None, failure: BaseException | None = None
    ) -> None:
        """End the task, unless that has been done."""
        with self._changed:
            if not task._join:
                return
            task._join = None
        if failure:
            end = partial(task.set_exception, copy.copy(failure))
        else:
            end = partial(task.set_result, result)

        def end_on_device() -> None:
            runtime.setDevice(self._device)
            end()

        if task._has_callbacks:  # They may block, even until a later task is done.
            self._callbacks.submit(end_on_device, self._members.announce_exit)
        else:
            end()

    def await_launch(self, number: int) -> None:
        """Wait until the GPU has done the launch with this number, or the group has failed."""
        reached = threading.Event()
        with self._changed:
            if self.finished >= number or self._failure:
                return
            self._awaited.append((number, reached))
        reached.wait()

    def await_all(self) -> None:
        """At exit, wait until the GPU has done every launch, or the group has failed."""
        with self._changed:
            if not self._launches:
                return
            newest = self._launches[-1].number
        self._members.announce_exit()
        self.await_launch(newest)

    def unfinished_peers(self) -> list[int]:
        directory = self._members.directory
        others = (rank for rank in self._members.ranks if rank != directory.rank)
        return [rank for rank in others if not directory.monitor.gave_up(rank, FINISHED)]

    def close(self) -> None:
        """After `abort`, let the thread that runs callbacks end too."""
        self._callbacks.close()

    def _await_gpu(self) -> None:
        runtime.setDevice(self._device)
        while launch := self._next(skip=True):
            try:
                self._await(launch)
            except FAULTS as fault:
                # With peers, the other thread meets the fault too, and can say more about it.
                if self._members.size == 1:
                    self._fail(fault, launch.call)
                return

    def _keep_deadline(self) -> None:
        def awaited() -> list[int]:
            return self.unfinished_peers() or [self._members.directory.rank]

        while self._next(skip=False):
            with self._changed:
                finished = self.finished
                newest = 0
                if self._launches:
                    newest = self._launches[-1].number
            self._failed.wait(_STALL)
            if self.finished > finished:
                continue
            while self.finished < newest and (launch := self._next(skip=False)):
                try:
                    monitor = self._members.monitor(launch.call)
                    monitor.problem = "every rank has made the call, but some rank's GPU is stuck"
                    self._communicator.watch(partial(self._await, launch), monitor, awaited)
                except Exception as error:
                    self._fail(error, launch.call)
                    self._failed.wait()  # Another thread may be failing the group.
        if not self._communicator.abort():
            _end_process(self._failure)

    def _next(self, skip: bool) -> Launch | None:
        """Wait for a launch and return the oldest, or None after a failure.

        With `skip`, return the last of those that follow the oldest on the same stream. A launch
        with a task is never skipped, because somebody may be waiting for it.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._launches or self._failure)
            if self._failure:
                return None
            chosen = self._launches[0]
            if not skip:
                return chosen
            for launch in self._launches:
                if chosen.task or launch.stream != chosen.stream or not launch.event:
                    break
                chosen = launch
            return chosen

    def _await(self, last: Launch) -> None:
        """Wait for the GPU to do this launch, and finish it with all those before it."""
        while not last.event:
            if self._failure:
                return
            time.sleep(_POLL)
        with self._event_of(last) as event:
            if not event:
                return
            # CuPy releases the GIL for this call, which it does not for a query of the event.
            runtime.eventSynchronize(event)
        finished = []
        with self._changed:
            while self.finished < last.number and not self._failure:
                finished.append(self._launches.popleft())
                self._finish(finished[-1])
            self._wake_callers()
        # Freeing another library's arrays may call CUDA, so it is done without the lock.
        for launch in finished:
            if launch.kept:
                launch.kept = launch.result = launch.task = None

    @contextlib.contextmanager
    def _event_of(self, launch: Launch) -> Iterator[int | None]:
        """Keep the launch's event from being used again. It is None if the launch has finished."""
        with self._changed:
            event = None
            if self.finished < launch.number:
                event = launch.event
            if event:
                launch.waiters += 1
        yield event
        if event:
            with self._changed:
                launch.waiters -= 1
                if not launch.waiters and self.finished >= launch.number:
                    self.spare_events.append(event)

    def _wake_callers(self) -> None:
        for number, reached in self._awaited.copy():
            if self.finished >= number or self._failure:
                self._awaited.remove((number, reached))
                reached.set()

    def _finish(self, launch: Launch) -> None:
        self.finished = launch.number
        if launch.event and not launch.waiters:  # Otherwise the last of them gives the event back.
            self.spare_events.append(launch.event)
        if launch.task:
            self.complete(launch.task, launch.result)


def print_failure(failure: BaseException | None, more: str = "") -> None:
    """Print an error that no thread can raise."""
    with contextlib.suppress(OSError, ValueError):
        print(f"oarlock.{type(failure).__name__}: {failure}{more}", file=sys.stderr, flush=True)


def _end_process(failure: BaseException | None) -> NoReturn:
    print_failure(failure, "\nA thread is stuck inside NCCL, which only ending the rank can stop.")
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(1)
