"""What a process knows of the job's other ranks, and its means of reaching them."""

import hashlib
import os
import socket
import time
import weakref
from functools import cached_property
from importlib.util import find_spec
from typing import NamedTuple

from oarlock import linux
from oarlock.env.values import LOOPBACK
from oarlock.errors import Error
from oarlock.kernels.peers import listener as door
from oarlock.kernels.peers import transfer
from oarlock.kernels.peers.monitor import CallMonitor, PeerMonitor
from oarlock.rendezvous.store.client import RendezvousClient
from oarlock.rendezvous.store.wait import DEFAULT_TIMEOUT

INIT = "oarlock.init()"
_LAG_BETWEEN_HOSTS = 1.0


class PeerInfo(NamedTuple):
    """How a rank introduces itself."""

    pid: int
    host: str
    door: str
    cores: bytes  # a bit for each that it may run on
    has_kernel: bool


class PeerDirectory:
    """Every rank of the job makes one at the same time. A rank that is alone has no store."""

    def __init__(
        self, store: RendezvousClient | None, rank: int, node: int = 0, address: str = ""
    ) -> None:
        host = hashlib.blake2b(
            os.fsencode(f"{node} {linux.host_identity()}"), digest_size=8
        ).hexdigest()
        self.rank = rank
        self.pid = os.getpid()
        self._store = store
        self._address = address
        self._ports: dict[int, tuple[str, int]] = {}
        cores = sum(1 << core for core in linux.allowed_core_ids())
        mine = PeerInfo(
            self.pid,
            host,
            self._door.name if store else "",
            cores.to_bytes(cores.bit_length() // 8 + 1, "little"),
            bool(find_spec("oarlock.kernels.backends.shm._native")),
        )
        met = store.exchange(INIT, mine, PeerInfo) if store else {rank: mine}
        self.cards = [met[rank] for rank in range(len(met))]
        neighbours = [card for card in self.cards if card.host == host]
        self.spans_hosts = len(neighbours) < len(self.cards)
        for card in neighbours:
            cores |= int.from_bytes(card.cores, "little")
        # With more ranks than cores, one that spins only delays the one that it waits for.
        self.crowded = len(neighbours) > cores.bit_count()
        linux.allow_descriptors(4 * len(self.cards) + 256)
        if store:
            pids = {rank: card.pid for rank, card in enumerate(self.cards)}
            self.watch = PeerMonitor(store, pids, _LAG_BETWEEN_HOSTS if self.spans_hosts else 0)

    @property
    def store(self) -> RendezvousClient:
        assert self._store
        return self._store

    @property
    def timeout(self) -> float:
        return self._store.timeout if self._store else DEFAULT_TIMEOUT

    def give_up(self, scope: str, how: str) -> None:
        """Fail the other ranks' waits for this one, within a scope."""
        if self._store:
            self.watch.give_up(scope, how)

    def open_tcp(self) -> None:
        """All ranks call it together. Until then, nothing listens on a port."""
        if not self._ports:
            address = (self._address or self._own_address()) if self.spans_hosts else LOOPBACK
            met = self.store.exchange(INIT, (address, self._door.listen_on(address)))
            self._ports = {rank: (host, port) for rank, (host, port) in met.items()}

    def dial(self, rank: int, purpose: str, vigil: CallMonitor, *, tcp: bool) -> socket.socket:
        card = self.cards[rank]
        near = not tcp and card.host == self.cards[self.rank].host
        connection = door.connect(card.door if near else self._ports[rank])
        try:
            greeting = self._door.greeting(rank, purpose)
            for sending, buffer in greeting:
                transfer.transfer([transfer.Flow(rank, connection, sending, [buffer])], vigil)
        except BaseException:
            connection.close()
            raise
        return connection

    def answer(self, rank: int, purpose: str, vigil: CallMonitor) -> socket.socket:
        try:
            while True:
                began = time.monotonic()
                if connection := self._door.take(rank, purpose, transfer.TICK):
                    return connection
                vigil.tick(lambda: [rank], began)
        finally:
            vigil.over()

    def _own_address(self) -> str:
        """Without a plan, the one that leads to the rendezvous. All ranks call it together."""
        from oarlock.env import addresses

        master = self.store.connection.master or LOOPBACK
        views = self.store.exchange(INIT, master).values()
        # A host may know its own name only as loopback; the others then know better.
        outside = next((view for view in views if not addresses.is_loopback(view)), master)
        return addresses.route_to(outside if addresses.is_loopback(master) else master)

    @cached_property
    def _door(self) -> door.PeerListener:
        try:
            opened = door.PeerListener(self.store.token, self.rank)
        except OSError as error:
            raise Error(f"{INIT} cannot open a socket: {error.strerror}") from None
        weakref.finalize(self, opened.close).atexit = False
        return opened
