"""The `nccl` backend, which takes a group's GPU arrays while its CPU backend takes the rest.

A call only queues work on a stream. Two threads follow behind. One compares the call with the
peers', in its turn among the CPU calls, and one waits for the GPU. Either may abort the lot.
"""

import atexit
import contextlib
import copy
import ctypes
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
from oarlock.kernels.backend import Backend
from oarlock.kernels.calls import Call
from oarlock.kernels.lanes import Batches, Lane
from oarlock.kernels.nccl import arrays, communicator, moves
from oarlock.kernels.nccl.communicator import FAULTS, Communicator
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
            self.add_done_callback(
                lambda done: done.exception()
            )  # an error will find the caller by itself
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
        self._reader: tuple[threading.Thread, int] | None = None  # and the last call that it read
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
        with arrays.working_on(self.device, x):
            work = prepare()
            self.check_health()
            if not self._busy.acquire(blocking=False):
                self.refuse("busy")
            try:
                return self._in_stream(work) if wait else self._on_the_side(work, x)
            except BaseException as error:
                self._fail_to_launch(error)
                raise
            finally:
                self._busy.release()

    def run(self, call: Call, source: Any = None, target: Any = None) -> None:
        self._launched += 1
        self._latest = call = call._replace(detail="on the GPU")
        if self.team.size == 1:
            self._checked = self._launched
            if target is not source:
                target[...] = source
            return
        self._checks.add(call)  # first, as NCCL may block while it connects to the peers
        if (target if source is None else source).size:
            with self._communicator.lock:
                self.check_health()
                team = self.team
                moves.launch(self._communicator.handle, team.rank, team.size, call, source, target)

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
        title = f"{call} at {call.place}"
        met = team.mesh.store.meet(title, mine, f"{team.name} nccl", team.members)
        sharers = [rank for rank, (theirs, _) in met.items() if tuple(theirs) == place]
        if len(sharers) > 1 and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
            raise Error(
                f"{name_ranks(sharers)} are on the same GPU, which NCCL refuses; give each its "
                "own, start them with oarlock launch --share-devices, or pass backend='shm'"
            )
        id = met[team.members[0]][1]
        self._communicator.aside(
            lambda: self._communicator.open(team.size, id, team.rank), team.vigil(call), self._peers
        )

    def _in_stream(self, work: Callable[[], Any]) -> Any:
        stream = cupy.cuda.get_current_stream()
        if self._unjoined:  # calls take effect in order, as on CPU
            stream.wait_event(self._unjoined)
            self._unjoined = None
        self._reader = threading.current_thread(), self._launched + 1
        result = work()
        if self.team.size > 1:
            self._launches.add(_Launch(self._launched, self._latest, arrays.mark(stream)))
        return result

    def _on_the_side(self, work: Callable[[], Any], x: Any) -> GpuTask:
        self._side.wait_event(arrays.mark(cupy.cuda.get_current_stream()))
        with self._side:
            result = work()
        number, event = self._launched, arrays.mark(self._side)

        def join() -> Any:
            self._reader = threading.current_thread(), max(number, self._last_read())
            self.check_health()
            with arrays.working_on(self.device, x):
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
                    lambda: bool(self._failure) or (checked() and launch.event.done),
                    self.team.vigil(launch.call),
                    # Until then the check knows better who is absent.
                    lambda: self._peers() if checked() else [],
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

    def _last_read(self) -> int:
        return self._reader[1] if self._reader else 0

    def _fail_to_launch(self, error: BaseException) -> None:
        if self.team.size == 1:
            return
        self._reader = None  # it is being told now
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
            # Before the abort, which lets that thread go on with whatever its arrays then hold.
            if self._reader and self._last_read() > self._settled:
                self._untold = None if _interrupt(self._reader[0], error) else error
            self.abandon(error)
        self._host.abandon(error)
        with cupy.cuda.Device(self.device):
            self._communicator.abort()


def _interrupt(thread: threading.Thread, error: BaseException) -> bool:
    """Raises the error in another thread, as Ctrl-C would. False if that has ended."""
    kind, arguments = type(error), error.args
    # Python takes only a class for this, and calls it with no arguments.
    members = {
        "__module__": kind.__module__,
        "__init__": lambda self: kind.__init__(self, *arguments),
        "__reduce__": lambda _: (kind, arguments),
    }
    ready_made = ctypes.py_object(type(kind.__name__, (kind,), members))
    raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
    return thread.is_alive() and raise_in(ctypes.c_ulong(thread.ident or 0), ready_made) == 1


@atexit.register
def _finish_at_exit() -> None:
    mine = [backend for backend in _all if backend.team.mesh.pid == os.getpid()]
    if not mine:
        return
    finished = lanes.finish() and not any(backend._failure for backend in mine)
    if finished:
        mine[0].team.mesh.give_up(_FINISHED, "has finished")
    for error in filter(None, (backend._untold for backend in mine)):
        with contextlib.suppress(OSError):
            print(f"oarlock.{type(error).__name__}: {error}", file=sys.stderr)
        linux.override_exit_code(1)
    communicator.close_all(finished)
