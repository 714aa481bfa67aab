"""What the backends whose calls run in C have in common: `shm`, and `tcp` where it is compiled."""

from typing import Any, NoReturn

import numpy as np

from oarlock import interrupts
from oarlock.kernels.arrays import dtypes
from oarlock.kernels.arrays.host import Array, as_array
from oarlock.kernels.backends import _native
from oarlock.kernels.backends.base import Backend, Methods
from oarlock.kernels.calls import OPS, Call, caller
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.peers.members import GAVE_UP, Members
from oarlock.kernels.peers.monitor import CallMonitor


class PortBackend(Backend):
    """The C kernel calls the methods that start with `on_`. _native.pyi says when."""

    gathers_in_place = True
    _port: _native.Port  # A subclass makes it.

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self._monitor: CallMonitor | None = None  # for the call in progress, once it has ticked

    def shortcuts(self, general: Methods) -> Methods:
        self._port.set_fallbacks(dict(general))
        return {name: getattr(self._port, name) for name in general if hasattr(self._port, name)}

    def divert(self, diverted: bool) -> None:
        self._port.diverted = diverted

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        # The buffer protocol cannot name some dtypes, so the kernel sees those under an alias.
        alias = None
        extra = self._extra_of(call)
        is_bfloat16 = call.dtype is not None and dtypes.is_bfloat16(call.dtype)
        if is_bfloat16:
            alias = np.dtype(np.uint16)
        elif call.dtype is not None and not dtypes.ops_for(call.dtype):
            alias = np.dtype(f"V{call.dtype.itemsize}")
            extra = call.signature  # The ranks must still agree on the real dtype.
        if alias is not None and source is not None:
            source = source.view(alias)
        if alias is not None and target is not None:
            target = target.view(alias)
        return self._port.run(
            call, call.kind, source, target, call.op, call.root, extra, is_bfloat16
        )

    def step(self, call: Call, source: Array | None, target: Array | None) -> bool:
        # The port makes the other checks itself, because the shortcuts do not come through here.
        self.check_usable()
        return self.try_run(call, source, target)

    @interrupts.defer
    def abandon(self, error: BaseException) -> None:
        self._port.abandon()
        super().abandon(error)

    def close(self, error: GroupDropped) -> bool:
        self._failure = error
        was_in_a_call = self._port.close()
        return was_in_a_call and not self.shows_abandonment

    def release(self) -> None:
        self._port.close()

    def on_start(self, kind: str, subject: Any, op: int, root: int) -> None:
        peer = self.abandoned_by()
        if peer is not None:
            self._monitor_for(call_of(kind, subject, op, root)).refuse_to_start(peer, GAVE_UP)

    def on_tick(self, kind: str, subject: Any, op: int, root: int) -> None:
        if self._monitor is None:
            self._monitor = self._monitor_for(call_of(kind, subject, op, root))
        self._tick(self._monitor)

    def on_wait_over(self) -> None:
        monitor = self._monitor
        self._monitor = None
        if monitor is not None:
            monitor.finish()

    def on_disagreement(self, kind: str, subject: Any, op: int, root: int) -> NoReturn:
        self.explain(call_of(kind, subject, op, root))

    @interrupts.defer
    def on_abandoned(self, error: BaseException) -> None:
        self.abandon(error)
        self.on_wait_over()

    def on_unusable(self, obstacle: str) -> NoReturn:
        self.refuse(obstacle)

    def _extra_of(self, call: Call) -> int:
        """Return what tells calls apart, beside their kinds, arrays, operators and roots."""
        return call.extra

    def _monitor_for(self, call: Call) -> CallMonitor:
        return self.members.monitor(call)

    def _tick(self, monitor: CallMonitor) -> None:
        monitor.tick(self._absent)

    def _absent(self) -> list[int]:
        return [self.members.ranks[rank] for rank in sorted(self._port.absent())]


def call_of(kind: str, subject: Any, op: int, root: int) -> Call:
    """Describe the kernel's call. A shortcut has made no Call, and gives its array instead."""
    if isinstance(subject, Call):
        return subject
    if subject is None:
        return Call(kind, caller())
    array = as_array(subject)
    return Call(kind, caller(), array.dtype, array.shape, OPS[op], root)
