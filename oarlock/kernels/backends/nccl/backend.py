"""The `nccl` backend, which takes a group's GPU arrays while its CPU backend takes the rest.

A call usually only queues its work on a stream. Its *check* comes a moment later, in its turn among
the group's CPU calls, and compares it with the peers' calls. After that the watchdog follows it.
If either finds a failure, the group's communicator is aborted.
"""

import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import cupy
from cupy.cuda import get_current_stream, runtime

from oarlock import linux
from oarlock.env.rank_id import name_ranks
from oarlock.errors import Error
from oarlock.kernels import work_queue
from oarlock.kernels.arrays.host import framework_of
from oarlock.kernels.backends.base import Backend, Methods, failure_from
from oarlock.kernels.backends.nccl import (
    arrays,
    checks,
    communicator,
    cuda,
    interrupts,
    moves,
    ordering,
)
from oarlock.kernels.backends.nccl.communicator import FAULTS, Communicator
from oarlock.kernels.backends.nccl.interrupts import Shield
from oarlock.kernels.backends.nccl.transport import NcclTransport
from oarlock.kernels.backends.nccl.watchdog import (
    FINISHED,
    GpuTask,
    Launch,
    Watchdog,
    print_failure,
)
from oarlock.kernels.backends.transport import Transport
from oarlock.kernels.calls import Call
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.work_queue import Batch, Work, WorkQueue

if TYPE_CHECKING:
    from oarlock.kernels.backends.nccl.shortcuts import Shortcuts

# CUDA's queues are finite, and a caller that fills one blocks inside NCCL, where no error can reach
# it. So a caller that is this many collectives ahead of the GPU waits here instead, until it is
# only a few ahead.
_MOST_UNFINISHED = 512
_FEW_UNFINISHED = 64

_TIME_TO_RELEASE = 5.0  # At exit, dropped groups have this many seconds to leave NCCL and CUDA.

_all: list["Nccl"] = []  # the backends that have not been dropped
_releasers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


class Nccl(Backend):
    name = "nccl"
    memory = arrays

    def __init__(self, host: Backend, queue: WorkQueue, device: int, call: Call) -> None:
        super().__init__(host.members)
        self.device = device
        self._host = host
        self._queue = queue
        self._communicator = Communicator(device)
        self._checks: Batch | None = None  # the latest batch of launches that await their check
        self._shortcuts: Shortcuts | None = None
        self._launched = 0
        self._launch = Launch(0, call, 0)  # the one that is being queued
        self._connected: set[tuple[str, int]] = set()  # by kind and root; see moves.EXCHANGES
        # The last call whose result each thread may read.
        self._readers: dict[threading.Thread, int] = {}
        self._side_has_work = False  # that no call on a caller's stream has waited for
        # This is a failure that came after the script had ended, and is printed at exit.
        self._untold: BaseException | None = None
        self.transport = NcclTransport(self.members, host.new_transport(), device)
        self._releaser: threading.Thread | None = None
        with cuda.on_device(device):
            self._side = cupy.cuda.Stream(non_blocking=True)
            self._watchdog = Watchdog(self.members, self._communicator, self._fail)
            self.members.directory.track(self)
            if self.members.size > 1:
                self._connect(call)
        _all.append(self)
        # If the groups were dropped meanwhile, this takes the backend out of `_all` again.
        self.members.directory.track(self)

    def new_transport(self) -> Transport:
        return self.transport

    def shortcuts(self, general: Methods) -> Methods:
        if self.members.size == 1 or not find_spec("oarlock.kernels.backends.nccl._repeater"):
            return {}
        from oarlock.kernels.backends.nccl.shortcuts import Shortcuts

        events, fail = self._watchdog.spare_events, self._fail_to_launch
        self._shortcuts = Shortcuts(general, self.members.size, self._communicator, events, fail)
        return self._shortcuts.methods()

    def perform(self, x: Any, wait: bool, prepare: Callable[[], Work]) -> Any:
        """Queue a call's work on the stream that `x` is used on, and return the call's result.

        Without `wait`, queue it on the side stream, behind that stream's work, and return a task.
        """
        with Shield(), arrays.working_on(self.device, x):
            work = prepare()
            self.check_health()
            if not self._take_turn(object()):
                self.refuse("busy")
            try:
                self._close_shortcuts()
                if wait:
                    return self._in_stream(work, x)
                return self._on_the_side(work, x)
            except BaseException as error:
                self._fail_to_launch(error, self._launch.call)
                raise
            finally:
                self._turn.clear()

    def on_callers_stream(self, work: Work) -> Work:
        """Wrap work that may make GPU arrays on another thread, as unpickling does."""
        stream = get_current_stream(self.device)

        def wrapped() -> Any:
            with cuda.on_device(self.device), arrays.using(stream):
                return work()

        return wrapped

    def around_messages(self, work: Work) -> Work:
        """Wrap the work of a collective that is made of messages, and runs in the group's queue.

        The work starts once the caller's stream has come this far, and its results are complete
        when it returns. It counts as pending, so later collectives are launched only after it.
        """
        ready = arrays.mark(get_current_stream())

        def wrapped() -> Any:
            ready.synchronize()
            result = work()
            get_current_stream().synchronize()
            return result

        return ordering.count_as_pending(self.on_callers_stream(wrapped))

    def await_earlier_calls(self) -> None:
        """Wait until the GPU has done the calls that were made without `wait`."""
        self._side.synchronize()
        self.check_health()  # After an abort, their arrays may hold rubbish.

    def run(self, call: Call, source: Any = None, target: Any = None) -> None:
        self._launch.call, self._launch.signature = checks.describe(call)
        if self.members.size == 1:
            if target is not source:
                target[...] = source
            return
        if self._launched - self._watchdog.finished > _MOST_UNFINISHED:
            self._watchdog.await_launch(self._launched - _FEW_UNFINISHED)
        rank, size = self.members.rank, self.members.size
        route = call.kind, call.root
        if 0 in call.shape:
            self._issue(None)
        elif call.kind in moves.EXCHANGES and route not in self._connected:
            # Another thread makes this NCCL call. To that thread, the name of a per-thread default
            # stream would mean a different stream, so the call goes on the side stream.
            stream = get_current_stream()
            self._order(stream, self._side)
            with arrays.using(self._side):
                moves.launch(self._issue_and_connect, rank, size, call, source, target)
            self._order(self._side, stream)
            self._connected.add(route)
        else:
            moves.launch(self._issue, rank, size, call, source, target)

    def decline(self, call: Call, reason: str) -> None:
        """Do nothing. This is for work that has run out of memory, and `perform` then fails the
        group, which tells the peers.
        """

    def check_health(self) -> None:
        if self._failure:
            self._untold = None
            self.refuse("closed")

    def close(self, error: GroupDropped) -> bool:
        """Abort all work, and have a thread release the communicators; see `directory.Resource`."""
        self._fail(error, self._launch.call)
        self._failure = error
        self._close_shortcuts()
        self._watchdog.abort(error)  # An interrupt may have cut an earlier `_fail` short.
        self._watchdog.close()
        ordering.forget_deferred()
        if self in _all:
            _all.remove(self)
        if self._releaser is None:
            releaser = threading.Thread(target=self._release, name="oarlock-gpu", daemon=True)
            releaser.start()
            self._releaser = releaser
            _releasers.add(releaser)
        return False

    def join(self, deadline: float) -> None:
        if self._releaser is not None:
            self._releaser.join(max(0, deadline - time.monotonic()))

    def _release(self) -> None:
        """Abort the communicators. Until this returns, the GPU may write to the calls' arrays."""
        with contextlib.suppress(*FAULTS):
            runtime.setDevice(self.device)
            self._communicator.release()
            self.transport.release()
            self._side.synchronize()

    def _connect(self, call: Call) -> None:
        members = self.members
        place = (
            members.directory.peers[members.directory.rank].host,
            cupy.cuda.Device().pci_bus_id,
            os.environ.get("NCCL_HOSTID", ""),
        )
        id = None
        if members.rank == 0:
            id = communicator.new_id()
        title, name = f"{call} at {call.place}", f"{members.name} nccl"
        passed = members.directory.meet(title, id, members.timeout, name, members.ranks, str(place))
        ((id, _),) = passed.values
        places = dict(zip(sorted(members.ranks), passed.first_with_label, strict=True))
        sharers = [rank for rank in places if places[rank] == places[members.directory.rank]]
        if len(sharers) > 1 and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            raise Error(
                f"{name_ranks(sharers)} are on the same GPU, which NCCL refuses; give each its "
                "own, start them with oarlock launch --share-devices, or pass backend='cpu'"
            )
        with arrays.using(self._side):
            byte = cupy.empty(1, "uint8")
        trial = moves.in_place(Call("all_reduce", call.site, byte.dtype, byte.shape))
        assert trial
        monitor = members.monitor(call)
        peers = self._watchdog.unfinished_peers
        try:
            self._communicator.open(members.size, id, members.rank, monitor, peers)
            self._communicator.call_blocking(trial.step(byte, self._side.ptr), monitor, peers)
            self._communicator.watch(self._side.synchronize, monitor, peers)
        except BaseException as error:
            self._watchdog.abort(error)
            raise

    def _in_stream(self, work: Work, x: Any) -> Any:
        ordering.await_deferred()
        stream = get_current_stream()
        if self._side_has_work:  # Calls take effect in order, as on CPU.
            self._order(self._side, stream)
            self._side_has_work = False
        self._note_reader(self._launched + 1)
        self.check_health()
        launch = self._next_launch(stream)
        # An unknown library does not free its memory in the order of this stream.
        if not isinstance(x, cupy.ndarray) and not framework_of(x):
            launch.kept = work
        result = work()
        if self.members.size > 1:
            launch.event = self._watchdog.record_event(stream.ptr)
            self._open_shortcuts()
        return result

    def _on_the_side(self, work: Work, x: Any) -> GpuTask:
        watchdog = self._watchdog
        ready = watchdog.record_event(get_current_stream().ptr)
        task = watchdog.new_task()
        deferred = None
        queued: tuple[Launch, Any] | None = None  # with the call's result

        def enqueue() -> None:
            nonlocal queued
            launch = self._next_launch(self._side)
            launch.kept = work
            self._side_has_work = True
            watchdog.hand_over(ready, self._side.ptr)
            with arrays.using(self._side):
                launch.result = work()
            queued = launch, launch.result
            launch.task = task
            launch.event = watchdog.record_event(self._side.ptr)
            if self.members.size == 1:
                watchdog.follow([launch])
            if self._failure:  # The watchdog may have dealt with the launch before it had a task.
                watchdog.complete(task, failure=self._failure)

        def join() -> Any:
            if deferred:
                deferred.wait()
            if not queued:
                return task.result()
            launch, result = queued
            with Shield(), arrays.working_on(self.device, x):
                self._note_reader(launch.number)
                self.check_health()
                watchdog.wait_in_stream(launch, get_current_stream().ptr)
            return result

        task._join = join
        if ordering.pending and self.members.size > 1:
            later = partial(self._queue_deferred, enqueue, task)
            deferred = ordering.defer(later, self._queue, self.members.announce_exit)
        else:
            enqueue()
        return task

    def _queue_deferred(self, enqueue: Callable[[], None], task: GpuTask) -> None:
        try:
            runtime.setDevice(self.device)
            enqueue()
        except Exception as error:
            with contextlib.suppress(Error):  # It becomes the group's failure.
                self._fail_to_launch(error, self._launch.call)
            self._watchdog.complete(task, failure=self._failure)

    def _next_launch(self, stream: Any) -> Launch:
        """Begin a launch. `run` fills in its call, once the work has got that far."""
        self._launched += 1
        self._launch = Launch(self._launched, self._launch.call, stream.ptr)
        return self._launch

    def _open_shortcuts(self) -> None:
        if self._shortcuts and self._checks:
            limit = self._watchdog.finished + _MOST_UNFINISHED
            self._shortcuts.open(self._checks, self._launched, limit)
            if self._failure:
                self._close_shortcuts()

    def _close_shortcuts(self) -> None:
        """Stop the shortcuts from launching, and take account of what they have launched."""
        if self._shortcuts is None:
            return
        last = self._shortcuts.close()
        if last:
            self._launched = self._readers[self._shortcuts.thread] = last

    def _issue(self, step: moves.Step | None) -> None:
        """Have the present launch checked, and make its NCCL calls. An empty call has none."""
        launch = self._launch
        # A member that has abandoned a call may have left a kernel on its GPU, which this launch
        # would pair with. The check then fails, before anything is launched.
        if ordering.pending or self._host.abandoned_by() is not None:
            self._check_now(launch)
            self._watchdog.follow([launch])
        elif not (self._checks and self._checks.add(launch)):
            at_exit = self.members.announce_exit
            self._checks = Batch(self._queue, launch, self._check_in_background, at_exit)
        if step:
            self._communicator.call(step)

    def _issue_and_connect(self, step: moves.Step) -> None:
        """Like `_issue`, for a step in which NCCL blocks until it has connected to the peers.

        Nothing can be aborted meanwhile. So a late or dead peer must be found first, and no
        earlier kernel may be left waiting for one.
        """
        launch = self._launch
        self._check_now(launch)
        self._watchdog.await_launch(launch.number - 1)
        monitor = self.members.monitor(launch.call)
        self._communicator.call_blocking(step, monitor, self._watchdog.unfinished_peers)
        self._watchdog.follow([launch])

    def _order(self, first: Any, then: Any) -> None:
        """Make the stream `then` wait for the present work of the stream `first`."""
        self._watchdog.hand_over(self._watchdog.record_event(first.ptr), then.ptr)

    def _check_now(self, launch: Launch) -> None:
        self._queue.run(partial(checks.compare, self._host, launch.call, [launch.signature]))

    def _check_in_background(self, launches: list[Launch]) -> None:
        while launches and not self._failure:
            signatures = [launch.signature for launch in launches[: checks.MOST_CALLS]]
            try:
                count = checks.compare(self._host, launches[0].call, signatures)
            except Exception as error:
                self._fail(error, launches[0].call)
            else:
                self._watchdog.follow(launches[:count])
                del launches[:count]
        if launches:  # The watchdog fails their tasks, and keeps their arrays.
            self._watchdog.follow(launches)

    def _note_reader(self, number: int) -> None:
        thread = threading.current_thread()
        self._readers[thread] = max(number, self._readers.get(thread, 0))

    def _fail_to_launch(self, error: BaseException, call: Call) -> None:
        """End the group, and raise a better error than this one if there is any."""
        if self.members.size == 1:
            return
        try:
            if isinstance(error, FAULTS):
                communicator.explain(
                    error, self.members.monitor(call), self._watchdog.unfinished_peers
                )
        except Error as better:
            error = better
            raise
        finally:
            self._fail(error, call)

    def _fail(self, error: BaseException, call: Call) -> None:
        if isinstance(error, Exception) and not isinstance(error, Error):
            error = Error(f"{call} failed: {type(error).__name__}: {error}")
        with interrupts.lock:
            if self._failure:
                return
            self._failure = failure_from(error)
            # This comes before the abort, which lets readers go on with whatever their arrays hold.
            self._interrupt_readers(error)
        self._host.abandon(error)
        self._watchdog.abort(self._failure)

    def _interrupt_readers(self, error: BaseException) -> None:
        self._close_shortcuts()
        finished = self._watchdog.finished
        readers = {thread for thread, last in self._readers.copy().items() if last > finished}
        if not readers:
            return
        main = threading.main_thread()
        me = threading.current_thread()
        for thread in readers - {main, me}:
            interrupts.interrupt(thread, error)
        # A worker thread may have handed its result on, so the main thread is always told.
        if main is not me and not interrupts.interrupt(main, error):
            self._untold = error


def _forget_in_child() -> None:
    for backend in _all:
        backend._close_shortcuts()
    _all.clear()


os.register_at_fork(after_in_child=_forget_in_child)


def _await_gpus() -> bool:
    with contextlib.suppress(KeyboardInterrupt):
        for backend in _all.copy():
            backend._watchdog.await_all()
        return work_queue.finish()  # for the tasks' callbacks
    return False


@atexit.register
def _finish_at_exit() -> None:
    deadline = time.monotonic() + _TIME_TO_RELEASE
    for releaser in list(_releasers):
        releaser.join(max(0, deadline - time.monotonic()))
    if not _all:
        return
    if any(backend._failure for backend in _all):  # An interrupt may have left a queue broken.
        work_queue.forget()
    finished = (
        work_queue.finish() and _await_gpus() and not any(backend._failure for backend in _all)
    )
    if finished:
        _all[0].members.directory.give_up(FINISHED, "has finished")
    for backend in _all:
        if backend._untold:
            print_failure(backend._untold)
            linux.override_exit_code(1)
    communicator.close_all(finished)
