"""The algorithms of the `tcp` backend. Each writes one rank's schedule for a call.

In a small group, every rank sends a header to every other, along with its first data. A large group
checks the call in log2(n) rounds instead. A small array travels along with those rounds, and the
call is then complete.

Large arrays go in the fewest bytes possible. To reduce one, each rank combines one share of it, in
rank order, and sends that share to the others. All ranks choose their algorithm alike.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from oarlock.kernels import calls
from oarlock.kernels.backends.tcp.schedule import NOTHING, Buffer, Schedule, Span, Writer
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members

_SMALL_GROUP = 4  # Up to this many ranks, one round with everyone is quicker than log2(n) rounds.

# All of these are in bytes.
_SMALL = 128 << 10  # A rank may receive this much, more than it needs, if that saves a round.
_PIECE = 256 << 10  # Large arrays move in pieces, which are used while they are still in the cache.
_SCRATCH = 16 << 20  # The pieces from all peers together take at most this much.
_LINE = 64  # Arrays are cut between cache lines, and so never inside an element.


class Place(NamedTuple):
    """Where a rank stands in its group."""

    rank: int
    size: int
    hosts: tuple[tuple[int, ...], ...]  # the ranks of each host
    agreed: bool = False  # If this is true, something else has checked each call already.

    @classmethod
    def among(cls, members: Members, agreed: bool = False) -> "Place":
        return cls(members.rank, members.size, tuple(map(tuple, members.by_host())), agreed)


class _Route(NamedTuple):
    """A span goes from its origin to a relay, which passes it on to the followers."""

    origin: int
    relay: int
    followers: Sequence[int]
    source: Span  # where the origin has it
    target: Span  # where the others put it


def plan(place: Place, call: Call, block: int) -> Schedule:
    """Return the schedule of a call in which one rank has `block` bytes for another."""
    return _plan(place, call.kind, call.root, block)


@functools.lru_cache(256)
def _plan(place: Place, kind: str, root: int, block: int) -> Schedule:
    writer = Writer(place.rank, place.size, place.agreed)
    algorithms = _Algorithms(writer, Call(kind, ("", 0), root=root), block)
    if not place.agreed and place.size > _SMALL_GROUP:
        if algorithms.source.length * (place.size - 1) <= _SMALL:
            algorithms.send_along_with_checks()
            return writer.finish()
        algorithms.check_in_rounds(0)

    is_large = block * (place.size - 1) > _SMALL
    if kind in calls.REDUCING:
        algorithms.reduce(in_shares=is_large and place.size > 2)
    elif kind == "broadcast" and is_large and place.size > 2:
        algorithms.broadcast_in_shares()
    elif kind == "all_gather" and is_large and 1 < len(place.hosts) < place.size:
        algorithms.all_gather_by_host(place.hosts)
    else:
        algorithms.send_directly()
    return writer.finish()


class _Algorithms:
    def __init__(self, writer: Writer, call: Call, block: int) -> None:
        self.writer = writer
        self.call = call
        self.block = block
        self.source = Span(Buffer.SOURCE, 0, block)
        if call.kind in calls.DEALING:
            self.source = Span(Buffer.SOURCE, 0, block * writer.size)
        # Two pieces from each rank are in scratch space at once.
        self.piece = max(_LINE, min(_PIECE, _SCRATCH // (2 * writer.size)) // _LINE * _LINE)

    def check_in_rounds(self, row_bytes: int) -> list[Span]:
        """Check the call by Bruck's all-gather. Return where each rank's row has arrived."""
        writer, rank, size = self.writer, self.writer.rank, self.writer.size
        # The table starts with this rank's own row, and each round's message is a prefix of it.
        table = writer.scratch(size * row_bytes)
        if calls.gives(self.call, rank):
            writer.copy(self.source.part(0, row_bytes), table.part(0, row_bytes))
        distance = 1
        while distance < size:
            incoming = table.part(1, distance * row_bytes)
            writer.exchange_with_headers(
                {(rank - distance) % size: table.part(0, incoming.length)},
                {(rank + distance) % size: incoming},
            )
            writer.wait()
            distance *= 2
        writer.stop_unless_agreed()
        return [table.part((sender - rank) % size, row_bytes) for sender in range(size)]

    def send_along_with_checks(self) -> None:
        """Give every rank the whole of every source, from which it works out its own result."""
        writer, call = self.writer, self.call
        rows = self.check_in_rounds(self.source.length)
        if not calls.takes(call, writer.rank):
            return
        blocks = [self._block_for(writer.rank, row) for row in rows]
        if call.kind in calls.REDUCING:
            writer.combine(blocks, self._block_from(0))
            return
        for sender, block in enumerate(blocks):
            if calls.gives(call, sender):
                writer.copy(block, self._block_from(sender))

    def send_directly(self) -> None:
        """Send each block straight from its sender's array into its receiver's."""
        writer, call, rank = self.writer, self.call, self.writer.rank
        sends = {}
        receives = {}
        for peer in writer.peers:
            if calls.gives(call, rank) and calls.takes(call, peer):
                sends[peer] = self._block_for(peer, self.source)
            if calls.gives(call, peer) and calls.takes(call, rank):
                receives[peer] = self._block_from(peer)
        writer.exchange(sends, receives)
        if calls.gives(call, rank) and calls.takes(call, rank):
            writer.copy(self._block_for(rank, self.source), self._block_from(rank))

    def reduce(self, in_shares: bool) -> None:
        """Have each rank combine what it needs, or else one share, which it then passes on."""
        writer, call, rank, piece = self.writer, self.call, self.writer.rank, self.piece
        ranks = range(writer.size)
        in_shares = in_shares and call.kind != "reduce_scatter"
        shares = [NOTHING] * writer.size  # the part of the sources that each rank combines
        for each in ranks:
            if in_shares:
                shares[each] = self._share(each, writer.size)
            elif calls.takes(call, each):
                shares[each] = self._block_for(each, self.source)
        room = min(piece, shares[rank].length)
        slots = [[writer.scratch(room) for _ in ranks] for _ in range(2)]

        def slots_of(index: int) -> list[Span]:
            length = shares[rank].part(index, piece).length
            return [slot.part(0, length) for slot in slots[index % 2]]

        def collect(index: int) -> None:
            inputs = slots_of(index)
            writer.exchange(
                {peer: shares[peer].part(index, piece) for peer in writer.peers},
                {peer: inputs[peer] for peer in writer.peers},
            )

        def combine(index: int) -> None:
            inputs = slots_of(index)
            # This rank's own piece is read where it is, so its slot is free.
            result = inputs[rank]
            inputs[rank] = shares[rank].part(index, piece)
            receives = {}
            if not in_shares and calls.takes(call, rank):
                result = self._block_from(0).part(index, piece)
            elif calls.takes(call, rank):  # The call is in place, so the source is the target.
                result = inputs[rank]
                receives = {peer: shares[peer].part(index, piece) for peer in writer.peers}
            writer.combine(inputs, result)
            if in_shares:
                takers = [peer for peer in writer.peers if calls.takes(call, peer)]
                writer.exchange(dict.fromkeys(takers, result), receives)

        self._pipeline(max(share.length for share in shares), collect, combine)

    def broadcast_in_shares(self) -> None:
        """Have the root send each byte only once, and the other ranks pass on their shares."""
        root = self.call.root
        receivers = [rank for rank in range(self.writer.size) if rank != root]
        routes = []
        for index, relay in enumerate(receivers):
            share = self._share(index, len(receivers))
            routes.append(_Route(root, relay, receivers, share, share))
        self._relay(routes)

    def all_gather_by_host(self, hosts: Sequence[Sequence[int]]) -> None:
        """Send each block to only one rank of each other host, which passes it on there."""
        routes = []
        for home in hosts:
            for index, origin in enumerate(home):
                target = self._block_from(origin)
                for host in hosts:
                    if host is not home:
                        relay = host[index % len(host)]
                        routes.append(_Route(origin, relay, host, self.source, target))
                for neighbour in home:
                    if neighbour != origin:
                        routes.append(_Route(origin, neighbour, (), self.source, target))
        self._relay(routes)
        self.writer.copy(self.source, self._block_from(self.writer.rank))

    def _relay(self, routes: Sequence[_Route]) -> None:
        """Move spans along their routes. No two routes may have the same origin and relay."""
        writer, rank, piece = self.writer, self.writer.rank, self.piece
        outgoing = {route.relay: route.source for route in routes if route.origin == rank}
        incoming = {route.origin: route.target for route in routes if route.relay == rank}
        passing = [route for route in routes if rank in route.followers]

        def first_hop(index: int) -> None:
            writer.exchange(
                {peer: span.part(index, piece) for peer, span in outgoing.items()},
                {peer: span.part(index, piece) for peer, span in incoming.items()},
            )

        def second_hop(index: int) -> None:
            for route in passing:
                span = route.target.part(index, piece)
                if route.relay == rank:
                    writer.exchange({peer: span for peer in route.followers if peer != rank}, {})
                else:
                    writer.exchange({}, {route.relay: span})

        self._pipeline(max(route.source.length for route in routes), first_hop, second_hop)

    def _pipeline(
        self, length: int, fetch: Callable[[int], None], use: Callable[[int], None]
    ) -> None:
        """Fetch and use each piece of so many bytes. The next is under way while one is used."""
        count = (length + self.piece - 1) // self.piece
        fetch(0)
        for index in range(count):
            fetched = self.writer.position
            if index + 1 < count:
                fetch(index + 1)
            self.writer.wait(end=fetched)
            use(index)

    def _share(self, index: int, count: int) -> Span:
        """Return one of `count` nearly equal parts of the source."""
        lines = (self.block + count * _LINE - 1) // (count * _LINE)
        return self.source.part(index, lines * _LINE)

    def _block_for(self, receiver: int, source: Span) -> Span:
        """Return the part of a source that a rank needs."""
        if self.call.kind in calls.DEALING:
            return source.part(receiver, self.block)
        return source

    def _block_from(self, sender: int) -> Span:
        """Return the part of the target that a rank's block goes into."""
        if self.call.kind in calls.FROM_ROOT or self.call.kind in calls.REDUCING:
            return Span(Buffer.TARGET, 0, self.block)
        return Span(Buffer.TARGET, sender * self.block, self.block)
