"""The algorithms of the `tcp` backend. Each writes one rank's schedule for a call.

A small array goes in the fewest rounds possible, along with the headers that check the call. A
large one goes in the fewest bytes possible. To reduce it, each rank combines one share of it, in
rank order, and sends that share to the others. All ranks choose their algorithm alike.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from oarlock.kernels import calls
from oarlock.kernels.backends.tcp.schedule import (
    LINE,
    NOTHING,
    SMALL_GROUP,
    Buffer,
    Schedule,
    Span,
    Writer,
)
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members

# All of these are in bytes.
_SMALL = 128 << 10  # A rank may receive this much, more than it needs, if that saves a round.
_PIECE = 512 << 10  # Large arrays move in pieces, which are used while they are still in the cache.
_SCRATCH = 16 << 20  # The pieces from all peers together take at most this much.

Hosts = tuple[tuple[int, ...], ...]  # the ranks of each host


class Place(NamedTuple):
    """Where a rank stands in its group."""

    rank: int
    size: int
    hosts: Hosts

    @classmethod
    def among(cls, members: Members) -> "Place":
        return cls(members.rank, members.size, tuple(map(tuple, members.by_host())))


class Collective(NamedTuple):
    """What a call does, and with which spans. A rank that has no source or target never uses it."""

    call: Call  # Only its kind and its root matter.
    block: int  # how many bytes one rank has for another
    source: Span
    target: Span

    @classmethod
    def on_arrays(cls, kind: str, root: int, block: int, size: int) -> "Collective":
        """Describe a call on the caller's own arrays, in a group of this size."""
        source_bytes = target_bytes = block
        if kind in calls.DEALING:
            source_bytes *= size
        if kind not in calls.FROM_ROOT and kind not in calls.REDUCING:
            target_bytes *= size
        source = Span(Buffer.SOURCE, 0, source_bytes)
        target = Span(Buffer.TARGET, 0, target_bytes)
        return cls(Call(kind, ("", 0), root=root), block, source, target)

    def block_for(self, receiver: int, source: Span) -> Span:
        """Return the part of a source that a rank needs."""
        if self.call.kind in calls.DEALING:
            return source.part(receiver, self.block)
        return source

    def block_from(self, sender: int) -> Span:
        """Return the part of the target that a rank's block is copied to."""
        if self.call.kind in calls.FROM_ROOT:
            return self.target
        return self.target.part(sender, self.block)


def plan(place: Place, kind: str, root: int, block: int) -> Schedule:
    """Return the schedule of a call in which one rank has `block` bytes for another."""
    writer = Writer(place.rank, place.size)
    write(writer, Collective.on_arrays(kind, root, block, place.size), place.hosts)
    return writer.finish()


def write(writer: Writer, collective: Collective, hosts: Hosts = ()) -> None:
    """Write the steps of the algorithm that suits a call. Some may be left to wait for."""
    kind, size = collective.call.kind, writer.size
    fits_in_rounds = collective.source.length * (size - 1) <= _SMALL
    is_large = collective.block * (size - 1) > _SMALL
    if not writer.agreed and size > SMALL_GROUP and fits_in_rounds:
        rows = writer.check_in_rounds(row_of(writer, collective))
        compute_from_rows(writer, collective, rows)
    elif kind in calls.REDUCING:
        reduction = Reduction(writer, collective)
        pipeline(writer, reduction.count, reduction.collect, reduction.combine)
    elif kind == "broadcast" and is_large and size > 2:
        _broadcast_in_shares(writer, collective)
    elif kind == "all_gather" and is_large and 1 < len(hosts) < size:
        _all_gather_by_host(writer, collective, hosts)
    else:
        _send_directly(writer, collective)


def row_of(writer: Writer, collective: Collective) -> Span:
    """Return this rank's source, or as many bytes of no meaning if it has nothing to give."""
    if calls.gives(collective.call, writer.rank):
        return collective.source
    return writer.scratch(collective.source.length)


def compute_from_rows(writer: Writer, collective: Collective, rows: Sequence[Span]) -> None:
    """Work out this rank's result from the whole of every rank's source."""
    if not calls.takes(collective.call, writer.rank):
        return
    blocks = [collective.block_for(writer.rank, row) for row in rows]
    if collective.call.kind in calls.REDUCING:
        writer.combine(blocks, collective.target)
        return
    for sender, block in enumerate(blocks):
        if calls.gives(collective.call, sender):
            writer.copy(block, collective.block_from(sender))


def _send_directly(writer: Writer, collective: Collective) -> None:
    """Send each block straight from its sender's array into its receiver's."""
    call, rank = collective.call, writer.rank
    sends = {}
    receives = {}
    for peer in writer.peers:
        if calls.gives(call, rank) and calls.takes(call, peer):
            sends[peer] = collective.block_for(peer, collective.source)
        if calls.gives(call, peer) and calls.takes(call, rank):
            receives[peer] = collective.block_from(peer)
    writer.exchange(sends, receives)
    if calls.gives(call, rank) and calls.takes(call, rank):
        writer.wait(end=0)  # This sets the transfers going.
        writer.copy(collective.block_for(rank, collective.source), collective.block_from(rank))


def pipeline(
    writer: Writer, count: int, fetch: Callable[[int], object], use: Callable[[int], None]
) -> None:
    """Fetch and use so many chunks. The next chunk is under way while one is used.

    When a chunk is used, the transfers that the use of earlier ones has started are done too.
    """
    fetch(0)
    for index in range(count):
        fetched = writer.position
        if index + 1 < count:
            fetch(index + 1)
        writer.wait(end=fetched)
        use(index)


def count_chunks(length: int, chunk_bytes: int) -> int:
    return (length + chunk_bytes - 1) // chunk_bytes


def piece_bytes(size: int) -> int:
    """Return how much goes to one rank at a time. Scratch space holds two pieces from each."""
    return max(LINE, min(_PIECE, _SCRATCH // (2 * size)) // LINE * LINE)


def chunk_bytes(kind: str, block: int, size: int) -> int:
    """Return how much of a block is reduced at a time."""
    if _goes_in_shares(kind, block, size):
        return piece_bytes(size) * size
    return piece_bytes(size)


def _goes_in_shares(kind: str, block: int, size: int) -> bool:
    # Two ranks would send as many bytes in shares as they do otherwise.
    return kind != "reduce_scatter" and size > 2 and block * (size - 1) > _SMALL


class Reduction:
    """Each rank combines all that it needs of a chunk, or else one share, which it passes on."""

    def __init__(self, writer: Writer, collective: Collective) -> None:
        self._writer = writer
        self._collective = collective
        self._call = call = collective.call
        self._in_shares = _goes_in_shares(call.kind, collective.block, writer.size)
        self._chunk_bytes = chunk_bytes(call.kind, collective.block, writer.size)
        self.count = count_chunks(collective.block, self._chunk_bytes)
        room = min(piece_bytes(writer.size), collective.block)
        self._slots = [[writer.scratch(room) for _ in range(writer.size)] for _ in range(2)]
        self._own_pieces: dict[int, Span] = {}  # by the index of their chunk

    def collect(self, index: int, chunk: Span | None = None) -> None:
        """Start to exchange the pieces of a chunk. By default that is a part of the source."""
        writer = self._writer
        pieces = self._pieces_of(index, chunk)
        self._own_pieces[index] = pieces[writer.rank]
        slots = self._slots_for(index)
        writer.exchange(
            {peer: pieces[peer] for peer in writer.peers},
            {peer: slots[peer] for peer in writer.peers},
        )

    def combine(self, index: int) -> None:
        """Combine the pieces that have arrived, and start to exchange the results if need be."""
        writer, call, rank = self._writer, self._call, self._writer.rank
        inputs = self._slots_for(index)
        # This rank's own piece is read where it is, so its slot is free.
        result = inputs[rank]
        inputs[rank] = self._own_pieces.pop(index)
        target = self._collective.target.part(index, self._chunk_bytes)
        if not self._in_shares:
            if calls.takes(call, rank):
                writer.combine(inputs, target)
            return
        receives = {}
        if calls.takes(call, rank):
            receives = dict(enumerate(target.shares(writer.size)))
            result = receives.pop(rank)
        writer.combine(inputs, result)
        writer.exchange(
            {peer: result for peer in writer.peers if calls.takes(call, peer)}, receives
        )

    def _pieces_of(self, index: int, chunk: Span | None) -> list[Span]:
        """Return the piece that each rank combines."""
        collective, ranks = self._collective, range(self._writer.size)
        if self._call.kind == "reduce_scatter":
            blocks = [collective.block_for(rank, collective.source) for rank in ranks]
            return [block.part(index, self._chunk_bytes) for block in blocks]
        if chunk is None:
            chunk = collective.source.part(index, self._chunk_bytes)
        if self._in_shares:
            return chunk.shares(len(ranks))
        return [chunk if calls.takes(self._call, rank) else NOTHING for rank in ranks]

    def _slots_for(self, index: int) -> list[Span]:
        return [slot.part(0, self._own_pieces[index].length) for slot in self._slots[index % 2]]


class _Route(NamedTuple):
    """A span goes from its origin to a relay, which passes it on to the followers."""

    origin: int
    relay: int
    followers: Sequence[int]
    source: Span  # where the origin has it
    target: Span  # where the others put it


def _broadcast_in_shares(writer: Writer, collective: Collective) -> None:
    """Have the root send each byte only once, and the other ranks pass on their shares."""
    root = collective.call.root
    receivers = [rank for rank in range(writer.size) if rank != root]
    sources = collective.source.shares(len(receivers))
    targets = collective.target.shares(len(receivers))
    routes = []
    for relay, source, target in zip(receivers, sources, targets, strict=True):
        routes.append(_Route(root, relay, receivers, source, target))
    _relay(writer, routes)


def _all_gather_by_host(writer: Writer, collective: Collective, hosts: Hosts) -> None:
    """Send each block to only one rank of each other host, which passes it on there."""
    here = next(host for host in hosts if writer.rank in host)
    routes = []  # Only those are listed that may concern this rank.
    for home in hosts:
        for index, origin in enumerate(home):
            spans = collective.source, collective.block_from(origin)
            for host in hosts if origin == writer.rank else [here]:
                if host is home:
                    routes += [_Route(origin, rank, (), *spans) for rank in home if rank != origin]
                else:
                    routes.append(_Route(origin, host[index % len(host)], host, *spans))
    _relay(writer, routes)
    writer.wait(end=0)  # This sets the last transfers going.
    writer.copy(collective.source, collective.block_from(writer.rank))


def _relay(writer: Writer, routes: Sequence[_Route]) -> None:
    """Move spans along their routes. No two routes may have the same origin and relay."""
    rank, piece = writer.rank, piece_bytes(writer.size)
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

    longest = max(route.source.length for route in routes)
    pipeline(writer, count_chunks(longest, piece), first_hop, second_hop)
