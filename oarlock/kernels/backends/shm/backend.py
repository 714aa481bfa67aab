"""The `shm` backend. It sets up the C kernel's memory, and handles the kernel's long waits."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import numpy as np

from oarlock import interrupts, linux
from oarlock.kernels.arrays import dtypes
from oarlock.kernels.arrays.host import Array, as_array
from oarlock.kernels.backends import _native
from oarlock.kernels.backends.base import Backend, Methods
from oarlock.kernels.backends.shm import descriptors
from oarlock.kernels.backends.shm.transport import SharedMemoryTransport
from oarlock.kernels.backends.transport import Transport
from oarlock.kernels.calls import OPS, Call, caller
from oarlock.kernels.peers.members import GAVE_UP, Members
from oarlock.kernels.peers.monitor import CallMonitor


class SharedMemory(Backend):
    """The C kernel calls the methods that start with `on_`. _native.pyi says when."""

    name = "shm"
    shows_abandonment = True

    def __init__(self, members: Members, call: Call) -> None:
        super().__init__(members)
        self._monitor: CallMonitor | None = None  # for the call in progress, once it has ticked
        self._region_count = 0  # `Group.empty` makes a region of memory each time.
        is_crowded = members.directory.is_crowded
        create = partial(linux.anonymous_memory, _native.segment_size(members.size))
        with self._share_memory(call, create) as descriptor:
            self._port = _native.Port(descriptor, members.rank, members.size, is_crowded, self)

    def new_transport(self) -> Transport:
        return SharedMemoryTransport(self.members)

    def shortcuts(self, general: Methods) -> Methods:
        self._port.set_fallbacks(dict(general))
        return {name: getattr(self._port, name) for name in general if hasattr(self._port, name)}

    def divert(self, diverted: bool) -> None:
        self._port.diverted = diverted

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        # The buffer protocol cannot name some dtypes, so the kernel sees those under an alias.
        alias = None
        extra = call.extra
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
    def allocate(self, call: Call, size: int) -> Any:
        self._region_count += 1
        pages = (max(size, 1) + mmap.PAGESIZE - 1) // mmap.PAGESIZE
        stride = pages * mmap.PAGESIZE
        create = partial(linux.anonymous_memory, stride * self.members.size, reserve=False)
        with self._share_memory(call, create) as descriptor:
            return self._port.map(descriptor, stride, self._region_count)

    def abandoned_by(self) -> int | None:
        rank = self._port.abandoned_by()
        if rank is None:
            return None
        return self.members.ranks[rank]

    @interrupts.defer
    def abandon(self, error: BaseException) -> None:
        self._port.abandon()
        super().abandon(error)

    def release(self) -> None:
        self._port.close()

    def on_tick(self, kind: str, subject: Any, op: int, root: int) -> None:
        if self._monitor is None:
            self._monitor = self.members.monitor(_call_of(kind, subject, op, root))
        self._monitor.tick(lambda: [self.members.ranks[rank] for rank in self._port.absent()])

    def on_wait_over(self) -> None:
        monitor = self._monitor
        self._monitor = None
        if monitor is not None:
            monitor.finish()

    def on_disagreement(self, kind: str, subject: Any, op: int, root: int) -> NoReturn:
        self.explain(_call_of(kind, subject, op, root))

    def on_peer_abandoned(self, kind: str, subject: Any, op: int, root: int) -> NoReturn:
        peer = self.abandoned_by()
        assert peer is not None
        self.members.monitor(_call_of(kind, subject, op, root)).refuse_to_start(peer, GAVE_UP)

    @interrupts.defer
    def on_abandoned(self, error: BaseException) -> None:
        self.abandon(error)
        self.on_wait_over()

    def on_unusable(self, obstacle: str) -> NoReturn:
        self.refuse(obstacle)

    @contextlib.contextmanager
    def _share_memory(self, call: Call, create: Callable[[], int]) -> Iterator[int]:
        """Give every rank a descriptor of the memory that rank 0 creates, for a while."""
        members = self.members
        monitor = members.monitor(call)
        purpose = f"memory {self._region_count}"
        problem: str | None = "rank 0 has the reason"
        owned: list[int] = []  # the descriptor, unless the memory could not be made
        try:
            if members.rank == 0:
                try:
                    owned = [create()]
                except OSError as error:
                    problem = error.strerror
                for rank in range(1, members.size):
                    with members.dial(rank, purpose, monitor) as connection:
                        descriptors.send(connection, owned)
            else:
                with members.accept(0, purpose, monitor) as connection:
                    owned = descriptors.receive(members.ranks[0], connection, monitor)
            if not owned:
                raise descriptors.no_memory(call, problem)
            yield owned[0]
        finally:
            for descriptor in owned:
                os.close(descriptor)


def _call_of(kind: str, subject: Any, op: int, root: int) -> Call:
    """Describe the kernel's call. A shortcut has made no Call, and gives its array instead."""
    if isinstance(subject, Call):
        return subject
    if subject is None:
        return Call(kind, caller())
    array = as_array(subject)
    return Call(kind, caller(), array.dtype, array.shape, OPS[op], root)
