"""The `nccl` backend, which takes a group's GPU arrays while its CPU backend takes the rest.

A call only queues work on a stream. Two threads follow behind. One compares the call with the
peers', in its turn among the CPU calls, and one waits for the GPU. Either may abort the lot.
"""

import atexit
import contextlib
import copy
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cupy

from oarlock import linux
from oarlock.errors import Error
from oarlock.kernels import lanes
from oarlock.kernels.arrays import framework_of
from oarlock.kernels.backend import Backend
from oarlock.kernels.calls import Call
from oarlock.kernels.lanes import Batches, Lane
from oarlock.kernels.nccl import arrays, communicator, moves
from oarlock.kernels.nccl.communicator import FAULTS, Communicator
from oarlock.kernels.nccl.interrupts import Shield, interrupt
from oarlock.kernels.tasks import Task
from oarlock.text import name_ranks

_FINISHED = "finished on the GPU"  # the scope that a rank gives up once all its GPU work is done

_all: list["Nccl"] = []


class GpuTask(Task):
    def __init__(self, join: Callable[[], Any]) -> None:
        super().__init__()
        self._join: Callable[[], Any] | None = join

    def wait(self, timeout: float | None = None) -> Any:
        """With no timeout, only the caller's current stream waits, and not the caller."""
        if timeout is None and (join := self._join) and not self.done():
            # An error will find the caller by itself.
            self.add_done_callback(lambda done: done.exception())
            return join()
        return super().wait(timeout)


@dataclass(slots=True)
class _Launch:
    number: int
    call: Call
    event: Any
    task: GpuTask | None = None
    result: Any = None
    work: object = None  # it holds the arrays


class Nccl(Backend):
    name = "nccl"
    memory = arrays

    def __init__(self, host: Backend, lane: Lane, device: int, call: Call) -> None:
        super().__init__(host.team)
        self.device = device
        self._host = host
        self._communicator = Communicator(device)
        self._checks = Batches(lane, self._check, self.team.announce_exit)
        self._launches = Batches(Lane(), self._follow, self.team.announce_exit)
        self._launched = self._checked = self._settled = 0
        self._latest = call
        # The last call whose result each thread may read.
        self._readers: dict[threading.Thread, int] = {}
        self._unjoined: Any = None  # the event of the latest work on the side stream
        self._failing = threading.Lock()
        self._untold: BaseException | None = None
        self._stranded: list[_Launch] = []
        with cupy.cuda.Device(device):
            self._side = cupy.cuda.Stream(non_blocking=True)
            if self.team.size > 1:
                self._connect(call)
        _all.append(self)

    def perform(self, x: Any, wait: bool, prepare: Callable[[], Callable[[], Any]]) -> Any:
        """Queues a call's work on the stream that `x` is used on, or else behind that."""
        with Shield(), arrays.working_on(self.device, x):
            work = prepare()
            self.check_health()
            if not self._busy.acquire(blocking=False):
                self.refuse("busy")
            try:
                return self._in_stream(work, x) if wait else self._on_the_side(work, x)
            except BaseException as error:
                self._fail_to_launch(error)
                raise
            finally:
                self._busy.release()

    def run(self, call: Call, source: Any = None, target: Any = None) -> None:
        self._launched += 1
        self._latest = call = call._replace(detail="on the GPU")
        if self.team.size == 1:
            if target is not source:
                target[...] = source
            return
        self._checks.add(call)  # first, as NCCL may block while it connects to the peers
        if (target if source is None else source).size:
            with self._communicator.lock:
                self.check_health()
                team = self.team
                moves.launch(self._communicator.handle, team.rank, team.size, call, source, target)

    def decline(self, call: Call, reason: str) -> None:
        """A call that fails while it is being queued ends the group."""

    def check_health(self) -> None:
        if self._failure:
            self._untold = None
            self.refuse("closed")

    def _connect(self, call: Call) -> None:
        team = self.team
        place = (
            team.mesh.cards[team.mesh.rank].host,
            cupy.cuda.Device().pci_bus_id,
            os.environ.get("NCCL_HOSTID", ""),
        )
        mine = place, b"" if team.rank else communicator.new_id()
        link, vigil = self._communicator, team.vigil(call)
        met = team.mesh.store._meet(vigil.title, mine, f"{team.name} nccl", team.members)
        sharers = [rank for rank, (theirs, _) in met.items() if tuple(theirs) == place]
        if len(sharers) > 1 and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            raise Error(
                f"{name_ranks(sharers)} are on the same GPU, which NCCL refuses; give each its "
                "own, start them with oarlock launch --share-devices, or pass backend='cpu'"
            )
        id = met[team.members[0]][1]

        def open_and_try() -> None:
            link.open(team.size, id, team.rank)
            byte = cupy.empty(1, "uint8")
            with arrays.using(self._side):
                moves.launch(link.handle, team.rank, team.size, call.part("all_reduce"), byte, byte)
            self._side.synchronize()

        link.aside(open_and_try, vigil, self._peers)

    def _in_stream(self, work: Callable[[], Any], x: Any) -> Any:
        stream = cupy.cuda.get_current_stream()
        if self._unjoined:  # calls take effect in order, as on CPU
            stream.wait_event(self._unjoined)
            self._unjoined = None
        self._note_reader(self._launched + 1)
        result = work()
        if self.team.size > 1:
            # An unknown library does not free its memory in the order of this stream.
            kept = None if isinstance(x, cupy.ndarray) or framework_of(x) else work
            self._launches.add(
                _Launch(self._launched, self._latest, arrays.mark(stream), work=kept)
            )
        return result

    def _on_the_side(self, work: Callable[[], Any], x: Any) -> GpuTask:
        self._side.wait_event(arrays.mark(cupy.cuda.get_current_stream()))
        with arrays.using(self._side):
            result = work()
        number, event = self._launched, arrays.mark(self._side)

        def join() -> Any:
            with Shield(), arrays.working_on(self.device, x):
                self._note_reader(number)
                self.check_health()
                cupy.cuda.get_current_stream().wait_event(event)
            return result

        task, self._unjoined = GpuTask(join), event
        self._launches.add(_Launch(number, self._latest, event, task, result, work))
        return task

    def _check(self, call: Call) -> None:
        try:
            if not self._failure:
                self._host.run(call.part("barrier"))
                self._checked += 1
        except Exception as error:
            self._fail(error)

    def _follow(self, launch: _Launch) -> None:
        def checked() -> bool:
            return self._checked >= launch.number

        try:
            cupy.cuda.runtime.setDevice(self.device)
            if self.team.size == 1:
                launch.event.synchronize()
            else:
                self._communicator.wait(
                    lambda: bool(self._failure) or (checked() and arrays.is_done(launch.event)),
                    self.team.vigil(launch.call),
                    # Until then the check knows better who is absent.
                    lambda: self._peers() or [self.team.mesh.rank] if checked() else [],
                )
        except Exception as error:
            self._fail(error)
        if self._failure:
            self._stranded.append(launch)  # the GPU may yet write to its arrays
        else:
            self._settled = launch.number
        if task := launch.task:
            task._join = None
            if self._failure:
                task.set_exception(copy.copy(self._failure))
            else:
                task.set_result(launch.result)

    def _peers(self) -> list[int]:
        mesh = self.team.mesh
        others = (rank for rank in self.team.members if rank != mesh.rank)
        return [rank for rank in others if not mesh.watch.gave_up(rank, _FINISHED)]

    def _note_reader(self, number: int) -> None:
        thread = threading.current_thread()
        self._readers[thread] = max(number, self._readers.get(thread, 0))

    def _fail_to_launch(self, error: BaseException) -> None:
        if self.team.size == 1:
            return
        try:
            if isinstance(error, FAULTS):
                self.check_health()  # an abort makes NCCL fail
                communicator.explain(error, self.team.vigil(self._latest), self._peers)
        except Error as better:
            error = better
            raise
        finally:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, Error):
            error = Error(f"{self._latest} failed: {type(error).__name__}: {error}")
        with self._failing:
            if self._failure:
                return
            self._failure = copy.copy(error) if isinstance(error, Error) else Exception()
        # Before the abort, which lets those threads go on with whatever their arrays then hold.
        if readers := {t for t, number in self._readers.copy().items() if number > self._settled}:
            main, me = threading.main_thread(), threading.current_thread()
            for thread in readers - {main, me}:
                interrupt(thread, error)
            if main is not me and not interrupt(main, error):  # a worker may have handed them on
                self._untold = error
        self._host.abandon(error)
        with cupy.cuda.Device(self.device):
            self._communicator.abort()


@atexit.register
def _finish_at_exit() -> None:
    mine = [backend for backend in _all if backend.team.mesh.pid == os.getpid()]
    if not mine:
        return
    if any(backend._failure for backend in mine):  # an interrupt may have left a lane in disorder
        lanes.forget()
    finished = lanes.finish() and not any(backend._failure for backend in mine)
    if finished:
        mine[0].team.mesh.give_up(_FINISHED, "has finished")
    for error in filter(None, (backend._untold for backend in mine)):
        with contextlib.suppress(OSError):
            print(f"oarlock.{type(error).__name__}: {error}", file=sys.stderr)
        linux.override_exit_code(1)
    communicator.close_all(finished)
