"""The `tcp` backend.

Every call starts with log2(n) rounds in which the ranks compare signatures (Bruck's all-gather).
A small array travels along with the signatures, and the call is then complete. A large array
follows directly, in the fewest bytes possible. To reduce it, each rank combines one share of it,
in rank order, and sends that share to the others.

These algorithms send to and receive from many ranks at once on one thread. A Transport moves one
message at a time, so they use the sockets beneath it, through transfer.py.
"""

import socket
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from oarlock.kernels import calls
from oarlock.kernels.arrays import reduction
from oarlock.kernels.arrays.host import Array, bytes_of, present
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import Flow, transfer

# A round's message starts with a signature, or 0 after a disagreement, and the length of the rest.
_HEADER = struct.Struct("<QQ")

# All of these are in bytes.
_SMALL = 128 << 10  # A rank receives at most this much along with the signatures.
_PIECE = 512 << 10  # A share is reduced in pieces of this size, while they are still in the cache.
_SCRATCH = 16 << 20  # The pieces from all peers together take at most this much.

BuffersByPeer = Mapping[int, Iterable[Any]]


class Tcp(Backend):
    name = "tcp"

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        self._connections: dict[int, socket.socket] = {}
        self._peers = [(members.rank + offset) % members.size for offset in range(1, members.size)]
        self._scratch = np.empty((0, 0), np.uint8)
        # The table is a header followed by a row from each rank, starting with this rank's own.
        # The message of each round is a prefix of it.
        self._table = np.empty(_HEADER.size + 2 * _SMALL, np.uint8).data

    def release(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if call.kind == "barrier":
            return self._agree(call, 0)
        size = self.members.size
        if source is not None:
            row_bytes = source.nbytes
        else:  # Only the root of a scatter has the source, which is a target for each rank.
            row_bytes = present(target).nbytes * size
        if row_bytes * (size - 1) > _SMALL:
            agreed = self._agree(call, 0)
            if agreed:
                self.move(call, source, target)
            return agreed
        if source is not None:
            self._table[_HEADER.size : _HEADER.size + row_bytes] = bytes_of(source).data
        agreed = self._agree(call, row_bytes)
        if agreed and row_bytes and calls.takes(call, self.members.rank):
            rows = self._table[_HEADER.size :][: size * row_bytes]
            self._compute_from_rows(call, rows, present(target))
        return agreed

    def move(self, call: Call, source: Array | None, target: Array | None) -> None:
        """Move the data of a call that the ranks have agreed on."""
        if call.kind in calls.REDUCING:
            self._reduce(call, present(source).reshape(-1), present(target).reshape(-1))
        elif call.kind == "broadcast" and self.members.size > 2:
            self._broadcast_in_shares(call, bytes_of(present(source)))
        else:
            self._copy_directly(call, source, target)

    def _agree(self, call: Call, row_bytes: int) -> bool:
        """Say whether all ranks have made the same call, and fill the table with their rows."""
        rank, size, table = self.members.rank, self.members.size, self._table
        signature = call.signature
        distance = 1

        def incoming_buffers() -> Iterator[Any]:
            nonlocal signature
            header = bytearray(_HEADER.size)
            yield header
            theirs, length = _HEADER.unpack(header)
            if theirs != signature or not theirs:
                signature = 0
                yield bytearray(length)
            else:
                yield table[_HEADER.size + distance * row_bytes :][:length]

        while distance < size:
            length = min(distance, size - distance) * row_bytes
            _HEADER.pack_into(table, 0, signature, length)
            sends = {(rank - distance) % size: [table[: _HEADER.size + length]]}
            receives = {(rank + distance) % size: incoming_buffers()}
            self._exchange(call, sends, receives)
            distance *= 2
        return bool(signature)

    def _compute_from_rows(self, call: Call, table: memoryview, target: Array) -> None:
        """Work out this rank's result from every rank's row. Row 0 is this rank's own."""
        rank, size = self.members.rank, self.members.size
        reduces = call.kind in calls.REDUCING
        if reduces:
            result = target.reshape(-1)
        else:
            result = bytes_of(target)
        rows = np.frombuffer(table, result.dtype).reshape(size, -1)
        if call.kind in calls.DEALING:
            rows = rows.reshape(size, size, -1)[:, rank]
        if reduces:
            reduction.combine([rows[sender - rank] for sender in range(size)], call.op, result)
        elif call.kind in calls.FROM_ROOT:
            result[...] = rows[call.root - rank]
        else:
            blocks = result.reshape(size, -1)
            blocks[rank:] = rows[: size - rank]
            blocks[:rank] = rows[size - rank :]

    def _copy_directly(self, call: Call, source: Array | None, target: Array | None) -> None:
        """Send each block straight from its sender's array into its receiver's."""
        rank = self.members.rank
        is_sender = calls.gives(call, rank)
        is_receiver = calls.takes(call, rank)
        sends = {}
        receives = {}
        if is_sender:
            outgoing = self._blocks_of(present(source), call.kind in calls.DEALING)
            sends = {peer: [outgoing[peer]] for peer in self._peers if calls.takes(call, peer)}
        if is_receiver:
            incoming = self._blocks_of(present(target), call.kind not in calls.FROM_ROOT)
            receives = {peer: [incoming[peer]] for peer in self._peers if calls.gives(call, peer)}
        self._exchange(call, sends, receives)
        if is_sender and is_receiver:
            incoming[rank][...] = outgoing[rank]

    def _blocks_of(self, array: Array, is_divided: bool) -> Any:
        """Return an array's bytes for each rank: an equal block of them, or else all of them."""
        if is_divided:
            return bytes_of(array).reshape(self.members.size, -1)
        return [bytes_of(array)] * self.members.size

    def _broadcast_in_shares(self, call: Call, data: Array) -> None:
        """Have the root send each byte only once, and the other ranks pass on their shares."""
        receivers = [rank for rank in range(self.members.size) if rank != call.root]
        pieces = np.array_split(data, len(receivers))
        shares = {rank: [piece] for rank, piece in zip(receivers, pieces, strict=True)}
        if self.members.rank == call.root:
            self._exchange(call, shares, {})
        else:
            mine = shares.pop(self.members.rank)
            self._exchange(call, {}, {call.root: mine})
            self._exchange(call, dict.fromkeys(shares, mine), shares)

    def _reduce(self, call: Call, source: Array, target: Array) -> None:
        rank, size, peers = self.members.rank, self.members.size, self._peers
        if not self._scratch.size:
            piece_bytes = min(_PIECE, _SCRATCH // size) // 64 * 64  # in whole cache lines
            self._scratch = np.empty((size, piece_bytes), np.uint8)
        scratch = self._scratch.view(source.dtype)
        share_length = (source.size + size - 1) // size
        piece_length = scratch.shape[1]
        for start in range(0, share_length, piece_length):
            end = min(start + piece_length, share_length)
            offsets = range(0, size * share_length, share_length)
            pieces = [source[offset + start : offset + end] for offset in offsets]
            inputs = list(scratch[:, : pieces[rank].size])
            self._exchange(
                call,
                {peer: [pieces[peer].view(np.uint8)] for peer in peers},
                {peer: [inputs[peer].view(np.uint8)] for peer in peers},
            )
            # This rank's own piece is read where it is, so its row of the scratch space is free.
            result = inputs[rank]
            inputs[rank] = pieces[rank]
            if call.kind == "reduce_scatter":
                reduction.combine(inputs, call.op, target[start:end])
                continue
            receives = {}
            if calls.takes(call, rank):
                result = pieces[rank]
                receives = {peer: [pieces[peer].view(np.uint8)] for peer in peers}
            reduction.combine(inputs, call.op, result)
            sends = {peer: [result.view(np.uint8)] for peer in peers if calls.takes(call, peer)}
            self._exchange(call, sends, receives)

    def _exchange(self, call: Call, sends: BuffersByPeer, receives: BuffersByPeer) -> None:
        """Send and receive all these buffers at once."""
        ranks, connections = self.members.ranks, self._connections
        monitor = self.members.monitor(call)
        if len(connections) < len(self._peers):
            self._connect({*sends, *receives} - connections.keys(), monitor)
        flows = []
        for peer, buffers in sends.items():
            flows.append(Flow(ranks[peer], connections[peer], True, buffers))
        for peer, buffers in receives.items():
            flows.append(Flow(ranks[peer], connections[peer], False, buffers))
        transfer(flows, monitor)

    def _connect(self, peers: Iterable[int], monitor: CallMonitor) -> None:
        # The lower rank of each pair dials. That comes first, as it waits for no rank's script.
        for peer in sorted(peers, reverse=True):
            if peer > self.members.rank:
                self._connections[peer] = self.members.dial(peer, "tcp", monitor, tcp=True)
            else:
                self._connections[peer] = self.members.accept(peer, "tcp", monitor)
