"""Carries messages of bytes between two members of a group. p2p.py builds everything else on that.

Messages from one rank to another arrive in the order in which they were sent. In each method here,
`call` is the send or recv on whose behalf the bytes move, and `call.root` is the other rank.
"""

import contextlib
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from oarlock import interrupts
from oarlock.errors import Error, PeerLost
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import EXITING, Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import Flow, await_bytes, transfer

_WIRE_HEADER = struct.Struct("<IqQI")  # the context, the tag, the length, and the note's length
_JOIN_UP_TO = 16 << 10  # Copying this many bytes to the header costs less than a second write.
_DISCARD_PIECE = 1 << 20  # An unwanted message is read in pieces of this many bytes.

_BROKE_OFF = "gave up in the middle of a message"


class Header(NamedTuple):
    """What a receiver learns about a message before it must say where the bytes go."""

    context: int
    tag: int
    length: int  # in bytes
    note: bytes  # The layer above describes the message here, in at most about a kilobyte.


# This returns a flat buffer of `header.length` bytes, or None to have the message thrown away.
BufferFor = Callable[[Header], Any]


class Transport(Protocol):
    """Any thread may send. Only one thread at a time may receive from any one rank."""

    def send(self, call: Call, header: Header, data: Any) -> None:
        """Send a message. Up to 32 messages and 64 KiB are buffered, and the rest waits."""

    def recv(self, call: Call, buffer_for: BufferFor) -> None:
        """Receive the next message, whatever its context and tag.

        If this fails before the message has begun to arrive, it can be tried again.
        """

    def monitor(self, call: Call) -> CallMonitor:
        """Return a monitor for a wait on behalf of the call."""

    def break_off(self, call: Call, error: BaseException) -> None:
        """Give up in the middle of a message. All later messages in that direction fail."""

    def close(self) -> None:
        """Release all connections. The caller has arranged for waits to fail at their next tick."""


class Stream(Protocol):
    """One end of a sequence of bytes that go in one direction between two ranks."""

    def move(self, buffers: Iterable[Any], monitor: CallMonitor) -> None:
        """Write or fill the buffers, taking each from the iterable once the one before is done."""

    def await_bytes(self, monitor: CallMonitor) -> None:
        """Wait until there is something to read, and leave it unread."""

    def close(self) -> None:
        """Close this end. The other end can still read what has been written."""


class SocketStream:
    def __init__(self, peer: int, connection: socket.socket, sending: bool) -> None:
        self._connection = connection
        self._peer = peer
        self._sending = sending

    def move(self, buffers: Iterable[Any], monitor: CallMonitor) -> None:
        transfer([Flow(self._peer, self._connection, self._sending, buffers)], monitor)

    def await_bytes(self, monitor: CallMonitor) -> None:
        await_bytes(self._peer, self._connection, monitor)

    def close(self) -> None:
        # A forked child may hold the socket too, in which case closing alone would tell nobody.
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


class _Channel:
    """One direction between this rank and one other. Its stream is made for the first message."""

    def __init__(self, members: Members, call: Call) -> None:
        self.peer = members.ranks[call.root]
        self.lock = threading.Lock()  # A thread holds it while it uses the stream.
        self.stream: Stream | None = None
        self.is_broken = False  # It stopped inside a message, so no later message can be found.
        self.is_in_message = False
        # A rank that breaks off a message gives up this scope. Both ends arrive at the same name.
        if call.kind == "send":
            self.scope = f"{members.name} from {members.rank} to {call.root}"
        else:
            self.scope = f"{members.name} from {call.root} to {members.rank}"


class StreamTransport:
    """Uses a stream of bytes for each direction between two ranks.

    The streams are Unix sockets within a host and TCP between hosts, unless a subclass chooses.
    """

    def __init__(self, members: Members) -> None:
        self.members = members
        self._channels: dict[tuple[str, int], _Channel] = {}  # by the call's kind and root

    def open_stream(self, call: Call, connection: socket.socket) -> Stream:
        """Turn a new connection into a stream. A subclass can have the bytes go another way."""
        return SocketStream(self.members.ranks[call.root], connection, call.kind == "send")

    def send(self, call: Call, header: Header, data: Any) -> None:
        head = _WIRE_HEADER.pack(header.context, header.tag, header.length, len(header.note))
        head += header.note
        if header.length <= _JOIN_UP_TO:
            buffers = [b"".join((head, data))]
        else:
            buffers = [head, data]
        channel = self._channel_of(call)
        monitor = self._monitor(call, channel)
        with channel.lock:
            self._check_receiver(channel, monitor)
            self._check_unbroken(call, channel)
            try:
                channel.is_in_message = True
                if channel.stream is None:
                    connection = self.members.dial(call.root, "messages", monitor)
                    channel.stream = self.open_stream(call, connection)
                channel.stream.move(buffers, monitor)
                channel.is_in_message = False
            except BaseException as error:
                self._break_off(channel, error)
                raise

    def recv(self, call: Call, buffer_for: BufferFor) -> None:
        channel = self._channel_of(call)
        monitor = self._monitor(call, channel)
        with channel.lock:
            self._check_unbroken(call, channel)
            if channel.stream is None:
                with interrupts.deferred:
                    connection = self.members.accept(call.root, "messages", monitor)
                    channel.stream = self.open_stream(call, connection)
            # Until a message comes, an interrupt or a timeout does no harm.
            channel.stream.await_bytes(monitor)
            try:
                channel.is_in_message = True
                channel.stream.move(_buffers_of_message(buffer_for), monitor)
                channel.is_in_message = False
            except BaseException as error:
                self._break_off(channel, error)
                raise

    def monitor(self, call: Call) -> CallMonitor:
        return self._monitor(call, self._channel_of(call))

    def break_off(self, call: Call, error: BaseException) -> None:
        channel = self._channel_of(call)
        with channel.lock:
            self._break_off(channel, error)

    def close(self) -> None:
        while self._channels:
            _, channel = self._channels.popitem()
            # A stream that is in use closes when its thread lets go of it.
            if channel.lock.acquire(blocking=False):
                try:
                    channel.is_broken = True
                    if channel.stream is not None:
                        channel.stream.close()
                finally:
                    channel.lock.release()

    def _channel_of(self, call: Call) -> _Channel:
        key = call.kind, call.root
        channel = self._channels.get(key)
        if channel is None:
            channel = self._channels.setdefault(key, _Channel(self.members, call))
        return channel

    def _monitor(self, call: Call, channel: _Channel) -> CallMonitor:
        members = self.members
        scopes = [channel.scope]
        if call.whole is not None:
            # The message is part of a collective. A peer finishes those even after its script has
            # ended, unless it has given up on the group.
            scopes.append(members.name)
        elif call.kind == "send":
            scopes.append(EXITING)
        return CallMonitor(members.directory.monitor, call, members.timeout, scopes)

    def _check_receiver(self, channel: _Channel, monitor: CallMonitor) -> None:
        """Refuse a send that nobody will receive, even though the stream would buffer it."""
        peers = self.members.directory.monitor
        broken_off_by = peers.first_to_give_up(channel.scope)
        has_broken_off = broken_off_by not in (None, self.members.directory.rank)
        if has_broken_off or peers.has_exited(channel.peer):
            monitor.refuse_to_start(channel.peer, _BROKE_OFF)

    def _check_unbroken(self, call: Call, channel: _Channel) -> None:
        self.members.directory.raise_if_dropped()
        if channel.is_in_message:  # An interrupt has kept the last call from breaking off.
            self._break_off(channel, KeyboardInterrupt())
        if channel.is_broken:
            raise Error(
                f"an earlier {call.kind} with rank {channel.peer} stopped in the middle of an array"
            )

    @interrupts.defer
    def _break_off(self, channel: _Channel, error: BaseException) -> None:
        if channel.is_broken:
            return
        channel.is_broken = True
        if channel.stream is not None:
            channel.stream.close()
        directory = self.members.directory
        if directory.dropped is None and not isinstance(error, PeerLost):
            directory.give_up(channel.scope, _BROKE_OFF)
            directory.monitor.wait_to_be_heard()


def _buffers_of_message(buffer_for: BufferFor) -> Iterator[Any]:
    """Yield the buffers that a message fills, choosing each by what those before it hold."""
    fields = bytearray(_WIRE_HEADER.size)
    yield fields
    context, tag, length, note_length = _WIRE_HEADER.unpack(fields)
    note = bytearray(note_length)
    yield note
    buffer = buffer_for(Header(context, tag, length, bytes(note)))
    if buffer is not None:
        yield buffer
        return
    waste = memoryview(bytearray(min(length, _DISCARD_PIECE)))
    for start in range(0, length, _DISCARD_PIECE):
        yield waste[: length - start]
