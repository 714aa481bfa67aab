"""The backend for several hosts: shared memory inside each host, and TCP between them.

The first rank of each host is its *leader*, and speaks for it to the other hosts.
"""

import math
from typing import NamedTuple

import numpy as np

from oarlock.kernels import calls
from oarlock.kernels.arrays import dtypes, reduction
from oarlock.kernels.arrays.host import Array, bytes_of, present
from oarlock.kernels.backends.base import Alone, Backend
from oarlock.kernels.backends.shm.backend import SharedMemory
from oarlock.kernels.backends.shm.transport import SharedMemoryTransport
from oarlock.kernels.backends.tcp.compiled import CompiledTcp
from oarlock.kernels.backends.transport import Transport
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members

_SMALL = 256 << 10  # Copying this many bytes is quicker than a round between the hosts.
_TINY = 16 << 10  # Sending this many bytes, needed or not, is quicker than such a round.
_WIDENED_PIECE = 1 << 20  # Half-precision values are reduced as float32, this many at a time.


class _Position(NamedTuple):
    host: int
    rank_on_host: int


class HierarchicalBackend(Backend):
    name = "shm+tcp"

    def __init__(self, members: Members, call: Call) -> None:
        super().__init__(members)
        hosts = members.by_host()
        self._positions = {
            rank: _Position(host, rank_on_host)
            for host, ranks in enumerate(hosts)
            for rank_on_host, rank in enumerate(ranks)
        }
        # A table has a row for each position, and so some to spare unless the hosts are alike.
        width = max(map(len, hosts))
        self._table_shape = len(hosts), width
        places = sorted(self._positions.items())
        self._row_numbers = np.array([host * width + index for _, (host, index) in places])
        position = self._positions[members.rank]
        self._host = position.host
        neighbours = members.part("host", hosts[self._host])
        self._inside: Backend = Alone(neighbours)
        if neighbours.size > 1:
            self._inside = SharedMemory(neighbours, call)
        self._between: CompiledTcp | None = None
        if position.rank_on_host == 0:
            leaders = members.part("leaders", [ranks[0] for ranks in hosts])
            self._between = CompiledTcp(leaders)
        # The other calls would gain nothing from the leaders, or would round differently.
        self._direct = CompiledTcp(members.part("direct", range(members.size)), agreed=True)

    def new_transport(self) -> Transport:
        return SharedMemoryTransport(self.members)

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if call.kind == "barrier":
            return self._check(call)
        if source is not None:
            source_bytes = source.nbytes
        else:  # Only the root of a scatter has the source, which is a target for each rank.
            source_bytes = present(target).nbytes * self.members.size
        table_bytes = source_bytes * math.prod(self._table_shape)
        if call.kind in ("all_reduce", "broadcast"):
            if source_bytes <= _SMALL:
                return self._try_on_copy(call, present(source))
        elif table_bytes <= _TINY or (call.kind == "all_gather" and table_bytes <= _SMALL):
            return self._try_with_table(call, source, target, source_bytes)

        if not self._check(call):
            return False
        if call.kind == "all_reduce":
            self._all_reduce(call, present(source).reshape(-1))
        elif call.kind == "broadcast":
            self._broadcast(_Stages(call, self.members.rank, is_checked=True), present(source))
        else:
            self._direct.try_run(call, source, target)
        return True

    def release(self) -> None:
        for stage in self._inside, self._between, self._direct:
            if stage is not None:
                stage.release()

    def _check(self, call: Call) -> bool:
        """Say whether all ranks have made the same call."""
        stages = _Stages(call, self.members.rank)
        for backend in self._inside, self._between, self._inside:
            stages.sit_out(backend)
        return stages.agreed

    def _try_on_copy(self, call: Call, data: Array) -> bool:
        """Move a small array in the stages that check the call, which may still fail after one."""
        stages = _Stages(call, self.members.rank)
        if call.kind == "broadcast":
            copy = data.copy()
            self._broadcast(stages, copy)
        else:
            copy = _widened(data)
            self._reduce(stages, copy)
        if stages.agreed and calls.takes(call, self.members.rank):
            _store(copy, data)
        return stages.agreed

    def _try_with_table(
        self, call: Call, source: Array | None, target: Array | None, row_bytes: int
    ) -> bool:
        """Give every rank the whole of every source, in the stages that check the call."""
        stages = _Stages(call, self.members.rank)
        table = np.zeros((*self._table_shape, row_bytes), np.uint8)
        if source is not None:
            row = bytes_of(source)
        else:
            row = np.zeros(row_bytes, np.uint8)
        if self._between:
            rows_here = np.zeros_like(table[0])
            stages.gather(self._inside, "gather", row, rows_here[: self._inside.members.size])
            stages.gather(self._between, "all_gather", rows_here, table)
        else:
            stages.gather(self._inside, "gather", row, None)
        stages.run(self._inside, "broadcast", table)
        if stages.agreed and row_bytes and calls.takes(call, self.members.rank):
            rows = table.reshape(-1, row_bytes).take(self._row_numbers, axis=0)
            _compute_from_rows(call, self.members.rank, rows, present(target))
        return stages.agreed

    def _all_reduce(self, call: Call, data: Array) -> None:
        stages = _Stages(call, self.members.rank, is_checked=True)
        if not dtypes.is_half(data.dtype):
            self._reduce(stages, data)
            return
        for start in range(0, data.size, _WIDENED_PIECE):
            piece = data[start : start + _WIDENED_PIECE]
            widened = _widened(piece)
            self._reduce(stages, widened)
            _store(widened, piece)

    def _reduce(self, stages: "_Stages", data: Array) -> None:
        op = stages.call.op
        if op == "avg":  # The leaders divide once, when they have the whole sum.
            op = "sum"
        stages.run(self._inside, "reduce", data, op)
        stages.run(self._between, "all_reduce", data, op)
        if self._between and stages.call.op == "avg":
            with np.errstate(all="ignore"):
                reduction.divide(data.reshape(-1), self.members.size)
        stages.run(self._inside, "broadcast", data)

    def _broadcast(self, stages: "_Stages", data: Array) -> None:
        root = self._positions[stages.call.root]
        if root.host == self._host:
            stages.run(self._inside, "broadcast", data, root=root.rank_on_host)
            stages.run(self._between, "broadcast", data, root=root.host)
            stages.sit_out(self._inside)
        else:
            stages.sit_out(self._inside)
            stages.run(self._between, "broadcast", data, root=root.host)
            stages.run(self._inside, "broadcast", data)


class _Stages:
    """Takes the steps of one call, and keeps track of whether the ranks agree on it.

    Every call starts with a step inside each host, one between the hosts, and one inside each host
    again. A rank that has seen a disagreement passes it on, by making a call unlike any other
    rank's. So after those three, all ranks know. A rank's backend is None if it has no part.
    """

    def __init__(self, call: Call, rank: int, is_checked: bool = False) -> None:
        self.call = call
        self.agreed = True
        self._rank = rank
        self._is_checked = is_checked

    def run(
        self, backend: Backend | None, kind: str, data: Array | None, op: str = "sum", root: int = 0
    ) -> None:
        """Take a step that works in place."""
        if backend is not None:
            self._step(backend, self.call.part(kind, data, op, root), data, data)

    def gather(self, backend: Backend, kind: str, source: Array, target: Array | None) -> None:
        self._step(backend, self.call.part(kind, source), source, target)

    def sit_out(self, backend: Backend | None) -> None:
        """Take a step in which this rank has no data to move, unless nothing is left to check."""
        if not self._is_checked:
            self.run(backend, "barrier", None)

    def _step(
        self, backend: Backend, step: Call, source: Array | None, target: Array | None
    ) -> None:
        if self.agreed:
            self.agreed = backend.try_run(step, source, target)
        else:
            backend.try_run(self.call.part("barrier")._replace(extra=self._rank), None, None)
        assert self.agreed or not self._is_checked


def _compute_from_rows(call: Call, rank: int, rows: Array, target: Array) -> None:
    """Work out one rank's result from the bytes of every rank's source."""
    if call.kind in calls.DEALING:
        rows = rows.reshape(len(rows), len(rows), -1)[:, rank]
    if call.kind in calls.REDUCING:
        reduction.combine([row.view(target.dtype) for row in rows], call.op, target.reshape(-1))
    elif call.kind == "scatter":
        bytes_of(target)[...] = rows[call.root]
    else:
        bytes_of(target).reshape(rows.shape)[...] = rows


def _widened(data: Array) -> Array:
    """Return a copy to reduce. Half-precision values are rounded only once, at the end."""
    if dtypes.is_half(data.dtype):
        with np.errstate(all="ignore"):
            return data.astype(np.float32)
    return data.copy()


def _store(values: Array, data: Array) -> None:
    if values.dtype == data.dtype:  # Setting the error state would cost more than a small copy.
        data[...] = values
        return
    with np.errstate(all="ignore"):
        data[...] = values
