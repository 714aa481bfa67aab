"""The backend for several hosts with several ranks. tcp/stages.py has its algorithms."""

from typing import Any

import numpy as np

from oarlock.kernels.arrays import dtypes, reduction
from oarlock.kernels.arrays.host import Array, present
from oarlock.kernels.backends.base import Methods
from oarlock.kernels.backends.shm.backend import SharedMemory
from oarlock.kernels.backends.tcp import stages
from oarlock.kernels.backends.tcp.compiled import CompiledTcp
from oarlock.kernels.backends.tcp.schedule import Schedule
from oarlock.kernels.backends.transport import StreamTransport, Transport
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor

_WIDENED_PIECE = 1 << 20  # Half-precision values are reduced as float32, this many at a time.


class HierarchicalBackend(CompiledTcp):
    """An all-reduce here combines twice: inside each host, and then between the hosts.

    But an average must be divided only once, and half-precision values rounded only once. So Python
    turns those two into plain reductions, and the shortcut passes them on.
    """

    name = "shm+tcp"

    def __init__(self, members: Members, call: Call) -> None:
        here = next(ranks for ranks in members.by_host() if members.rank in ranks)
        self._neighbours = members.part("host", here)
        inside = self._wire = None
        if self._neighbours.size > 1:
            shared = SharedMemory(self._neighbours, call)
            inside, self._wire = shared._port, shared.wire
        super().__init__(members, inside)

    def new_transport(self) -> Transport:
        return StreamTransport(self.members, self._wire)

    def shortcuts(self, general: Methods) -> Methods:
        direct = super().shortcuts(general)

        def all_reduce(x: Any, op: Any = "sum", *, wait: bool = True) -> Any:
            if type(x) is np.ndarray and x.itemsize != 2 and type(op) is str and op != "avg":
                return direct["all_reduce"](x, op, wait=wait)
            return general["all_reduce"](x, op, wait=wait)

        return {**direct, "all_reduce": all_reduce}

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if call.kind != "all_reduce":
            return super().try_run(call, source, target)
        data = present(source)
        if dtypes.is_half(data.dtype):
            return self._try_widened(call, data.reshape(-1))
        if call.op == "avg":
            return self._try_part(call, data.reshape(-1))
        return super().try_run(call, data, data)

    def _try_widened(self, call: Call, data: Array) -> bool:
        try:
            for start in range(0, max(1, data.size), _WIDENED_PIECE):
                piece = data[start : start + _WIDENED_PIECE]
                with np.errstate(all="ignore"):
                    widened = piece.astype(np.float32)
                    if not self._try_part(call, widened):
                        return False
                    piece[...] = widened
        except MemoryError as error:
            self.abandon(error)
            raise
        return True

    def _try_part(self, call: Call, data: Array) -> bool:
        """All-reduce flat data as a part of a call."""
        if call.op != "avg":
            return super().try_run(call.part("all_reduce", data, call.op), data, data)
        if not super().try_run(call.part("all_reduce", data, "sum"), data, data):
            return False
        with np.errstate(all="ignore"):
            reduction.divide(data, self.members.size)
        return True

    def _plan(self, kind: str, root: int, block: int) -> Schedule:
        return stages.plan(self._place, kind, root, block)

    def _tick(self, monitor: CallMonitor) -> None:
        if self._port.absent_inside() is None:
            super()._tick(monitor)
        else:
            monitor.tick(self._absent_inside)

    def _absent_inside(self) -> list[int]:
        return [self._neighbours.ranks[rank] for rank in self._port.absent_inside() or ()]
