"""What a process knows about the job's other ranks, and how it connects to them.

A rank learns of all others only what whole hosts have in common. Their addresses stay in tables at
the store, where it looks up those of its own host, and later those of the ranks that it dials.
"""

import copy
import hashlib
import os
import socket
import time
import weakref
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol, TypeVar

from oarlock import interrupts, linux
from oarlock.env.values import LOOPBACK
from oarlock.errors import Error, PeerLost
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.peers import listener
from oarlock.kernels.peers.listener import PeerListener
from oarlock.kernels.peers.monitor import CallMonitor, PeerMonitor, Timeout
from oarlock.kernels.peers.transfer import TICK, Flow, transfer
from oarlock.rendezvous.store import messages
from oarlock.rendezvous.store.client import RendezvousClient, values_by_rank
from oarlock.rendezvous.store.ranges import Ranges, to_ranges

T = TypeVar("T")

INIT = "oarlock.init()"


class PeerInfo(NamedTuple):
    """What every rank knows about a rank."""

    host: int  # the lowest rank on its host
    has_kernel: bool  # The C kernel for shared memory is installed.
    used_tcp: bool  # This is about the generation before, and is false in the first.


class Contact(NamedTuple):
    """What the ranks on its own host know about a rank."""

    address: str  # of its listener's Unix socket
    cores: bytes  # with one bit set for each core that the rank may run on


class Location(NamedTuple):
    """Where this process stands among the ranks."""

    rank: int
    node: int = 0
    address: str = ""  # The launcher may have planned one at which other hosts reach this one.


class Resource(Protocol):
    """Something that must end when its generation does."""

    def close(self, error: GroupDropped) -> bool:
        """Fail all calls and release everything, without waiting for other ranks.

        Return True if a call was in progress whose peers can learn of this only from the store.
        """

    def join(self, deadline: float) -> None:
        """After `close`, wait for the resource's threads to end."""


class PeerDirectory:
    """The ranks of one generation. Everything that its groups hold is released along with it.

    A rank that is alone has no store, no listener and no monitor.
    """

    monitor: PeerMonitor

    def __init__(self, store: RendezvousClient | None, location: Location) -> None:
        self.rank = location.rank
        self.pid = os.getpid()
        self.generation = 0
        if store is not None:
            self.generation = store.generation
        self.peers: list[PeerInfo] = []  # by rank, once `connect` has succeeded
        self.unique_name = ""  # All ranks know it, and no other generation or job has it.
        self.spans_hosts = False
        self.is_crowded = False
        self.dropped: GroupDropped | None = None  # the error for calls, once `drop` was called
        self._store = store
        self._location = location
        self._how_dropped = ""
        self._listener: PeerListener | None = None
        self._finalizer: weakref.finalize[[], PeerDirectory] | None = None
        self._contacts: dict[int, Contact] = {}
        self._tcp_table: int | None = None
        self._tcp_addresses: dict[int, tuple[str, int]] = {}  # those that were looked up so far
        self._expected_dials: set[int] = set()
        self._lock = interrupts.DeferringLock()
        self._resources: interrupts.WeakList[Resource] = interrupts.WeakList()

    @property
    def uses_tcp(self) -> bool:
        return self._tcp_table is not None

    @interrupts.defer
    def connect(
        self,
        timeout: Timeout,
        groups: Sequence[str] = (),
        used_tcp: bool = False,
        title: str = INIT,
    ) -> None:
        """Wait for all ranks of the job to call this, and learn their PeerInfo.

        `groups` names those that this rank still holds from the generation before.
        """
        has_kernel = bool(find_spec("oarlock.kernels.backends._native"))
        if self._store is None:
            self.peers = [PeerInfo(0, has_kernel, used_tcp)]
            return
        contact = Contact(self._start_listening(self._store), _allowed_cores())
        for name in groups:
            self._store.connection.socket().notify(
                messages.Reached(self.generation, _held(name), 1)
            )
        entry = messages.Entry(contact, self.pid)
        passed = self.meet(title, (has_kernel, used_tcp), timeout, INIT, (), self._label(), entry)
        assert passed.table is not None
        traits = values_by_rank(passed, tuple[bool, bool])
        peers = [PeerInfo(host, *traits[rank]) for rank, host in enumerate(passed.first_with_label)]
        neighbours = [rank for rank, peer in enumerate(peers) if peer.host == peers[self.rank].host]
        self._contacts = self._look_up(passed.table, {0, *neighbours}, Contact)
        self.unique_name = self._contacts[0].address  # A listener has a random name.
        self.spans_hosts = len(neighbours) < len(peers)
        cores = 0
        for neighbour in neighbours:
            cores |= int.from_bytes(self._contacts[neighbour].cores, "little")
        # With more ranks than cores, a rank that spins only delays the rank that it waits for.
        self.is_crowded = len(neighbours) > cores.bit_count()
        linux.allow_descriptors(4 * len(peers) + 256)
        self.monitor.introduce(passed.table, self.spans_hosts)
        self.peers = peers

    def first_without(self, group: str, ranks: Sequence[int]) -> int | None:
        """Return one of the ranks that did not name a group to `connect`, if there is one."""
        if self._store is None:
            return None
        question = messages.FindBehind(self.generation, _held(group), 1, to_ranges(ranks))
        without = self._ask(question, Ranges)
        if not without:
            return None
        first: int = without[0][0]
        return first

    def open_tcp(self, timeout: Timeout) -> None:
        """Start listening on a port, which nothing does until then. All ranks call it together."""
        if self.uses_tcp:
            return
        assert self._listener
        host = LOOPBACK
        if self.spans_hosts:
            host = self._location.address or self._find_own_address(timeout)
        with self._lock:
            self.raise_if_dropped()
            port = self._listener.listen_on(host)
        self._tcp_table = self.meet(INIT, None, timeout, entry=messages.Entry((host, port))).table
        if not self.monitor.socket.has_agent:
            # Such a store ends with rank 0's host, which may be done before this rank dials.
            self.expect_dials(range(len(self.peers)))
            self._tcp_address(self.rank)

    def exchange(
        self, title: str, value: T, timeout: Timeout, name: str = "", ranks: Iterable[int] = ()
    ) -> dict[int, T]:
        """Do `meet`, and return everyone's values by rank. None is left out."""
        return values_by_rank(self.meet(title, value, timeout, name, ranks))

    def meet(
        self,
        title: str,
        value: Any,
        timeout: Timeout,
        name: str = "",
        ranks: Iterable[int] = (),
        label: str | None = None,
        entry: messages.Entry | None = None,
    ) -> messages.Passed:
        """Do `RendezvousClient.meet` in this directory's generation."""
        assert self._store
        self.raise_if_dropped()
        store = copy.copy(self._store)
        store.timeout = timeout.seconds
        return store.meet(title, value, name, ranks, label, entry)

    def give_up(self, scope: str, how: str) -> None:
        """Fail the other ranks' waits for this rank in a scope, with the words "rank N `how`"."""
        if len(self.peers) > 1:
            self.monitor.give_up(scope, how)

    def is_on_this_host(self, rank: int) -> bool:
        return self.peers[rank].host == self.peers[self.rank].host

    def expect_dials(self, ranks: Iterable[int]) -> None:
        """Name ranks that will be dialled by TCP, so that one request can find all of them."""
        with self._lock:
            self._expected_dials.update(ranks)

    def dial(self, rank: int, purpose: str, monitor: CallMonitor, *, tcp: bool) -> socket.socket:
        """Connect to a rank, by a Unix socket if it is on this host and `tcp` is false."""
        assert self._listener
        if self.is_on_this_host(rank) and not tcp:
            connection = listener.connect(self._contacts[rank].address)
        else:
            connection = listener.connect(self._tcp_address(rank))
        try:
            for step in self._listener.handshake_with(rank, purpose):
                transfer([Flow(rank, connection, step.sending, [step.buffer])], monitor)
        except BaseException:
            connection.close()
            raise
        return connection

    def accept(self, rank: int, purpose: str, monitor: CallMonitor) -> socket.socket:
        """Wait until a rank has dialled this one for a purpose, and return the connection."""
        assert self._listener
        try:
            while True:
                began = time.monotonic()
                connection = self._listener.take(rank, purpose, TICK)
                if connection is not None:
                    return connection
                monitor.tick(lambda: [rank], began)
        finally:
            monitor.finish()

    def await_dial(self, ranks: Sequence[int], purpose: str, timeout: float) -> bool:
        """Wait until `accept` would not have to wait for one of these ranks. Say whether so."""
        assert self._listener
        return self._listener.await_any(ranks, purpose, timeout)

    def track(self, resource: Resource) -> None:
        """Have `drop` close a resource. If it is too late for that, close it now and raise."""
        with self._lock:
            self._resources.add(resource)
        if self.dropped is not None:
            resource.close(self.dropped)
            self.raise_if_dropped()

    def raise_if_dropped(self) -> None:
        if self.dropped is not None:
            raise copy.copy(self.dropped)

    @interrupts.defer
    def drop(self, how: str) -> None:
        """End the generation, here and at the store. Doing so again is harmless."""
        must_be_heard = self.release(how)
        self._end_generation()
        if must_be_heard:
            self.monitor.wait_to_be_heard(time.monotonic())

    @interrupts.defer
    def release(self, how: str) -> bool:
        """End the generation here alone. Return True if peers must hear of that from the store."""
        with self._lock:
            if self.dropped is None:
                self._how_dropped = how
                self.dropped = GroupDropped(f"the groups were dropped when rank {self.rank} {how}")
            resources = list(self._resources)
        must_be_heard = False
        for resource in resources:
            must_be_heard |= resource.close(self.dropped)
        self.stop_listening(self.dropped)
        return must_be_heard

    def stop_listening(self, error: GroupDropped) -> None:
        """Close the listener and the monitor, without telling the store."""
        with self._lock:
            if self._listener is not None:
                self._listener.close()
            if self._finalizer is not None:
                self._finalizer.detach()
            if hasattr(self, "monitor"):
                self.monitor.close(error)

    @interrupts.defer
    def join(self, deadline: float) -> None:
        """After `drop`, wait for the generation's threads to end."""
        with self._lock:
            resources = list(self._resources)
        for resource in resources:
            resource.join(deadline)
        if self._listener is not None:
            self._listener.join(deadline)

    def successor(self) -> "PeerDirectory":
        """Return a directory that is yet to connect, for the generation that the job is in.

        That is this directory's own generation unless it was dropped.
        """
        if self.dropped is None:
            return PeerDirectory(self._store, self._location)
        # Other ranks may have ended further generations since, so the store is asked again.
        directory = PeerDirectory(self._end_generation(), self._location)
        directory.generation = max(directory.generation, self.generation + 1)
        return directory

    def _end_generation(self) -> RendezvousClient | None:
        """End the generation at the store, and return a client for the current one."""
        if self._store is None:
            return None
        # Calls that are still running must stay in the old generation, so their client is left be.
        store = copy.copy(self._store)
        store.end_generation(self._how_dropped)
        return store

    def _start_listening(self, store: RendezvousClient) -> str:
        """Start the listener and the monitor, and return the listener's address."""
        with self._lock:
            self.raise_if_dropped()
            try:
                self._listener = PeerListener(store.token, self.rank)
            except OSError as error:
                raise Error(f"{INIT} cannot open a socket: {error.strerror}") from None
            self._finalizer = weakref.finalize(self, self._listener.close)
            self._finalizer.atexit = False
            self._listener.start()
            self.monitor = PeerMonitor(store)
            return self._listener.address

    def _label(self) -> str:
        """Return a text that only the ranks on this host have."""
        host = os.fsencode(f"{self._location.node} {linux.host_identity()}")
        return hashlib.blake2b(host, digest_size=8).hexdigest()

    def _tcp_address(self, rank: int) -> tuple[str, int]:
        assert self._tcp_table is not None
        if rank not in self._tcp_addresses:
            with self._lock:
                wanted = {rank, *self._expected_dials} - self._tcp_addresses.keys()
                self._expected_dials.clear()
            self._tcp_addresses |= self._look_up(self._tcp_table, wanted, tuple[str, int])
        return self._tcp_addresses[rank]

    def _look_up(self, table: int, ranks: Iterable[int], expected: Any) -> dict[int, Any]:
        wanted = sorted(ranks)
        values = self._ask(messages.LookUp(table, wanted), list[expected] | None)
        if values is None:
            raise PeerLost("the other ranks have formed their groups anew")
        return dict(zip(wanted, values, strict=True))

    def _ask(self, question: messages.Operation, expected: Any) -> Any:
        """Ask the store from any thread, without opening a socket for that thread."""
        with self.monitor.lock:
            if self.monitor.closed_by is not None:
                raise copy.copy(self.monitor.closed_by)
            return self.monitor.socket.ask(question, expected)

    def _find_own_address(self, timeout: Timeout) -> str:
        """Return this host's address on the way to the store. All ranks call it together."""
        from oarlock.env import addresses

        assert self._store
        master = self._store.connection.master or LOOPBACK
        seen_by_others = self.exchange(INIT, master, timeout).values()
        # A host may know its own name only as loopback. The other hosts then know better.
        for address in master, *seen_by_others:
            if not addresses.is_loopback(address):
                return addresses.route_to(address)
        return addresses.route_to(master)


def _allowed_cores() -> bytes:
    cores = sum(1 << core for core in linux.allowed_core_ids())
    return cores.to_bytes(cores.bit_length() // 8 + 1, "little")


def _held(group: str) -> str:
    """Return a scope in which the ranks that hold a group reach step 1, so the rest are behind."""
    return f"holds {group}"
