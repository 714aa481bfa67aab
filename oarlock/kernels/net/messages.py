"""send and recv: one socket for each direction between two ranks, which keeps them in order."""

import contextlib
import queue
import socket
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from oarlock.errors import CollectiveMismatch, CollectiveTimeout, Error
from oarlock.kernels.arrays import Array, bytes_of, is_plain, plain
from oarlock.kernels.calls import Call
from oarlock.kernels.lanes import EXITING, Lane
from oarlock.kernels.net.wire import Flow, await_bytes, transfer
from oarlock.kernels.team import Team
from oarlock.kernels.watch import Vigil

# The array's signature, or 0 for an invalid call; then the lengths of a note and of the array.
_HEADER = struct.Struct("<QIQ")
_JOIN_UP_TO = 16 << 10  # bytes; copying them costs less than a second system call
_DISCARD = 1 << 20


class _Way:
    """One direction to one rank."""

    def __init__(self) -> None:
        self.lane = Lane()
        self.connection: socket.socket | None = None
        self.midway = False  # in a message; if that fails, no later one can be found

    def __del__(self) -> None:
        if self.connection:
            self.connection.close()


class Messages:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._ways: dict[tuple[str, int], _Way] = defaultdict(_Way)
        self._to_self: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def lane(self, call: Call) -> Lane:
        return self._ways[call.kind, call.root].lane

    def send(self, call: Call, array: Array | None) -> None:
        """With no array, it tells the matching recv why this call was invalid."""
        data = b"" if array is None else bytes_of(plain(array)).data
        note = f"{call} at {call.place}{f': {call.detail}' * call.invalid}".encode(errors="replace")
        head = _HEADER.pack(0 if array is None else _contents(call), len(note), len(data)) + note
        if call.root == self._team.rank:
            self._to_self.put(head + data)
        else:
            self._move(call, [head + data] if len(data) <= _JOIN_UP_TO else [head, data])

    def recv(self, call: Call, array: Array | None) -> None:
        """With no array, or one that does not fit, the message is dropped."""
        staged = array if array is None or is_plain(array) else np.empty(array.shape, call.dtype)
        unfit = []

        def buffers() -> Iterator[Any]:
            yield (header := bytearray(_HEADER.size))
            contents, note_length, length = _HEADER.unpack(header)
            yield (note := bytearray(note_length))
            if staged is not None and contents == _contents(call):
                yield bytes_of(staged).data
                return
            unfit.append(note.decode(errors="replace"))
            waste = memoryview(bytearray(min(length, _DISCARD)))
            yield from (waste[: length - at] for at in range(0, length, _DISCARD))

        self._move(call, buffers())
        if array is None:
            return
        if unfit:
            self._refuse(call, unfit[0])
        if staged is not array:
            array[...] = staged

    def _move(self, call: Call, buffers: Iterable[Any]) -> None:
        team, way, sending = self._team, self._ways[call.kind, call.root], call.kind == "send"
        if call.root == team.rank:
            self._take_own(call, buffers)
            return
        peer = team.members[call.root]
        if way.midway:
            raise Error(
                f"an earlier {call.kind} with rank {peer} stopped in the middle of an array"
            )
        vigil = Vigil(team.mesh.watch, call, EXITING if sending else "")
        if not way.connection:
            way.connection = (team.dial if sending else team.answer)(call.root, "message", vigil)
        if not sending:  # until a message comes, an interrupt or a timeout does no harm
            await_bytes(peer, way.connection, vigil)
        way.midway = True
        try:
            transfer([Flow(peer, way.connection, sending, buffers)], vigil)
        except BaseException:
            with contextlib.suppress(OSError):  # so that the peer does not wait for the rest
                way.connection.shutdown(socket.SHUT_RDWR)
            raise
        way.midway = False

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
