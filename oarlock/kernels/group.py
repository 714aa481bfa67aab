"""The collectives that users call. Arguments and layout are checked here, for every backend."""

import operator
from typing import TypeVar

from oarlock.kernels.backend import Backend
from oarlock.kernels.calls import OPS, Call

T = TypeVar("T")


class Group:
    """Ranks that make the same collective calls in the same order. `oarlock.init()` makes one."""

    def __init__(self, backend: Backend, rank: int, size: int, local_rank: int) -> None:
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        self.backend = backend.name
        self._backend = backend
        # Entering a Python method already costs more than a small all-reduce in C.
        general = {name: getattr(self, name) for name in ("all_reduce", "broadcast", "barrier")}
        for name, shortcut in backend.shortcuts(general).items():
            setattr(self, name, shortcut)

    def all_reduce(self, x: T, op: str = "sum") -> T:
        """Combine `x` over all ranks, in place, and return it. `op`: sum, max, min, prod or avg."""
        from oarlock.kernels import arrays

        try:
            if op not in OPS:
                raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
            array = arrays.as_array(x)
            arrays.check_reducible(array, op)
            arrays.check_writable(array)
            data = arrays.plain(array)
        except (TypeError, ValueError) as error:
            self._backend.decline("all_reduce", str(error))
            raise
        self._backend.all_reduce(Call("all_reduce", array, OPS.index(op)), data)
        if data is not array:
            array[...] = data
        return x

    def broadcast(self, x: T, src: int = 0) -> T:
        """Overwrite `x` with rank `src`'s, and return it."""
        from oarlock.kernels import arrays

        try:
            if not hasattr(src, "__index__") or not 0 <= operator.index(src) < self.size:
                raise ValueError(f"src must be a rank from 0 to {self.size - 1}, not {src!r}")
            array = arrays.as_array(x)
            arrays.check_movable(array)
            if self.rank != src:
                arrays.check_writable(array)
            data = arrays.plain(array)
        except (TypeError, ValueError) as error:
            self._backend.decline("broadcast", str(error))
            raise
        self._backend.broadcast(Call("broadcast", array, operator.index(src)), data)
        if data is not array and self.rank != src:
            array[...] = data
        return x

    def barrier(self) -> None:
        """Wait until every rank has called it."""
        self._backend.barrier()

    def __repr__(self) -> str:
        return f"<oarlock.Group rank {self.rank} of {self.size} on {self.backend}>"
