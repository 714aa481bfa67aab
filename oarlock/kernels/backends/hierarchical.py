"""The backend for several hosts: shared memory inside each, and TCP between their first ranks."""

import numpy as np

from oarlock.kernels.arrays import dtypes, reduction
from oarlock.kernels.arrays.host import Array
from oarlock.kernels.backends.base import Alone, Backend
from oarlock.kernels.backends.shm.backend import SharedMemory
from oarlock.kernels.backends.tcp import Tcp
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members

_WIDEN = 1 << 20  # halves that are held as float32 at a time


class HierarchicalBackend(Backend):
    name = "shm+tcp"

    def __init__(self, team: Members, call: Call) -> None:
        super().__init__(team)
        self._hosts = team.by_host()
        self._host, place = self._locate(team.rank)
        inside = team.part("host", self._hosts[self._host])
        self._inside = SharedMemory(inside, call) if inside.size > 1 else Alone(inside)
        leaders = [ranks[0] for ranks in self._hosts]
        self._between = None if place else Tcp(team.part("leaders", leaders))
        self._direct = Tcp(team)  # for data that no host would receive twice

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if not self._agree(call):
            return False
        if call.kind in ("all_reduce", "broadcast"):
            assert source is not None
            (self._all_reduce if call.kind == "all_reduce" else self._broadcast)(call, source)
        elif any(array is not None and array.nbytes for array in (source, target)):
            self._direct.move(call, source, target)
        return True

    def _locate(self, rank: int) -> tuple[int, int]:
        return next((h, ranks.index(rank)) for h, ranks in enumerate(self._hosts) if rank in ranks)

    def _agree(self, call: Call) -> bool:
        """Inside each host, between the hosts, and inside again. A dissenter differs from all."""
        usual = call.part("barrier")
        dissent = usual._replace(tag=self.team.rank)
        agreed = True
        for stage in self._inside, self._between, self._inside:
            if stage:
                agreed = stage.try_run(usual if agreed else dissent, None, None) and agreed
        return agreed

    def _all_reduce(self, call: Call, data: Array) -> None:
        if not dtypes.is_half(data.dtype):
            self._reduce_in_stages(call, data.reshape(-1))
            return
        for at in range(0, data.size, _WIDEN):
            piece = data.reshape(-1)[at : at + _WIDEN]
            with np.errstate(all="ignore"):
                self._reduce_in_stages(call, wide := piece.astype(np.float32))
                piece[...] = wide

    def _reduce_in_stages(self, call: Call, data: Array) -> None:
        op = "sum" if call.op == "avg" else call.op
        _in_place(self._inside, call.part("reduce", data, op), data)
        if self._between:
            _in_place(self._between, call.part("all_reduce", data, op), data)
            if call.op == "avg":
                with np.errstate(all="ignore"):
                    reduction.divide(data, self.team.size)
        _in_place(self._inside, call.part("broadcast", data), data)

    def _broadcast(self, call: Call, data: Array) -> None:
        host, place = self._locate(call.root)
        if host == self._host:
            _in_place(self._inside, call.part("broadcast", data, root=place), data)
        if self._between:
            _in_place(self._between, call.part("broadcast", data, root=host), data)
        if host != self._host:
            _in_place(self._inside, call.part("broadcast", data), data)


def _in_place(stage: Backend, call: Call, data: Array) -> None:
    agreed = stage.try_run(call, data, data)
    assert agreed
