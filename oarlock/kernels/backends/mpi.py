"""The `mpi` backend, for clusters whose MPI knows their network better than TCP does.

Ranks first compare signatures in a call that can be watched. Only then does a blocking one run.
"""

import atexit
import functools
import os
import time
import zlib
from typing import Any

import numpy as np

from oarlock.errors import Error
from oarlock.kernels import calls, work_queue
from oarlock.kernels.arrays import reduction
from oarlock.kernels.arrays.host import Array, bytes_of, present
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.directory import PeerDirectory
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.transfer import TICK

_LARGEST = 1 << 30  # bytes in one count, which is an int before MPI 4
_SCRATCH = 32 << 20
_IN_FLIGHT = 2.0  # seconds for a call to end here after a rank has finished it and left
# MPIs lack the other reductions, or differ on them: on overflow, NaN and unsigned order.
_NATIVE = {"sum": "ilqILQfdFD", "avg": "fdFD", "prod": "ilqILQfd", "max": "ilq", "min": "ilq"}


def load(mesh: PeerDirectory) -> None:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(
            f"the mpi backend needs mpi4py and an MPI ({error}); run: pip install mpi4py"
        ) from None
    if (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) != (mesh.rank, len(mesh.cards)):
        raise Error(
            f"to MPI this is rank {MPI.COMM_WORLD.rank} of {MPI.COMM_WORLD.size}; "
            "start the job with that MPI's mpirun or srun, or pass backend='auto'"
        )


@functools.cache
def guard_exit(mesh: PeerDirectory) -> None:
    """MPI_Finalize waits for all ranks, so one that ends early would stay there unnoticed."""

    @atexit.register
    def leave() -> None:
        if os.getpid() == mesh.pid:
            if work_queue.finish():
                mesh.give_up("", "has reached the end of its script")
            else:
                from mpi4py.run import set_abort_status

                set_abort_status(1)


class Mpi(Backend):
    name = "mpi"

    def __init__(self, team: Members) -> None:
        from mpi4py import MPI

        super().__init__(team)
        self._mpi: Any = MPI
        members = MPI.COMM_WORLD.group.Incl(list(team.members))
        self._comm: Any = MPI.COMM_WORLD.Create_group(
            members, zlib.crc32(team.name.encode()) % 32768
        )
        members.Free()

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if not self._agree(call):
            return False
        if any(array is not None and array.nbytes for array in (source, target)):
            (self._reduce if call.kind in calls.REDUCING else self._copy)(call, source, target)
        return True

    def _agree(self, call: Call) -> bool:
        signature = call.signature >> 1
        extremes = np.array([signature, -signature], np.int64)
        request = self._comm.Iallreduce(self._mpi.IN_PLACE, extremes, self._mpi.MAX)
        self._held = extremes  # MPI may still write to it after an error here
        began = looked = time.monotonic()
        vigil, others = None, [n for n in self.team.members if n != self.team.mesh.rank]
        try:
            while not request.Test():
                if (now := time.monotonic()) - looked > TICK:
                    vigil, looked = vigil or self.team.vigil(call), now
                    vigil.tick(lambda: others, now - _IN_FLIGHT)
                time.sleep(0.0005) if now - began > TICK else os.sched_yield()
        finally:
            if vigil:
                vigil.over()
        return bool(extremes[0] == -extremes[1])

    def _copy(self, call: Call, source: Array | None, target: Array | None) -> None:
        comm, size = self._comm, self.team.size
        given, taken = (None if array is None else bytes_of(array) for array in (source, target))
        dealt = call.kind in calls.DEALING
        length = len(given) // (size if dealt else 1) if given is not None else len(present(taken))
        block = self._block(length)
        sent, received = (
            [array, 1, block] if array is not None else None for array in (given, taken)
        )
        try:
            if call.kind == "broadcast":
                comm.Bcast(sent, call.root)
            elif call.kind in ("gather", "scatter"):
                (comm.Scatter if dealt else comm.Gather)(sent, received, call.root)
            else:
                (comm.Alltoall if dealt else comm.Allgather)(sent, received)
        finally:
            block.Free()

    def _block(self, length: int) -> Any:
        byte = self._mpi.BYTE
        if length <= _LARGEST:
            return byte.Create_contiguous(length).Commit()
        (count, rest), large = divmod(length, _LARGEST), byte.Create_contiguous(_LARGEST)
        block = self._mpi.Datatype.Create_struct([count, rest], [0, length - rest], [large, byte])
        large.Free()
        return block.Commit()

    def _reduce(self, call: Call, source: Array | None, target: Array | None) -> None:
        comm, size = self._comm, self.team.size
        blocks = present(source).reshape(size if call.kind == "reduce_scatter" else 1, -1)
        result = present(target).reshape(-1) if calls.takes(call, self.team.rank) else None
        native = blocks.dtype.char in _NATIVE[call.op] and blocks.dtype.isnative
        whole = native and len(blocks) == 1
        step = max(1, (_LARGEST if whole else _SCRATCH // size) // blocks.itemsize)
        for start in range(0, blocks.shape[1], step):
            part = np.ascontiguousarray(blocks[:, start : start + step])
            out = None if result is None else result[start : start + step]
            if native:
                self._reduce_natively(call, part, out)
                continue
            everyones = np.empty((size, part.shape[1]), part.dtype)
            exchange = comm.Allgather if len(blocks) == 1 else comm.Alltoall
            exchange(bytes_of(part), bytes_of(everyones))
            if out is not None:
                reduction.combine(list(everyones), call.op, out)

    def _reduce_natively(self, call: Call, part: Array, out: Array | None) -> None:
        comm, mpi = self._comm, self._mpi
        op = getattr(mpi, "SUM" if call.op == "avg" else call.op.upper())
        if call.kind == "reduce_scatter":
            comm.Reduce_scatter_block(part, out, op)
        elif call.kind == "all_reduce":
            comm.Allreduce(mpi.IN_PLACE, out, op)
        else:
            comm.Reduce(part if out is None else mpi.IN_PLACE, out, op, call.root)
        if call.op == "avg" and out is not None:
            with np.errstate(all="ignore"):
                reduction.divide(out, self.team.size)
