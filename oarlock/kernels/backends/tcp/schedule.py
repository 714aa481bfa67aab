"""A schedule is the list of steps that one rank takes in one call.

It depends only on the sizes of the arrays, so it is written once and then cached. portable.py and
native/schedule.c each carry one out, and send the same bytes.

A step that sends or receives only starts a transfer. The bytes move during the WAIT steps, for all
started transfers at once, and in order on each connection.

The first message of a call on a connection has a header, so that the ranks can check that they all
make the same call. No array is changed until that is known. In a small group, every rank sends a
header to every other. A large group takes log2(n) rounds instead.
"""

import contextlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

# A step is an Action, a peer, and a Span's three numbers.
STEP = struct.Struct("=5Q")
# A header is the call's signature, or 0 after a disagreement, and the length of the data behind it.
# Zeros fill it up to a cache line, so that the kernel's copies of the data keep their alignment.
HEADER = struct.Struct("<QQ48x")

LINE = 64  # Arrays are cut between cache lines, and so never inside an element.
SMALL_GROUP = 4  # Up to this many ranks, one round with everyone is quicker than log2(n) rounds.

# Scratch space leaves this many bytes unused. A large allocation starts 16 bytes into a page, and
# on AMD's Zen 3 the kernel receives into such an address at a third of its speed.
_HALF_A_PAGE = 2048


class Action(IntEnum):
    CONNECT = 0  # Connect to the peer, unless an earlier call has.
    SEND = 1
    RECEIVE = 2  # After a disagreement, drop the data behind the peer's header instead.
    ANNOUNCE = 3  # Send a header, and then the span.
    HEAR = 4  # Receive a header. If it has another signature, the ranks disagree.
    WAIT = 5  # Move bytes until some transfers are done. The span is a range of steps.
    STOP = 6  # If the ranks disagree, finish all transfers and end the call.
    COPY = 7  # Write the one input to the span.
    INPUT = 8  # Make the span the next input of a step below, or of a COPY.
    COMBINE = 9  # Reduce the inputs from left to right, and write the result to the span.
    # Each of these is a collective in shared memory, among the ranks of one host. It reads the one
    # input and writes the span, and the peer is its root. Only stages.py and the C use them.
    REDUCE_INSIDE = 10
    BROADCAST_INSIDE = 11
    GATHER_INSIDE = 12


class Buffer(IntEnum):
    SOURCE = 0
    TARGET = 1
    SCRATCH = 2


class Span(NamedTuple):
    """Some bytes of a buffer."""

    buffer: Buffer
    start: int
    length: int

    def part(self, index: int, length: int) -> "Span":
        """Cut the span into parts of this length, and return one. Past the end it is empty."""
        skipped = min(index * length, self.length)
        return Span(self.buffer, self.start + skipped, min(length, self.length - skipped))

    def shares(self, count: int) -> list["Span"]:
        """Cut the span into nearly equal parts."""
        lines = (self.length + count * LINE - 1) // (count * LINE)
        return [self.part(index, lines * LINE) for index in range(count)]


NOTHING = Span(Buffer.SCRATCH, 0, 0)

SpansByPeer = Mapping[int, Span]


class Schedule(NamedTuple):
    scratch_bytes: int
    steps: bytes


class Writer:
    """Writes one rank's schedule. It leaves out empty transfers, and adds the CONNECT steps."""

    def __init__(self, rank: int, size: int) -> None:
        self.agreed = False  # whether the next step is reached only if all make the same call
        self._number(rank, range(size))
        self._steps = bytearray()
        self._scratch_bytes = _HALF_A_PAGE
        self._connected: set[int] = set()

    @property
    def position(self) -> int:
        """The index that the next step will have."""
        return len(self._steps) // STEP.size

    @contextlib.contextmanager
    def among(self, ranks: Sequence[int]) -> Iterator[None]:
        """Write the steps of a part of the group, whose members are numbered from 0 meanwhile."""
        before = self.rank, self._ranks
        self._number(ranks.index(self.rank), ranks)
        yield
        self._number(*before)

    def scratch(self, length: int) -> Span:
        """Reserve a span of scratch space."""
        self._scratch_bytes += length
        return Span(Buffer.SCRATCH, self._scratch_bytes - length, length)

    def exchange(self, sends: SpansByPeer, receives: SpansByPeer) -> None:
        """Start transfers. If the call has yet to be checked, do that along with them."""
        if not self.agreed and self.size <= SMALL_GROUP:
            sends = {peer: sends.get(peer, NOTHING) for peer in self.peers}
            receives = {peer: receives.get(peer, NOTHING) for peer in self.peers}
            self._exchange_with_headers(sends, receives)
            self.stop_unless_agreed()
            return
        if not self.agreed:
            self.check_in_rounds(NOTHING)
        sends = {peer: span for peer, span in sends.items() if span.length}
        receives = {peer: span for peer, span in receives.items() if span.length}
        self._connect([*sends, *receives])
        self._add_transfers(Action.SEND, sends)
        self._add_transfers(Action.RECEIVE, receives)

    def check_in_rounds(self, row: Span) -> list[Span]:
        """Check the call by Bruck's all-gather of one row. Return where each rank's has arrived."""
        rank, size = self.rank, self.size
        # The table starts with this rank's own row, and each round's message is a prefix of it.
        table = self.scratch(size * row.length)
        self.copy(row, table.part(0, row.length))
        distance = 1
        while distance < size:
            incoming = table.part(1, distance * row.length)
            self._exchange_with_headers(
                {(rank - distance) % size: table.part(0, incoming.length)},
                {(rank + distance) % size: incoming},
            )
            self.wait()
            distance *= 2
        self.stop_unless_agreed()
        return [table.part((sender - rank) % size, row.length) for sender in range(size)]

    def stop_unless_agreed(self) -> None:
        self._add(Action.STOP)
        self.agreed = True

    def wait(self, start: int = 0, end: int | None = None) -> None:
        """Wait for the transfers between two positions, or by default for all so far."""
        if end is None:
            end = self.position
        self._add(Action.WAIT, span=Span(Buffer.SCRATCH, start, end - start))

    def copy(self, source: Span, target: Span) -> None:
        if source != target:
            self._compute(Action.COPY, [source], target)

    def combine(self, inputs: Sequence[Span], target: Span) -> None:
        self._compute(Action.COMBINE, inputs, target)

    def inside(self, action: Action, source: Span, target: Span, root: int) -> None:
        self._add(Action.INPUT, span=source)
        self._add(action, root, target)

    def finish(self) -> Schedule:
        self.wait()
        return Schedule(self._scratch_bytes, bytes(self._steps))

    def _number(self, rank: int, ranks: Sequence[int]) -> None:
        self.rank = rank
        self.size = len(ranks)
        self._ranks = ranks
        # Each rank starts with the next one, so that they do not all turn to the same rank first.
        self.peers = [(rank + offset) % self.size for offset in range(1, self.size)]

    def _exchange_with_headers(self, sends: SpansByPeer, receives: SpansByPeer) -> None:
        """Start transfers. No data is received until all of these headers have been."""
        self._connect([*sends, *receives])
        self._add_transfers(Action.ANNOUNCE, sends)
        first_header = self.position
        self._add_transfers(Action.HEAR, receives)
        self.wait(start=first_header)
        self._add_transfers(Action.RECEIVE, receives)

    def _connect(self, peers: Iterable[int]) -> None:
        # The lower rank of each pair dials. That comes first, as it waits for no rank's script.
        for peer in sorted({self._ranks[each] for each in peers} - self._connected, reverse=True):
            self._connected.add(peer)
            self._add(Action.CONNECT, peer)

    def _compute(self, action: Action, inputs: Sequence[Span], target: Span) -> None:
        if target.length:
            for span in inputs:
                self._add(Action.INPUT, span=span)
            self._add(action, span=target)

    def _add_transfers(self, action: Action, spans: SpansByPeer) -> None:
        for peer, span in spans.items():
            self._add(action, self._ranks[peer], span)

    def _add(self, action: Action, peer: int = 0, span: Span = NOTHING) -> None:
        self._steps += STEP.pack(action, peer, *span)
