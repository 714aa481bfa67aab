"""Which hosts a job has, and in which order. There are no sockets and no timers here."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from oarlock.env.addresses import is_loopback
from oarlock.rendezvous import protocol

Endpoints = list[tuple[str, int]]


class JobSettings(NamedTuple):
    """What all of a job's agents must agree on."""

    least: int
    most: int
    settings: Mapping[str, Any]  # by the flag, or by what to call it


class HostInfo(NamedTuple):
    """How an agent introduces itself."""

    name: str
    node: int | None  # the place that it asks for
    ranks: Endpoints  # a front has neither ranks nor servers
    servers: Endpoints
    stores: tuple[int, int, int]  # ports, in case it gets rank 0
    has_hub: bool
    hub_address: str  # as it sees that; empty if its user chose its own address

    @property
    def is_remote_launcher(self) -> bool:
        return not (self.ranks or self.servers)


class Roster:
    def __init__(self, terms: JobSettings) -> None:
        self.terms = terms
        self.seats: dict[bytes, HostInfo] = {}  # by connection; those of the last round come first
        self.waiting: set[bytes] = set()
        self.hosts = 0  # the seats other than a front's
        self._nodes: dict[int, str] = {}

    @property
    def is_elastic(self) -> bool:
        return self.terms.least < self.terms.most

    def admit(self, peer: bytes, terms: JobSettings, seat: HostInfo) -> None:
        """Raises ValueError with the reason."""
        if peer not in self.seats:
            for name, ours in self.terms.settings.items():
                if (theirs := terms.settings.get(name)) != ours:
                    raise ValueError(
                        f"{name} is {_shown(theirs)} here, and {_shown(ours)} in the job that is "
                        "there; make them agree, or give another job its own --master port"
                    )
            if seat.node in self._nodes:
                raise ValueError(
                    f"{self._nodes[seat.node]} is node {seat.node} already; "
                    "give each host its own --node-rank"
                )
            if self.hosts >= self.terms.most and not (self.is_elastic or seat.has_hub):
                raise ValueError(f"the job has its {self.hosts} hosts already; is this another?")
            self.seats[peer] = seat
            self.hosts += not seat.is_remote_launcher
            if seat.node is not None:
                self._nodes[seat.node] = seat.name
        self.waiting.add(peer)

    def remove(self, peer: bytes) -> HostInfo:
        seat = self.seats.pop(peer)
        self.waiting.discard(peer)
        self.hosts -= not seat.is_remote_launcher
        if seat.node is not None:
            del self._nodes[seat.node]
        return seat

    def missing(self) -> list[int]:
        """The free places, as far as the hosts that are here have said which are theirs."""
        taken = {
            0 if s.node is None and s.has_hub else s.node
            for s in self.seats.values()
            if not s.is_remote_launcher
        }
        return [] if None in taken else [n for n in range(self.terms.most) if n not in taken]

    def assign_node_ranks(self, first_time: bool) -> list[bytes]:
        """A front, and then the hosts. In an elastic job, survivors stay ahead of newcomers."""
        seats, most = self.seats, self.terms.most
        fronts = [peer for peer in seats if seats[peer].is_remote_launcher]
        hosts = sorted(
            (peer for peer in seats if not seats[peer].is_remote_launcher),
            key=lambda peer: first_time and not seats[peer].has_hub,
        )
        if first_time or not self.is_elastic:
            placed = {seats[peer].node: peer for peer in hosts}
            free = (peer for peer in hosts if seats[peer].node is None)
            hosts = list(filter(None, (placed.get(n) or next(free, b"") for n in range(most))))
        chosen = [*fronts, *hosts[:most]]
        self.seats = {peer: seats[peer] for peer in [*chosen, *seats]}
        self.waiting.difference_update(chosen)
        return chosen

    def pack(self, peers: list[bytes]) -> bytes:
        """Every agent gets this, so it is made once and made small."""
        seats = [self.seats[peer] for peer in peers]
        views = (seat.hub_address for seat in seats if seat.hub_address)
        outside = next((address for address in views if not is_loopback(address)), "")

        def reachable(seat: HostInfo, endpoints: Endpoints) -> Endpoints:
            # One that reaches the hub by loopback is on its host, which others know better.
            moves = outside and is_loopback(seat.hub_address)
            return [(outside, port) for _, port in endpoints] if moves else endpoints

        rows = [(s.name, reachable(s, s.ranks), reachable(s, s.servers)) for s in seats]
        stores = next((seat.stores for seat in seats if seat.ranks), seats[0].stores)
        return zlib.compress(protocol.encode_fields(rows, stores))


def unpack(packed: bytes) -> list[Any]:
    """Each one's name, ranks and servers; and the ports of the stores."""
    return protocol.decode_fields(zlib.decompress(packed))


def _shown(value: Any) -> str:
    return (
        "not given" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    )
