"""send and recv: one socket for each direction between two ranks, which keeps them in order."""

import contextlib
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from oarlock.errors import CollectiveMismatch, CollectiveTimeout, Error
from oarlock.kernels.arguments import INVALID, Work, check_rank, describe
from oarlock.kernels.arrays import host
from oarlock.kernels.arrays.host import Array, bytes_of, is_plain, plain
from oarlock.kernels.calls import Call, caller, root_name
from oarlock.kernels.peers.members import EXITING, Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import Flow, await_bytes, transfer
from oarlock.kernels.work_queue import WorkQueue

if TYPE_CHECKING:
    from oarlock.kernels.backends.nccl.backend import Nccl
    from oarlock.kernels.backends.nccl.messages import NcclP2P

# The array's signature, or 0 for an invalid call; then the lengths of a note, of what follows
# it, and of an array that is sent apart.
_HEADER = struct.Struct("<QIQQ")
_JOIN_UP_TO = 16 << 10  # bytes; copying them costs less than a second system call
_DISCARD = 1 << 20


class Channel:
    """One direction to one rank."""

    def __init__(self) -> None:
        self.lane = WorkQueue()
        self._lock = threading.Lock()  # for blocking calls from several threads
        self.connection: socket.socket | None = None
        self.broken = False  # in the middle of a message, so that no later one can be found

    def alone(self, work: Work) -> Any:
        with self._lock:
            return work()

    def __del__(self) -> None:
        if self.connection:
            self.connection.close()


class Messages:
    def __init__(self, team: Members) -> None:
        self._team = team
        self._courier: NcclP2P | None = None
        self._ways: dict[tuple[str, int], Channel] = {}
        self._to_self: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def call(self, kind: str, x: Any, peer: Any, wait: bool, gpu: "Nccl | None") -> Any:
        """Group's send or recv."""
        if gpu and not self._courier:
            from oarlock.kernels.backends.nccl.messages import NcclP2P

            self._courier = NcclP2P(self, gpu)
        call = Call(kind, caller(), root=check_rank(root_name(kind), peer, self._team.size))
        way = self._ways.get((kind, call.root)) or self._ways.setdefault(
            (kind, call.root), Channel()
        )
        at_exit = self._team.announce_exit if kind == "send" else None
        try:
            work = (self._courier or self).prepare(call, x)
        except INVALID as error:
            invalid = call._replace(detail=str(error), invalid=True)
            way.lane.submit(partial(way.alone, partial(self._decline, invalid)), at_exit)
            raise
        work = partial(way.alone, work)
        return way.lane.run(work) if wait else way.lane.submit(work, at_exit)

    def prepare(self, call: Call, x: Any) -> Work:
        call, array = self.checked(call, host, x)

        def recv() -> Any:
            staged = array if is_plain(array) else np.empty(call.shape, call.dtype)
            if self.take(call, lambda: staged) is not array:
                array[...] = staged
            return x

        return partial(self.send, call, array) if call.kind == "send" else recv

    def checked(self, call: Call, memory: Any, x: Any) -> tuple[Call, Any]:
        array = memory.as_array(x)
        call = describe(call.kind, call.site, array.dtype, array.shape, root=call.root)
        if call.kind == "recv":
            memory.check_writable(array)
        return call, array

    def _decline(self, call: Call) -> None:
        """An invalid call still takes its turn, so that its peer does not wait."""
        with contextlib.suppress(Error):
            self.post(call, b"") if call.kind == "send" else self.take(call, None)

    def send(self, call: Call, array: Array) -> None:
        self.post(call, bytes_of(plain(array)).data)

    def post(self, call: Call, data: bytes | memoryview, apart: int = 0) -> None:
        """With `apart`, that many bytes come by other means, and `data` says how to get them."""
        note = f"{call} at {call.place}{f': {call.detail}' * call.invalid}".encode(errors="replace")
        contents = 0 if call.invalid else _contents(call)
        head = _HEADER.pack(contents, len(note), len(data), apart) + note
        if call.root == self._team.rank:
            self._to_self.put(head + data)
        else:
            self._move(call, [head + data] if len(data) <= _JOIN_UP_TO else [head, data])

    def take(self, call: Call, room: Callable[[], Array] | None, near: Any = None) -> Any:
        """The next message: in the array that `room` gives, or as the courier collects it.

        With no room, or if it does not fit, the message is dropped.
        """
        note, ticket, apart, arrived = bytearray(), bytearray(), 0, None

        def buffers() -> Iterator[Any]:
            nonlocal note, ticket, apart, arrived, room
            yield (header := bytearray(_HEADER.size))
            contents, note_length, length, apart = _HEADER.unpack(header)
            yield (note := bytearray(note_length))
            room = room if contents == _contents(call) else None
            if apart:
                yield (ticket := bytearray(length))
            elif room:
                yield bytes_of(arrived := room()).data
            else:
                waste = memoryview(bytearray(min(length, _DISCARD)))
                yield from (waste[: length - at] for at in range(0, length, _DISCARD))

        self._move(call, buffers())
        if apart and self._courier:
            arrived = self._courier.collect(call, bytes(ticket), apart, room, near)
        if not room and not call.invalid:
            self._refuse(call, note.decode(errors="replace"))
        return arrived

    def vigil(self, call: Call) -> CallMonitor:
        return CallMonitor(self._team.mesh.watch, call, EXITING if call.kind == "send" else "")

    def break_off(self, call: Call) -> None:
        """So that the peer does not wait for the rest of an array."""
        way = self._ways[call.kind, call.root]
        way.broken = True
        if way.connection:
            with contextlib.suppress(OSError):
                way.connection.shutdown(socket.SHUT_RDWR)

    def signal_peer(self, call: Call) -> None:
        """Send one byte, by which the two ends of an array that goes apart keep in step."""
        self._move_byte(call, sending=True)

    def await_signal(self, call: Call) -> None:
        self._move_byte(call, sending=False)

    def _move_byte(self, call: Call, sending: bool) -> None:
        connection = self._ways[call.kind, call.root].connection
        assert connection
        flow = Flow(self._team.members[call.root], connection, sending, [bytearray(1)])
        transfer([flow], self.vigil(call))

    def _move(self, call: Call, buffers: Iterable[Any]) -> None:
        team, way, sending = self._team, self._ways[call.kind, call.root], call.kind == "send"
        if call.root == team.rank:
            self._take_own(call, buffers)
            return
        peer = team.members[call.root]
        if way.broken:
            raise Error(
                f"an earlier {call.kind} with rank {peer} stopped in the middle of an array"
            )
        vigil = self.vigil(call)
        if not way.connection:
            way.connection = (team.dial if sending else team.answer)(call.root, "message", vigil)
        if not sending:  # until a message comes, an interrupt or a timeout does no harm
            await_bytes(peer, way.connection, vigil)
        try:
            transfer([Flow(peer, way.connection, sending, buffers)], vigil)
        except BaseException:
            self.break_off(call)
            raise

    def _take_own(self, call: Call, buffers: Iterable[Any]) -> None:
        try:
            message = memoryview(self._to_self.get(timeout=min(self._team.mesh.timeout, 1e9)))
        except queue.Empty:
            raise CollectiveTimeout(f"{call} timed out: this rank sent itself nothing") from None
        for buffer in buffers:
            buffer[:], message = message[: len(buffer)], message[len(buffer) :]

    def _refuse(self, call: Call, note: str) -> None:
        team = self._team
        peer = team.members[call.root]
        if peer != team.mesh.rank:
            team.vigil(call).report_mismatch([peer])
        raise CollectiveMismatch(
            f"a recv does not match its send, and the message was dropped:\n  rank {peer}: {note}"
            f"\n  rank {team.mesh.rank}: {call} at {call.place}"
        )


def _contents(call: Call) -> int:
    return Call("", call.site, call.dtype, call.shape).signature
