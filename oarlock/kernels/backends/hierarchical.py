"""The backend for several hosts: shared memory inside each host, and TCP between them.

The first rank of each host is its *leader*, and speaks for it to the other hosts.
"""

from typing import NamedTuple

import numpy as np

from oarlock.kernels.arrays import dtypes, reduction
from oarlock.kernels.arrays.host import Array, present
from oarlock.kernels.backends.base import Alone, Backend
from oarlock.kernels.backends.shm.backend import SharedMemory
from oarlock.kernels.backends.shm.transport import SharedMemoryTransport
from oarlock.kernels.backends.tcp.compiled import CompiledTcp
from oarlock.kernels.backends.transport import Transport
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members

_WIDENED_PIECE = 1 << 20  # Half-precision values are reduced as float32, this many at a time.


class _Position(NamedTuple):
    host: int
    rank_on_host: int


class HierarchicalBackend(Backend):
    name = "shm+tcp"

    def __init__(self, members: Members, call: Call) -> None:
        super().__init__(members)
        self._hosts = members.by_host()
        position = self._locate(members.rank)
        self._host = position.host
        neighbours = members.part("host", self._hosts[self._host])
        self._inside: Backend = Alone(neighbours)
        if neighbours.size > 1:
            self._inside = SharedMemory(neighbours, call)
        self._between: CompiledTcp | None = None
        if position.rank_on_host == 0:
            leaders = members.part("leaders", [ranks[0] for ranks in self._hosts])
            self._between = CompiledTcp(leaders)
        # Data that no host would receive twice gains nothing from going through the leaders.
        self._direct = CompiledTcp(members.part("direct", range(members.size)), agreed=True)

    def new_transport(self) -> Transport:
        return SharedMemoryTransport(self.members)

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if not self._agree(call):
            return False
        if call.kind == "all_reduce":
            self._all_reduce(call, present(source))
        elif call.kind == "broadcast":
            self._broadcast(call, present(source))
        elif any(array is not None and array.nbytes for array in (source, target)):
            self._direct.try_run(call, source, target)
        return True

    def release(self) -> None:
        for stage in self._inside, self._between, self._direct:
            if stage is not None:
                stage.release()

    def _locate(self, rank: int) -> _Position:
        host = next(host for host, ranks in enumerate(self._hosts) if rank in ranks)
        return _Position(host, self._hosts[host].index(rank))

    def _agree(self, call: Call) -> bool:
        """Compare the call inside each host, between the hosts, and inside each host again.

        A rank that has seen a disagreement passes it on, by making a call unlike any other rank's.
        """
        barrier = call.part("barrier")
        agreed = True
        for stage in self._inside, self._between, self._inside:
            if stage is not None and not stage.try_run(barrier, None, None):
                agreed = False
                barrier = barrier._replace(extra=self.members.rank)
        return agreed

    def _all_reduce(self, call: Call, data: Array) -> None:
        flat = data.reshape(-1)
        if not dtypes.is_half(data.dtype):
            self._reduce_in_stages(call, flat)
            return
        for start in range(0, flat.size, _WIDENED_PIECE):
            piece = flat[start : start + _WIDENED_PIECE]
            with np.errstate(all="ignore"):
                widened = piece.astype(np.float32)
                self._reduce_in_stages(call, widened)
                piece[...] = widened

    def _reduce_in_stages(self, call: Call, data: Array) -> None:
        op = call.op
        if op == "avg":  # The leaders divide once, when they have the whole sum.
            op = "sum"
        _run_in_place(self._inside, call.part("reduce", data, op), data)
        if self._between:
            _run_in_place(self._between, call.part("all_reduce", data, op), data)
            if call.op == "avg":
                with np.errstate(all="ignore"):
                    reduction.divide(data, self.members.size)
        _run_in_place(self._inside, call.part("broadcast", data), data)

    def _broadcast(self, call: Call, data: Array) -> None:
        root = self._locate(call.root)
        if root.host == self._host:
            _run_in_place(self._inside, call.part("broadcast", data, root=root.rank_on_host), data)
        if self._between:
            _run_in_place(self._between, call.part("broadcast", data, root=root.host), data)
        if root.host != self._host:
            _run_in_place(self._inside, call.part("broadcast", data), data)


def _run_in_place(stage: Backend, call: Call, data: Array) -> None:
    """Run one stage of a call that the ranks have agreed on."""
    agreed = stage.try_run(call, data, data)
    assert agreed
