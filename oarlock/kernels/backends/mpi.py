"""The `mpi` backend, for clusters whose MPI knows their network better than TCP does.

The ranks first compare signatures in a nonblocking call, which can be watched for lost ranks and
timeouts. The blocking call that moves the data runs only after all ranks have arrived.

Messages go over sockets and not through MPI. A send that has begun cannot be withdrawn from MPI,
so a timeout, an interrupt or a lost peer would leave MPI using the caller's array. And messages
run on other threads beside the collectives, which needs MPI_THREAD_MULTIPLE.
"""

import atexit
import functools
import os
import time
import zlib
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.kernels import calls, work_queue
from oarlock.kernels.arrays import reduction
from oarlock.kernels.arrays.host import Array, bytes_of, present
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.directory import PeerDirectory
from oarlock.kernels.peers.members import HAS_ENDED, Members
from oarlock.kernels.peers.monitor import WHOLE_JOB
from oarlock.kernels.peers.transfer import TICK

_LARGEST_COUNT = 1 << 30  # Before MPI 4 a count is an int, so no count is of more bytes than this.
_SCRATCH_BYTES = 32 << 20
_IN_FLIGHT = 2.0  # A rank that has left without a word may still have finished so many seconds ago.
_LAST_CHANCE = 0.25  # An abandoned call is still finished if all arrive in this many seconds.
_TAG_LIMIT = 32768  # Every MPI has this many tags.

# MPI reduces only these dtype codes with each op. MPIs lack the other combinations, or differ on
# them: on overflow, on NaN, and on the order of unsigned numbers.
_NATIVE = {"sum": "ilqILQfdFD", "avg": "fdFD", "prod": "ilqILQfd", "max": "ilq", "min": "ilq"}

# MPI cannot withdraw a collective, and may write to the buffer of an abandoned one at any time.
_abandoned_buffers: list[object] = []
_backends: interrupts.WeakList["Mpi"] = interrupts.WeakList()


def load(directory: PeerDirectory) -> None:
    """Import mpi4py, and check that MPI numbers the ranks as the job does."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(
            f"the mpi backend needs mpi4py and an MPI ({error}); run: pip install mpi4py"
        ) from None
    if (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size) != (directory.rank, len(directory.peers)):
        raise Error(
            f"to MPI this is rank {MPI.COMM_WORLD.rank} of {MPI.COMM_WORLD.size}; "
            "start the job with oarlock launch or that MPI's mpirun, or pass backend='auto'"
        )


@functools.cache
def guard_exit(current_directory: Callable[[], PeerDirectory]) -> None:
    """Make sure that the other ranks notice if this rank's script ends before theirs.

    MPI_Finalize waits for all ranks, so this process would otherwise stay there and seem alive.
    """

    @atexit.register
    def leave() -> None:
        directory = current_directory()
        if os.getpid() != directory.pid:
            return
        if work_queue.finish():
            for backend in _backends:
                backend.members.directory.give_up(backend.after_latest_call, HAS_ENDED)
            directory.give_up(WHOLE_JOB, HAS_ENDED)
        else:
            from mpi4py.run import set_abort_status

            set_abort_status(1)


class Mpi(Backend):
    name = "mpi"

    def __init__(self, members: Members, call: Call) -> None:
        from mpi4py import MPI

        super().__init__(members)
        self._mpi: Any = MPI
        self._others = [rank for rank in members.ranks if rank != members.directory.rank]
        # Nothing can free a rank from Create_group, so the members first meet where something can.
        members.exchange(call, None, f"{members.name} mpi")
        identity = f"{members.name} {members.directory.generation}"
        tag = zlib.crc32(identity.encode()) % _TAG_LIMIT
        group = MPI.COMM_WORLD.group.Incl(list(members.ranks))
        # The communicator is never freed. MPI would give its context to a new communicator, which
        # could then receive what a member had sent for a call that it abandoned.
        self._comm: Any = MPI.COMM_WORLD.Create_group(group, tag)
        group.Free()
        _backends.add(self)

    @property
    def after_latest_call(self) -> str:
        """The scope that a rank gives up if this call was its last, and it has done its part."""
        return f"{self.members.name} after {self.members.steps}"

    @interrupts.defer
    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        # All ranks have made the same call if the largest signature is also the smallest.
        signature = call.signature >> 1
        extremes = array("q", (signature, -signature))
        request = self._comm.Iallreduce(self._mpi.IN_PLACE, extremes, self._mpi.MAX)
        try:
            self._await(call, request)
        except BaseException as error:
            _abandoned_buffers.append(extremes)
            self.abandon(error)
            # Ranks that arrive before they hear of this will go on to the blocking call. Nothing
            # could free them from it, so this rank must make it too.
            if _completes_soon(request) and extremes[0] == -extremes[1]:
                self._move(call, source, target)
            raise
        if extremes[0] != -extremes[1]:
            return False
        self._move(call, source, target)
        return True

    def _move(self, call: Call, source: Array | None, target: Array | None) -> None:
        data = source
        if data is None:
            data = target
        if data is None or not data.nbytes:
            return
        if call.kind == "all_reduce" and data.nbytes <= _LARGEST_COUNT and _is_native(call, data):
            self._reduce_in_mpi(call, data, data)
        elif call.kind in calls.REDUCING:
            self._reduce(call, source, target)
        else:
            self._copy(call, source, target)

    def _await(self, call: Call, request: Any) -> None:
        monitor = None  # Most waits are over before they need one.
        began = last_tick = time.monotonic()
        try:
            while not request.Test():
                now = time.monotonic()
                if now - last_tick > TICK:
                    last_tick = now
                    monitor = monitor or self.members.monitor(call)
                    monitor.tick(self._unfinished_peers, now - _IN_FLIGHT)
                if now - began > TICK:
                    time.sleep(0.0005)
                else:
                    os.sched_yield()
        finally:
            if monitor is not None:
                monitor.finish()

    def _unfinished_peers(self) -> list[int]:
        """Leave out the ranks that have done their part, however long its bytes take to come."""
        peers = self.members.directory.monitor
        scope = self.after_latest_call
        unfinished = [rank for rank in self._others if not peers.gave_up(rank, scope)]
        return unfinished or [self.members.directory.rank]  # The timeout must still count.

    def _copy(self, call: Call, source: Array | None, target: Array | None) -> None:
        if source is None:
            block_bytes = present(target).nbytes
        elif call.kind in calls.DEALING:
            block_bytes = source.nbytes // self.members.size
        else:
            block_bytes = source.nbytes
        count, unit = block_bytes, self._mpi.BYTE
        is_large = block_bytes * self.members.size > _LARGEST_COUNT
        if is_large:
            count, unit = 1, self._type_of_length(block_bytes)
        sent = received = None
        if source is not None:
            sent = [bytes_of(source), count, unit]
        if target is not None:
            received = [bytes_of(target), count, unit]
        try:
            if call.kind == "broadcast":
                self._comm.Bcast(sent, call.root)
            elif call.kind == "gather":
                self._comm.Gather(sent, received, call.root)
            elif call.kind == "scatter":
                self._comm.Scatter(sent, received, call.root)
            elif call.kind == "all_to_all":
                self._comm.Alltoall(sent, received)
            else:
                self._comm.Allgather(sent, received)
        finally:
            if is_large:
                unit.Free()

    def _type_of_length(self, length: int) -> Any:
        """Make a datatype of `length` bytes, with which a block of any size has a count of 1."""
        byte = self._mpi.BYTE
        if length <= _LARGEST_COUNT:
            return byte.Create_contiguous(length).Commit()
        count, rest = divmod(length, _LARGEST_COUNT)
        large = byte.Create_contiguous(_LARGEST_COUNT)
        block = self._mpi.Datatype.Create_struct([count, rest], [0, length - rest], [large, byte])
        large.Free()
        return block.Commit()

    def _reduce(self, call: Call, source: Array | None, target: Array | None) -> None:
        size = self.members.size
        block_count = 1
        if call.kind == "reduce_scatter":
            block_count = size
        blocks = present(source).reshape(block_count, -1)
        is_native = _is_native(call, blocks)
        piece_bytes = _SCRATCH_BYTES // size
        if is_native and block_count == 1:  # Nothing is copied, so only MPI limits the size.
            piece_bytes = _LARGEST_COUNT
        piece_length = max(1, piece_bytes // blocks.itemsize)
        for start in range(0, blocks.shape[1], piece_length):
            piece = np.ascontiguousarray(blocks[:, start : start + piece_length])
            out = None
            if calls.takes(call, self.members.rank):
                out = present(target).reshape(-1)[start : start + piece_length]
            if is_native:
                self._reduce_in_mpi(call, piece, out)
            else:
                self._reduce_in_numpy(call, piece, out)

    def _reduce_in_numpy(self, call: Call, piece: Array, out: Array | None) -> None:
        everyones = np.empty((self.members.size, piece.shape[1]), piece.dtype)
        if call.kind == "reduce_scatter":
            self._comm.Alltoall(bytes_of(piece), bytes_of(everyones))
        else:
            self._comm.Allgather(bytes_of(piece), bytes_of(everyones))
        if out is not None:
            reduction.combine(list(everyones), call.op, out)

    def _reduce_in_mpi(self, call: Call, piece: Array, out: Array | None) -> None:
        comm, mpi = self._comm, self._mpi
        if call.op == "avg":
            op = mpi.SUM
        else:
            op = getattr(mpi, call.op.upper())
        if call.kind == "reduce_scatter":
            comm.Reduce_scatter_block(piece, out, op)
        elif call.kind == "all_reduce":
            comm.Allreduce(mpi.IN_PLACE, out, op)
        elif out is None:
            comm.Reduce(piece, None, op, call.root)
        else:
            comm.Reduce(mpi.IN_PLACE, out, op, call.root)
        if call.op == "avg" and out is not None:
            with np.errstate(all="ignore"):
                reduction.divide(out, self.members.size)


def _is_native(call: Call, data: Array) -> bool:
    return data.dtype.char in _NATIVE[call.op] and data.dtype.isnative


def _completes_soon(request: Any) -> bool:
    deadline = time.monotonic() + _LAST_CHANCE
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True
