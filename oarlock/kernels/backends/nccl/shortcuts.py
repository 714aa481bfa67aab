"""The quick way for a plain all_reduce, reduce or broadcast on the GPU. repeater.c explains it."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy

from oarlock.kernels import calls
from oarlock.kernels.backends.base import Methods
from oarlock.kernels.backends.nccl import arrays, checks, moves, ordering, watchdog
from oarlock.kernels.backends.nccl._repeater import Repeater
from oarlock.kernels.backends.nccl.communicator import Communicator
from oarlock.kernels.calls import Call
from oarlock.kernels.validation import INVALID, check_rank, describe
from oarlock.kernels.work_queue import Batch


class _Plan(NamedTuple):
    """What is the same each time that one line of a script makes one call."""

    call: Call
    signature: int
    method: Callable[..., None]  # It takes the array's address twice, `arguments` and a stream.
    arguments: tuple[int, ...]


class Shortcuts:
    """One group's repeater, and the Python that works out a plan for each new call."""

    def __init__(
        self,
        general: Methods,
        size: int,
        communicator: Communicator,
        spare_events: list[int],
        fail: Callable[[BaseException, Call], None],
    ) -> None:
        self.thread = threading.current_thread()  # the one that last opened the repeater
        self._general = general
        self._size = size
        self._communicator = communicator
        self._repeater = Repeater(
            general=general,
            learn=self._learn,
            fail=fail,
            array_type=cupy.ndarray,
            device=communicator.device,
            get_device=cupy.cuda.runtime.getDevice,
            get_stream=cupy.cuda.get_current_stream,
            new_event=watchdog.new_event,
            record_event=cupy.cuda.runtime.eventRecord,
            spare_events=spare_events,
            acquire=communicator.lock.acquire,
            release=communicator.lock.release,
            pending=ordering.pending,
        )

    def methods(self) -> Methods:
        return {
            kind: functools.wraps(self._general[kind])(functools.partial(self._repeater.call, kind))
            for kind in calls.IN_PLACE
        }

    def open(self, batch: Batch, launched: int, limit: int) -> None:
        self.thread = threading.current_thread()
        self._repeater.open(batch, launched, limit)

    def close(self) -> int:
        """Return the number of the last launch, or 0 if the repeater was not open."""
        return self._repeater.close()

    def _learn(self, kind: str, /, *arguments: Any, **options: Any) -> _Plan | None:
        """Return None for a call that must always take the general path."""
        frame = sys._getframe(1)
        site = calls.caller()
        if site != (frame.f_code.co_filename, frame.f_lineno):
            return None  # oarlock's own code is calling, on behalf of different lines each time.
        try:
            given = inspect.signature(self._general[kind]).bind(*arguments, **options).arguments
            x = given["x"]
            root_name = calls.root_name(kind)
            root = check_rank(root_name, given.get(root_name, 0), self._size)
            call = describe(kind, site, x.dtype, x.shape, given.get("op", "sum"), root)
        except INVALID:
            return None
        if not given.get("wait", True) or not arrays.is_plain(x):
            return None
        native = moves.in_place(call)
        if native is None:
            return None
        method = getattr(self._communicator.handle, native.method)
        return _Plan(*checks.describe(call), method, native.arguments)
