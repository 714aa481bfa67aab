"""The `tcp` backend.

Every call starts with log2(n) rounds in which the ranks compare signatures (Bruck's all-gather).
A small array travels along, and then that is all. A large one follows directly, in the fewest
bytes possible: each rank reduces one share of it, in rank order, and sends that share to the rest.
"""

import socket
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oarlock.kernels import calls
from oarlock.kernels.arrays import reduction
from oarlock.kernels.arrays.host import Array, bytes_of, present
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.transfer import Flow, transfer

_HEADER = struct.Struct("<QQ")  # a signature, or 0 after a disagreement, and the bytes that follow
_SMALL = 128 << 10  # bytes that a rank may receive along with the signatures
_PIECE = 512 << 10  # of a share, reduced while it is still in the cache
_SCRATCH = 16 << 20  # for all the peers' pieces


class Tcp(Backend):
    name = "tcp"

    def __init__(self, team: Members) -> None:
        super().__init__(team)
        self._peers = [(team.rank + offset) % team.size for offset in range(1, team.size)]
        self._connections: dict[int, socket.socket] = {}
        self._scratch = np.empty((0, 0), np.uint8)
        # A header, and then what the ranks gave, from this one's on. That much of it is a message.
        self._table = np.empty(_HEADER.size + 2 * _SMALL, np.uint8).data

    def __del__(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if call.kind == "barrier":
            return self._agree(call, 0)
        size = self.team.size
        given = source.nbytes if source is not None else present(target).nbytes * size
        if given * (size - 1) > _SMALL:
            if agreed := self._agree(call, 0):
                self.move(call, source, target)
            return agreed
        if source is not None:
            self._table[_HEADER.size : _HEADER.size + given] = bytes_of(source).data
        agreed = self._agree(call, given)
        if agreed and given and calls.takes(call, self.team.rank):
            self._pick(call, self._table[_HEADER.size :][: size * given], present(target))
        return agreed

    def move(self, call: Call, source: Array | None, target: Array | None) -> None:
        """The bulk of a call that the ranks have agreed on."""
        if call.kind in calls.REDUCING:
            self._reduce(call, present(source).reshape(-1), present(target).reshape(-1))
        elif call.kind == "broadcast" and self.team.size > 2:
            self._spread(call, bytes_of(present(source)))
        else:
            self._copy(call, source, target)

    def _agree(self, call: Call, row: int) -> bool:
        """It also fills the table, in which each rank has `row` bytes."""
        rank, size, table = self.team.rank, self.team.size, self._table
        signature, distance = call.signature, 1

        def hear() -> Iterator[Any]:
            nonlocal signature
            yield (header := bytearray(_HEADER.size))
            theirs, length = _HEADER.unpack(header)
            if theirs != signature or not theirs:
                signature = 0
                yield bytearray(length)
            else:
                yield table[_HEADER.size + distance * row :][:length]

        while distance < size:
            length = min(distance, size - distance) * row
            _HEADER.pack_into(table, 0, signature, length)
            message = table[: _HEADER.size + length]
            self._exchange(
                call, {(rank - distance) % size: [message]}, {(rank + distance) % size: hear()}
            )
            distance *= 2
        return bool(signature)

    def _pick(self, call: Call, table: memoryview, target: Array) -> None:
        """Works out this rank's result from what all ranks gave."""
        rank, size = self.team.rank, self.team.size
        reduces = call.kind in calls.REDUCING
        result = target.reshape(-1) if reduces else bytes_of(target)
        rows = np.frombuffer(table, result.dtype).reshape(size, -1)
        if call.kind in calls.DEALING:
            rows = rows.reshape(size, size, -1)[:, rank]
        if reduces:
            reduction.combine([rows[giver - rank] for giver in range(size)], call.op, result)
        elif call.kind in calls.FROM_ROOT:
            result[...] = rows[call.root - rank]
        else:
            blocks = result.reshape(size, -1)
            blocks[rank:], blocks[:rank] = rows[: size - rank], rows[size - rank :]

    def _copy(self, call: Call, source: Array | None, target: Array | None) -> None:
        """Each block goes straight from its giver's array into its taker's."""
        rank, size = self.team.rank, self.team.size

        def blocks(array: Array | None, each_its_own: bool) -> Any:
            data = bytes_of(present(array))
            return data.reshape(size, -1) if each_its_own else [data] * size

        giving, taking = calls.gives(call, rank), calls.takes(call, rank)
        given = blocks(source, call.kind in calls.DEALING) if giving else []
        taken = blocks(target, call.kind not in calls.FROM_ROOT) if taking else []
        self._exchange(
            call,
            {peer: [given[peer]] for peer in self._peers if giving and calls.takes(call, peer)},
            {peer: [taken[peer]] for peer in self._peers if taking and calls.gives(call, peer)},
        )
        if giving and taking:
            taken[rank][...] = given[rank]

    def _spread(self, call: Call, data: Array) -> None:
        """A broadcast in which the root sends each byte once, and the others pass it on."""
        takers = [rank for rank in range(self.team.size) if rank != call.root]
        shares = dict(zip(takers, np.array_split(data, len(takers)), strict=True))
        if (mine := shares.pop(self.team.rank, None)) is None:
            self._exchange(call, {peer: [share] for peer, share in shares.items()}, {})
        else:
            self._exchange(call, {}, {call.root: [mine]})
            self._exchange(
                call, {peer: [mine] for peer in shares}, {p: [s] for p, s in shares.items()}
            )

    def _reduce(self, call: Call, source: Array, target: Array) -> None:
        rank, size, peers = self.team.rank, self.team.size, self._peers
        if not self._scratch.size:
            self._scratch = np.empty((size, min(_PIECE, _SCRATCH // size) & -64), np.uint8)
        scratch = self._scratch.view(source.dtype)
        share, most = -(-source.size // size), scratch.shape[1]
        taking = calls.takes(call, rank)
        for at in range(0, share, most):
            end = min(at + most, share)
            pieces = [source[each * share + at : each * share + end] for each in range(size)]
            inputs = list(scratch[:, : pieces[rank].size])
            self._exchange(
                call,
                {peer: [pieces[peer].view(np.uint8)] for peer in peers},
                {peer: [inputs[peer].view(np.uint8)] for peer in peers},
            )
            spare, inputs[rank] = inputs[rank], pieces[rank]
            if call.kind == "reduce_scatter":
                reduction.combine(inputs, call.op, target[at:end])
                continue
            reduction.combine(inputs, call.op, result := pieces[rank] if taking else spare)
            self._exchange(
                call,
                {peer: [result.view(np.uint8)] for peer in peers if calls.takes(call, peer)},
                {peer: [pieces[peer].view(np.uint8)] for peer in peers if taking},
            )

    def _exchange(self, call: Call, sends: Mapping[int, Any], receives: Mapping[int, Any]) -> None:
        team, connections, vigil = self.team, self._connections, self.team.vigil(call)
        if len(connections) < len(self._peers):
            # Dialling first, as it waits for no other rank's script.
            for peer in sorted({*sends, *receives} - connections.keys(), reverse=True):
                connections[peer] = (
                    team.dial(peer, "tcp", vigil, tcp=True)
                    if peer > team.rank
                    else team.answer(peer, "tcp", vigil)
                )
        flows = [
            Flow(team.members[peer], connections[peer], sending, buffers)
            for sending, side in ((True, sends), (False, receives))
            for peer, buffers in side.items()
        ]
        transfer(flows, vigil)
