"""A schedule is the list of steps that one rank takes in one call.

It depends only on the sizes of the arrays, so it is written once and then cached. portable.py and
native/schedule.c each carry one out, and send the same bytes.

A step that sends or receives only starts a transfer. The bytes move during the WAIT steps, for all
started transfers at once, and in order on each connection.

The first message of a call on a connection has a header, so that the ranks can check that they all
make the same call. No array is changed until that is known.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

# A step is an Action, a peer, and a Span's three numbers.
STEP = struct.Struct("=5Q")
# A header is the call's signature, or 0 after a disagreement, and the length of the data behind it.
HEADER = struct.Struct("<QQ")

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
    INPUT = 8  # Make the span the next input of a COPY or a COMBINE.
    COMBINE = 9  # Reduce the inputs from left to right, and write the result to the span.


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


NOTHING = Span(Buffer.SCRATCH, 0, 0)

SpansByPeer = Mapping[int, Span]


class Schedule(NamedTuple):
    scratch_bytes: int
    steps: bytes


class Writer:
    """Writes one rank's schedule. It leaves out empty transfers, and adds the CONNECT steps."""

    def __init__(self, rank: int, size: int, agreed: bool) -> None:
        self.rank = rank
        self.size = size
        # Each rank starts with the next one, so that they do not all turn to the same rank first.
        self.peers = [(rank + offset) % size for offset in range(1, size)]
        self.agreed = agreed  # whether the next step is reached only if all make the same call
        self._steps = bytearray()
        self._scratch_bytes = _HALF_A_PAGE
        self._connected: set[int] = set()

    @property
    def position(self) -> int:
        """The index that the next step will have."""
        return len(self._steps) // STEP.size

    def scratch(self, length: int) -> Span:
        """Reserve a span of scratch space."""
        self._scratch_bytes += length
        return Span(Buffer.SCRATCH, self._scratch_bytes - length, length)

    def exchange(self, sends: SpansByPeer, receives: SpansByPeer) -> None:
        """Start transfers. If the call has yet to be checked, do that along with them."""
        if not self.agreed:
            sends = {peer: sends.get(peer, NOTHING) for peer in self.peers}
            receives = {peer: receives.get(peer, NOTHING) for peer in self.peers}
            self.exchange_with_headers(sends, receives)
            self.stop_unless_agreed()
            return
        sends = {peer: span for peer, span in sends.items() if span.length}
        receives = {peer: span for peer, span in receives.items() if span.length}
        self.connect([*sends, *receives])
        self._add_transfers(Action.SEND, sends)
        self._add_transfers(Action.RECEIVE, receives)

    def exchange_with_headers(self, sends: SpansByPeer, receives: SpansByPeer) -> None:
        """Start transfers. No data is received until all of these headers have been."""
        self.connect([*sends, *receives])
        self._add_transfers(Action.ANNOUNCE, sends)
        first_header = self.position
        self._add_transfers(Action.HEAR, receives)
        self.wait(start=first_header)
        self._add_transfers(Action.RECEIVE, receives)

    def connect(self, peers: Iterable[int]) -> None:
        # The lower rank of each pair dials. That comes first, as it waits for no rank's script.
        for peer in sorted(set(peers) - self._connected, reverse=True):
            self._connected.add(peer)
            self._add(Action.CONNECT, peer)

    def stop_unless_agreed(self) -> None:
        self._add(Action.STOP)
        self.agreed = True

    def wait(self, start: int = 0, end: int | None = None) -> None:
        """Wait for the transfers between two positions, or by default for all so far."""
        if end is None:
            end = self.position
        self._add(Action.WAIT, span=Span(Buffer.SCRATCH, start, end - start))

    def copy(self, source: Span, target: Span) -> None:
        self._compute(Action.COPY, [source], target)

    def combine(self, inputs: Sequence[Span], target: Span) -> None:
        self._compute(Action.COMBINE, inputs, target)

    def finish(self) -> Schedule:
        self.wait()
        return Schedule(self._scratch_bytes, bytes(self._steps))

    def _compute(self, action: Action, inputs: Sequence[Span], target: Span) -> None:
        if target.length:
            for span in inputs:
                self._add(Action.INPUT, span=span)
            self._add(action, span=target)

    def _add_transfers(self, action: Action, spans: SpansByPeer) -> None:
        for peer, span in spans.items():
            self._add(action, peer, span)

    def _add(self, action: Action, peer: int = 0, span: Span = NOTHING) -> None:
        self._steps += STEP.pack(action, peer, *span)
