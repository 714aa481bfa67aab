"""The `shm` backend: the C kernel, its memory, and what it asks of Python during a wait."""

import contextlib
import mmap
import os
import socket
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from oarlock import linux
from oarlock.errors import Error
from oarlock.kernels.arrays import dtypes
from oarlock.kernels.arrays.host import Array, as_array
from oarlock.kernels.backends.base import Backend, Methods
from oarlock.kernels.backends.shm import _native
from oarlock.kernels.calls import OPS, Call, caller
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import await_bytes


class SharedMemory(Backend):
    name = "shm"

    def __init__(self, team: Members, call: Call) -> None:
        super().__init__(team)
        self._vigil: CallMonitor | None = None
        self._regions = 0
        create = partial(linux.anonymous_memory, _native.segment_size(team.size))
        with self._shared(call, create) as descriptor:
            self._port = _native.Port(descriptor, team.rank, team.size, team.mesh.crowded, self)

    def shortcuts(self, general: Methods) -> Methods:
        self._port.set_fallbacks(dict(general))
        return {name: getattr(self._port, name) for name in general if hasattr(self._port, name)}

    def divert(self, diverted: bool) -> None:
        self._port.diverted = diverted

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        tag, alias = call.tag, None
        if bfloat16 := call.dtype is not None and dtypes.is_bfloat16(call.dtype):
            alias = np.dtype(np.uint16)
        elif call.dtype is not None and not dtypes.ops_for(call.dtype):
            tag, alias = call.signature, np.dtype(f"V{call.dtype.itemsize}")
        if alias is not None:  # for a dtype that the buffer protocol cannot name
            source, target = (None if x is None else x.view(alias) for x in (source, target))
        return self._port.run(call, call.kind, source, target, call.op, call.root, tag, bfloat16)

    def step(self, call: Call, source: Array | None, target: Array | None) -> bool:
        """The port does the rest of the guarding, as direct calls do not come through here."""
        if self._failure:
            self.refuse("closed")
        return self.try_run(call, source, target)

    def allocate(self, call: Call, size: int) -> Any:
        self._regions += 1
        stride = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        create = partial(linux.anonymous_memory, stride * self.team.size, reserve=False)
        with self._shared(call, create) as descriptor:
            return self._port.map(descriptor, stride, self._regions)

    def on_tick(self, kind: str, subject: Any, op: int, root: int) -> None:
        self._vigil = self._vigil or self.team.vigil(_call_of(kind, subject, op, root))
        self._vigil.tick(lambda: [self.team.members[rank] for rank in self._port.absent()])

    def on_wait_over(self) -> None:
        vigil, self._vigil = self._vigil, None
        if vigil:
            vigil.over()

    def on_disagreement(self, kind: str, subject: Any, op: int, root: int) -> NoReturn:
        self.explain(_call_of(kind, subject, op, root))

    def on_abandoned(self, error: BaseException) -> None:
        self.abandon(error)
        self.on_wait_over()

    def on_unusable(self, obstacle: str) -> NoReturn:
        self.refuse(obstacle)

    @contextlib.contextmanager
    def _shared(self, call: Call, create: Callable[[], int]) -> Iterator[int]:
        """On every rank, a descriptor of the memory that the first one creates."""
        team = self.team
        descriptors: list[int] = []
        try:
            vigil, problem = team.vigil(call), "rank 0 has the reason"
            if team.rank:
                descriptors = self._receive(vigil)
            else:
                try:
                    descriptors = [create()]
                except OSError as error:
                    problem = str(error.strerror)
                for rank in range(1, team.size):
                    connection = team.dial(rank, f"memory {self._regions}", vigil)
                    with connection, contextlib.suppress(ConnectionError):  # a later call names it
                        socket.send_fds(connection, [b"."], descriptors)
            if not descriptors:
                raise Error(
                    f"{call} cannot get shared memory ({problem}); raise the job's limit on "
                    "memory, on open files (ulimit -n) or on file size (ulimit -f)"
                )
            yield descriptors[0]
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _receive(self, vigil: CallMonitor) -> list[int]:
        with self.team.answer(0, f"memory {self._regions}", vigil) as connection:
            await_bytes(self.team.members[0], connection, vigil)
            descriptors = socket.recv_fds(connection, 1, 1)[1]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return descriptors


def _call_of(kind: str, subject: Any, op: int, root: int) -> Call:
    if isinstance(subject, Call):
        return subject
    if subject is None:
        return Call(kind, caller())
    array = as_array(subject)
    return Call(kind, caller(), array.dtype, array.shape, OPS[op], root)
