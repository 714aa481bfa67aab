"""The life of an NCCL communicator. NCCL itself waits for ever, so every wait here is watched.

NCCL allows one thread at a time inside a communicator, and an abort counts as being inside. So a
call that blocks cannot be broken off. Calls that are known to block are made on a helper thread,
which is left behind if the wait for it fails.
"""

import concurrent.futures
import contextlib
import copy
import platform
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import cupy
from cupy.cuda import nccl

from oarlock.errors import Error
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import EXIT_KNOWN_WITHIN, TICK
from oarlock.kernels.work_queue import WorkQueue

FAULTS = nccl.NcclError, cupy.cuda.runtime.CUDARuntimeError

_PATIENCE = 5.0  # A thread has this many seconds to come out of NCCL, and NCCL to shut down.

# A communicator stays here until it is released or the process ends. Destroying one waits for its
# peers, which no finaliser may do.
_all: list["Communicator"] = []

Peers = Callable[[], Sequence[int]]


def new_id() -> bytes:
    return bytes(byte & 255 for byte in nccl.get_unique_id())


class Communicator:
    def __init__(self, device: int) -> None:
        self.lock = threading.Lock()  # held while a thread is inside NCCL
        self.handle: Any = None
        self.ended = False  # Once this is set, no new call may go into NCCL.
        self.failure: BaseException | None = None  # why it has ended, for the calls that it refuses
        self.device = device
        self._helper = WorkQueue(lasting=True)
        self._helper_is_inside = False
        _all.append(self)

    def open(self, size: int, id: bytes, rank: int, monitor: CallMonitor, peers: Peers) -> None:
        """Make the communicator, which takes until all its members have called this."""

        def create(_: None) -> None:
            try:
                self.handle = nccl.NcclCommunicator(size, id, rank)
            except TypeError:  # CuPy 13 takes the id as C chars.
                char = "B"
                if platform.machine() == "x86_64":  # A char is signed there.
                    char = "b"
                chars = struct.unpack(f"{len(id)}{char}", id)
                self.handle = nccl.NcclCommunicator(size, chars, rank)

        self.call_blocking(create, monitor, peers)

    def call(self, step: Callable[[Any], object]) -> None:
        """Pass the handle to `step`, which makes NCCL calls with it."""
        with self.lock:
            self._refuse_if_ended()
            step(self.handle)

    def call_blocking(
        self, step: Callable[[Any], object], monitor: CallMonitor, peers: Peers, lag: float = 0
    ) -> None:
        """Like `call`, for a step that may block inside NCCL until the peers have made theirs.

        No earlier work may be unfinished, as nothing can abort it while the step is stuck.
        """

        def work() -> None:
            self._helper_is_inside = True
            try:
                self.call(step)
            finally:
                self._helper_is_inside = False
                if self.ended:
                    self.abort()

        self.watch(work, monitor, peers, lag)

    def watch(
        self, work: Callable[[], object], monitor: CallMonitor, peers: Peers, lag: float = 0
    ) -> None:
        """Do `work` on the helper thread, while this one keeps the deadline without calling CUDA.

        `lag` is how long the work may go on after a peer has done its part and left.
        """

        def on_device() -> Exception | None:
            # The error is returned, because one that is raised after the wait would be printed.
            try:
                cupy.cuda.runtime.setDevice(self.device)
                work()
            except Exception as error:
                return error
            return None

        task = self._helper.submit(on_device)
        try:
            while not concurrent.futures.wait([task], TICK).done:
                self._refuse_if_ended()
                monitor.tick(peers, time.monotonic() - lag)
                self._check_for_errors()
            error = task.result()
            if error:
                raise error
        except FAULTS as fault:
            explain(fault, monitor, peers)
        finally:
            monitor.finish()

    def abort(self) -> bool:
        """End the communicator's kernels, whose results are then worthless.

        The answer is False if that was impossible, because a caller is stuck inside NCCL.
        """
        self.ended = True
        if self._helper_is_inside:
            return True  # The helper aborts if it ever comes out.
        if not self.lock.acquire(timeout=_PATIENCE):
            return self._helper_is_inside
        try:
            if self.handle:
                self.handle.abort()  # CuPy does nothing the second time.
        finally:
            self.lock.release()
        return True

    def release(self) -> None:
        """Abort the communicator for good, and let its helper thread end."""
        self.abort()
        self._helper.close()
        with contextlib.suppress(ValueError):
            _all.remove(self)

    def _check_for_errors(self) -> None:
        """Raise any error that NCCL has met in the background. This makes no CUDA call."""
        if self.lock.acquire(blocking=False):
            try:
                if self.handle and not self.ended:
                    self.handle.check_async_error()
            finally:
                self.lock.release()

    def _refuse_if_ended(self) -> None:
        if isinstance(self.failure, Error):
            raise copy.copy(self.failure)
        if self.ended:
            raise Error("this NCCL communicator was aborted after an earlier failure")

    def _close(self, cleanly: bool) -> None:
        cupy.cuda.runtime.setDevice(self.device)
        if not cleanly or self.ended or self.lock.locked():
            self.abort()
            return
        self.ended = True
        with self.lock:
            if self.handle:
                self.handle.destroy()  # It sends what is still on its way.


def explain(fault: Exception, monitor: CallMonitor, peers: Peers) -> NoReturn:
    """Raise the best error for a fault. Its usual cause is a dead peer, whom the store names."""
    hint = ""
    if isinstance(fault, nccl.NcclError):
        hint = "; run again with --env NCCL_DEBUG=WARN"
        deadline = time.monotonic() + EXIT_KNOWN_WITHIN
        while time.monotonic() < deadline:
            monitor.tick(peers)
            time.sleep(TICK)
    raise Error(f"{monitor.title} failed on the GPU: {fault}{hint}") from fault


def close_all(cleanly: bool) -> None:
    """End every communicator at exit. One that is stuck cannot keep the process alive."""
    threads = []
    for each in _all.copy():
        thread = threading.Thread(target=each._close, args=[cleanly], daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Early releases of Python 3.12 start no threads at exit.
            each._close(cleanly=False)
        else:
            threads.append(thread)
    deadline = time.monotonic() + _PATIENCE
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
