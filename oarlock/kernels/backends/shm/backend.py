"""The `shm` backend. It sets up the memory that the C kernel works on."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from oarlock import interrupts, linux
from oarlock.kernels.backends import _native
from oarlock.kernels.backends.port import PortBackend
from oarlock.kernels.backends.shm import descriptors
from oarlock.kernels.backends.transport import StreamTransport, Transport
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members

_SPARE_DESCRIPTORS = 256  # Each group keeps a descriptor. However many there are, these are left.


class SharedMemory(PortBackend):
    name = "shm"
    shows_abandonment = True

    def __init__(self, members: Members, call: Call) -> None:
        super().__init__(members)
        self._region_count = 0  # `Group.empty` makes a region of memory each time.
        is_crowded = members.directory.is_crowded
        whole = members.whole  # Messages go between all members, even if this is one host's stage.
        self.wire = _native.Wire(whole.size)
        segment_size = _native.segment_size(members.size)
        arenas_start = -(-segment_size // mmap.PAGESIZE) * mmap.PAGESIZE

        def create() -> int:
            descriptor = linux.anonymous_memory(segment_size)
            # The arenas take no memory until they are used. If `ulimit -f` leaves them no room,
            # messages go over sockets.
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, arenas_start + _native.arenas_size(members.size))
            return descriptor

        with self._share_memory(call, create) as descriptor:
            self._port = _native.Port(descriptor, members.rank, members.size, is_crowded, self)
            if os.fstat(descriptor).st_size > arenas_start:
                linux.allow_descriptors(descriptor + _SPARE_DESCRIPTORS)
                on_host = set(members.ranks)
                ranks = tuple(rank for rank, each in enumerate(whole.ranks) if each in on_host)
                self.wire.share(descriptor, arenas_start, ranks, members.rank, is_crowded)

    def new_transport(self) -> Transport:
        return StreamTransport(self.members, self.wire)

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
