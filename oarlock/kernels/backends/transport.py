"""Carries messages of bytes between two members of a group. p2p.py builds everything else on that.

Messages from one rank to another arrive in the order in which they were sent. A wire (wire.py)
moves the bytes. This file connects it, and turns a stream that has stopped into the right error. In
each method here, `call` is the send or recv on whose behalf the bytes move, and `call.root` is the
other rank.
"""

import sys
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

from oarlock import interrupts
from oarlock.env.rank_id import name_ranks
from oarlock.errors import Error, PeerLost
from oarlock.kernels.backends import delivery
from oarlock.kernels.backends.wire import FIELDS, PythonWire
from oarlock.kernels.calls import Call, caller
from oarlock.kernels.peers.members import EXITING, Members
from oarlock.kernels.peers.monitor import IGNORE_EXITS, CallMonitor
from oarlock.kernels.peers.transfer import CLOSED, EXIT_KNOWN_WITHIN, TICK

_DISCARD_PIECE = 1 << 20  # An unwanted message is read in pieces of this many bytes.

_CHECK_LASTS = 4_000_000  # The shortcuts take a receiver to be alive for this many nanoseconds.

_PURPOSE = "messages"
_BROKE_OFF = "gave up in the middle of a message"


class Header(NamedTuple):
    """What a receiver learns about a message before it must say where the bytes go."""

    context: int
    tag: int
    length: int  # in bytes
    note: bytes  # The layer above describes the message here.


class Transport(Protocol):
    """Any thread may send. Only one at a time may `peek` at any one rank or receive from it."""

    def send(self, call: Call, header: Header, data: Any) -> None:
        """Send a message. Up to 32 messages and 64 KiB are buffered, and the rest waits."""

    def peek(self, rank: int) -> Header | None:
        """Return the header of the next message from a rank, if that has come. It never waits."""

    def recv(self, call: Call, header: Header, buffer: Any) -> None:
        """Read the message that `peek` has shown into a flat buffer, or with None throw it away."""

    def wait(self, ranks: Sequence[int]) -> None:
        """Wait until more may have come from one of these ranks, or a tick has passed."""

    def monitor(self, call: Call) -> CallMonitor:
        """Return a monitor for a wait on behalf of the call."""

    def check_senders(
        self, monitor: CallMonitor, ranks: Sequence[int], drained: Collection[int], at: float
    ) -> None:
        """Tick for a recv that any of these ranks could serve. Raise if none of them ever will.

        The ranks in `drained` had no unread message when the recv looked, at the time `at`.
        """

    def break_off(self, call: Call, error: BaseException) -> None:
        """Give up in the middle of a message. All later messages in that direction fail."""

    def close(self) -> None:
        """Release all connections. The caller has arranged for waits to fail at their next tick."""


class _Channel:
    """One direction between this rank and one other."""

    def __init__(self, rank: int, sending: bool) -> None:
        self.rank = rank
        self.sending = sending
        self.lock = threading.Lock()  # A thread holds it while it sends.
        self.is_broken = False  # It stopped inside a message, so no later message can be found.
        self.is_in_message = False
        self.closed_at = 0.0  # when the other end was found closed, with nothing left to read


class StreamTransport:
    """Where the wire has no shared memory, a direction gets a socket for its first message."""

    def __init__(self, members: Members, wire: PythonWire | None = None) -> None:
        self.members = members
        self.wire = wire or _new_wire(members)
        self._channels: dict[tuple[int, bool], _Channel] = {}

    def send(self, call: Call, header: Header, data: Any) -> None:
        head = FIELDS.pack(header.context, header.tag, header.length, len(header.note))
        rank, wire = call.root, self.wire
        channel = self._channel(rank, sending=True)
        with channel.lock:
            # If the send fails in any way, the shortcuts stay out of this direction.
            wire.allow_direct(rank, True, 0, channel.lock)
            trusted_until = self.check_receiver(rank)
            if not trusted_until:  # The wire would buffer the message, but nobody will receive it.
                self.monitor(call).refuse_to_start(self.members.ranks[rank], _BROKE_OFF)
            self._check_unbroken(channel)
            try:
                channel.is_in_message = True
                if not wire.is_attached(rank, True):
                    connection = self.members.dial(rank, _PURPOSE, self.monitor(call))
                    wire.attach(rank, True, connection)
                    delivery.await_at_exit(self.members, call, connection)
                self.move(call, head + header.note, data)
                channel.is_in_message = False
            except BaseException as error:
                self._break_off(channel, error)
                raise
            wire.allow_direct(rank, True, trusted_until, channel.lock)

    def check_receiver(self, rank: int) -> int:
        """Return 0 if the rank is known to be lost, or else when to ask again, in nanoseconds."""
        peers = self.members.directory.monitor
        peers.refresh()
        peer = self.members.ranks[rank]
        has_broken_off = peers.gave_up(peer, self._scope(self.members.rank, sending=False))
        if has_broken_off or peers.has_exited(peer) or peers.ended_by is not None:
            return 0
        return time.monotonic_ns() + _CHECK_LASTS

    def peek(self, rank: int) -> Header | None:
        channel = self._channel(rank, sending=False)
        if channel.is_in_message:  # An interrupt has kept the last recv from breaking off.
            self._break_off(channel, KeyboardInterrupt())
        if channel.is_broken:
            return None
        if not self.wire.is_attached(rank, False) and self.members.await_dial([rank], _PURPOSE, 0):
            with interrupts.deferred:
                monitor = self.monitor(Call("recv", caller(), root=rank))
                self.wire.attach(rank, False, self.members.accept(rank, _PURPOSE, monitor))
        fields = self.wire.peek(rank)
        if fields is None:
            return None
        channel.closed_at = 0.0
        return Header._make(fields)

    def recv(self, call: Call, header: Header, buffer: Any) -> None:
        channel = self._channel(call.root, sending=False)
        head = bytearray(FIELDS.size + len(header.note))
        self.wire.allow_direct(call.root, False, 0, channel.lock)
        try:
            channel.is_in_message = True
            if buffer is not None:
                self.move(call, head, buffer)
            else:
                waste = memoryview(bytearray(min(header.length, _DISCARD_PIECE)))
                self.move(call, head, waste[:0])
                for start in range(0, header.length, _DISCARD_PIECE):
                    self.move(call, waste[:0], waste[: header.length - start])
            channel.is_in_message = False
        except BaseException as error:
            self._break_off(channel, error)
            raise
        self.wire.allow_direct(call.root, False, sys.maxsize, channel.lock)

    def move(self, call: Call, head: Any, data: Any, done: int = 0) -> None:
        """Write or fill both buffers, of which `done` bytes have moved. The caller has the turn."""
        channel = self._channel(call.root, sending=call.kind == "send")
        total = len(head) + len(data)
        peer = self.members.ranks[channel.rank]
        monitor = None  # Most messages never stall for long enough to need one.
        ticked_at = time.monotonic()
        try:
            while done < total:
                began = time.monotonic()
                before = done
                done = self.wire.move(channel.rank, channel.sending, head, data, done)
                if done > before:
                    channel.closed_at = 0.0
                    if monitor is not None:
                        monitor.finish()
                elif began > ticked_at + TICK / 2:
                    ticked_at = began
                    monitor = monitor or self.monitor(call)
                    monitor.tick(lambda: [peer], began)
                    if self._is_cut(channel):
                        monitor.lose(peer, CLOSED)
        finally:
            if monitor is not None:
                monitor.finish()

    def wait(self, ranks: Sequence[int]) -> None:
        if len(ranks) == 1:
            self._check_unbroken(self._channel(ranks[0], sending=False))
        if any(self.wire.is_attached(rank, False) for rank in ranks):
            self.wire.wait(ranks)  # A rank that dials meanwhile is noticed a tick later.
        else:
            self.members.await_dial(ranks, _PURPOSE, TICK)

    def monitor(self, call: Call) -> CallMonitor:
        members = self.members
        # The other end gives up this scope if it breaks off a message.
        scopes = [self._scope(members.rank, sending=call.kind != "send")]
        if call.whole is not None:
            # The message is part of a collective. A peer finishes those even after its script has
            # ended, unless it has given up on the group.
            scopes.append(members.name)
        elif call.kind == "send":
            scopes.append(EXITING)
        return CallMonitor(members.directory.monitor, call, members.timeout, scopes)

    def check_senders(
        self, monitor: CallMonitor, ranks: Sequence[int], drained: Collection[int], at: float
    ) -> None:
        job_ranks = self.members.ranks
        exits = monitor.exits_of([job_ranks[rank] for rank in drained], at)
        failed = [exit.rank for exit in exits if exit.failed]
        gone = [exit.rank for exit in exits]
        closed = [job_ranks[rank] for rank in drained if self._is_cut(self._channel(rank, False))]
        left = {*gone, *closed}
        living = [job_ranks[rank] for rank in ranks if job_ranks[rank] not in left]
        if living and not failed:
            if len(ranks) > 1:
                monitor.problem = f"no such message came from {name_ranks(living)}"
            monitor.tick(lambda: living, IGNORE_EXITS)
        else:
            monitor.tick(lambda: failed or gone, at)
            monitor.lose([*closed, *gone][0], CLOSED)

    def break_off(self, call: Call, error: BaseException) -> None:
        self._break_off(self._channel(call.root, sending=call.kind == "send"), error)

    def close(self) -> None:
        self.wire.close()
        delivery.forget(self.members)

    def _channel(self, rank: int, sending: bool) -> _Channel:
        key = rank, sending
        channel = self._channels.get(key)
        if channel is None:
            channel = self._channels.setdefault(key, _Channel(rank, sending))
        return channel

    def _scope(self, peer: int, sending: bool) -> str:
        """Name what a rank gives up when it breaks off a message to this peer, or from it."""
        if sending:
            return f"{self.members.name} to {peer}"
        return f"{self.members.name} from {peer}"

    def _is_cut(self, channel: _Channel) -> bool:
        """Say whether a stalled channel is closed, and the store has had time to say why."""
        if not self.wire.is_closed(channel.rank, channel.sending):
            return False
        channel.closed_at = channel.closed_at or time.monotonic()
        return time.monotonic() > channel.closed_at + EXIT_KNOWN_WITHIN

    def _check_unbroken(self, channel: _Channel) -> None:
        self.members.directory.raise_if_dropped()
        if channel.is_in_message and channel.sending:
            self._break_off(channel, KeyboardInterrupt())  # An interrupt had prevented this.
        if channel.is_broken:
            kind = "send" if channel.sending else "recv"
            peer = self.members.ranks[channel.rank]
            raise Error(f"an earlier {kind} with rank {peer} stopped in the middle of an array")

    @interrupts.defer
    def _break_off(self, channel: _Channel, error: BaseException) -> None:
        if channel.is_broken:
            return
        channel.is_broken = True
        self.wire.shut(channel.rank, channel.sending)
        directory = self.members.directory
        if directory.dropped is None and not isinstance(error, PeerLost):
            directory.give_up(self._scope(channel.rank, channel.sending), _BROKE_OFF)
            directory.monitor.wait_to_be_heard()


def _new_wire(members: Members) -> PythonWire:
    directory = members.directory
    if members.size == 1 or not directory.peers[directory.rank].has_kernel:
        return PythonWire()
    from oarlock.kernels.backends import _native

    return _native.Wire(members.size)
