"""The life of an NCCL communicator. NCCL itself waits for ever, so every wait here is watched."""

import platform
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import cupy
from cupy.cuda import nccl

from oarlock.errors import Error
from oarlock.kernels.net.wire import NEWS_WITHIN, TICK
from oarlock.kernels.tasks import Task
from oarlock.kernels.watch import Vigil

FAULTS = nccl.NcclError, cupy.cuda.runtime.CUDARuntimeError

_POLL = 0.0005
_PATIENCE = 1.0  # for a thread to come out of NCCL, and for NCCL to shut down

# Kept until the process ends. Destroying one waits for its peers, which no finaliser may do.
_all: list["Communicator"] = []
_aborting = threading.Lock()

Peers = Callable[[], Sequence[int]]


def new_id() -> bytes:
    return bytes(byte & 255 for byte in nccl.get_unique_id())


class Communicator:
    def __init__(self, device: int) -> None:
        self.lock = threading.Lock()  # held while a thread is inside NCCL
        self.handle: Any = None
        self.aborted = False
        self._device = device
        _all.append(self)

    def open(self, size: int, id: bytes, rank: int) -> None:
        """It blocks until all members have called it."""
        try:
            self.handle = nccl.NcclCommunicator(size, id, rank)
        except TypeError:  # CuPy 13 takes C chars
            char = "b" if platform.machine() == "x86_64" else "B"
            self.handle = nccl.NcclCommunicator(size, struct.unpack(f"{len(id)}{char}", id), rank)

    def aside(self, work: Callable[[], object], vigil: Vigil, peers: Peers, lag: float = 0) -> None:
        """Does work that may block inside NCCL on another thread, while this one watches."""
        task = Task()

        def run() -> None:
            try:
                cupy.cuda.Device(self._device).use()
                with self.lock:
                    task.set_result(work())
            except Exception as error:
                task.set_exception(error)

        threading.Thread(target=run, name="oarlock-nccl", daemon=True).start()
        task.add_done_callback(
            lambda done: done.exception()
        )  # if the wait fails first, that is the error
        self.wait(lambda: task.done() and not task.result(), vigil, peers, lag)

    def wait(self, done: Callable[[], bool], vigil: Vigil, peers: Peers, lag: float = 0) -> None:
        """`lag` is how long work may go on after a peer has done its part and left."""
        due = time.monotonic() + TICK
        try:
            while (now := time.monotonic()) and not done():
                time.sleep(_POLL)
                if now >= due:
                    due = now + TICK
                    vigil.tick(peers, now - lag)
                    self._check()
        except FAULTS as fault:
            explain(fault, vigil, peers)
        finally:
            vigil.over()

    def abort(self) -> None:
        """Ends its kernels, whose results are then worthless."""
        with _aborting:  # CuPy would free the handle twice
            if self.aborted:
                return
            self.aborted = True
        # A thread that is still inside is waiting to connect to a peer, and only this frees it.
        locked = self.lock.acquire(timeout=_PATIENCE)
        try:
            if self.handle:
                self.handle.abort()
        finally:
            if locked:
                self.lock.release()

    def _check(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                if self.handle and not self.aborted:
                    self.handle.check_async_error()
            finally:
                self.lock.release()

    def _close(self, cleanly: bool) -> None:
        cupy.cuda.Device(self._device).use()
        if not cleanly or self.lock.locked():
            self.abort()
            return
        with _aborting:
            aborted, self.aborted = self.aborted, True
        if self.handle and not aborted:
            with self.lock:
                self.handle.destroy()  # it sends what is still on its way


def explain(fault: Exception, vigil: Vigil, peers: Peers) -> NoReturn:
    """NCCL's own error is usually about a peer that has died, which the rendezvous can name."""
    deadline = time.monotonic() + NEWS_WITHIN * isinstance(fault, nccl.NcclError)
    while time.monotonic() < deadline:
        vigil.tick(peers)
        time.sleep(TICK)
    hint = "; run again with --env NCCL_DEBUG=WARN" * isinstance(fault, nccl.NcclError)
    raise Error(f"{vigil.title} failed on the GPU: {fault}{hint}") from fault


def close_all(cleanly: bool) -> None:
    """At exit. One that is stuck cannot keep the process alive."""
    threads = []
    for each in _all:
        thread = threading.Thread(target=each._close, args=[cleanly], daemon=True)
        try:
            thread.start()
        except RuntimeError:  # early releases of Python 3.12 start none at exit
            each._close(cleanly=False)
        else:
            threads.append(thread)
    deadline = time.monotonic() + 5 * _PATIENCE
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
