"""The `tcp` backend of an installation without the C kernel. It carries out schedules in Python."""

import functools
import socket
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from oarlock.kernels import calls
from oarlock.kernels.arrays import reduction
from oarlock.kernels.arrays.host import Array, bytes_of, present
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.backends.tcp.algorithms import Place, plan
from oarlock.kernels.backends.tcp.connections import connect, prepare
from oarlock.kernels.backends.tcp.schedule import HEADER, STEP, Action, Schedule
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import CLOSED, Flow, await_any

# Up to this many bytes, a copy behind the header is cheaper than a second send. Unwanted data is
# read in parts of the same size.
_CHEAP_TO_COPY = 64 << 10
_EMPTY = memoryview(b"")

# Looking up a member of an enum takes longer than most steps do.
_CONNECT, _SEND, _RECEIVE, _ANNOUNCE, _HEAR, _WAIT, _STOP, _COPY, _INPUT, _COMBINE, *_ = Action


class PortableTcp(Backend):
    name = "tcp"
    gathers_in_place = True

    def __init__(self, members: Members) -> None:
        super().__init__(members)
        place = Place.among(members)
        self._plan = functools.lru_cache(64)(lambda *call: prepare(members, plan(place, *call)))
        self._connections: dict[int, socket.socket] = {}
        self._scratch = _EMPTY

    def release(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        block = 0
        if call.kind == "scatter":  # Only its root has a source.
            block = present(target).nbytes
        elif call.kind in calls.DEALING:
            block = present(source).nbytes // self.members.size
        elif source is not None:
            block = source.nbytes
        schedule = self._plan(call.kind, call.root, block)
        if len(self._scratch) < schedule.scratch_bytes:
            self._scratch = np.zeros(schedule.scratch_bytes, np.uint8).data
        run = _Run(self.members, self._connections, call)
        return run.carry_out(schedule, [_view(source), _view(target), self._scratch])


def _view(array: Array | None) -> memoryview:
    if array is None:
        return _EMPTY
    return bytes_of(array).data


class _Run:
    """The state of one call."""

    def __init__(self, members: Members, connections: dict[int, socket.socket], call: Call) -> None:
        self._members = members
        self._connections = connections
        self._call = call
        self._signature = call.signature
        self._monitor: CallMonitor = members.monitor(call)
        self._agreed = True
        self._announced: dict[int, int] = {}  # the length in each peer's header
        self._flows: dict[int, Flow] = {}  # the unfinished transfers, by the index of their step

    def carry_out(self, schedule: Schedule, buffers: list[memoryview]) -> bool:
        """Take the steps, and say whether the ranks have agreed."""
        inputs: list[memoryview] = []
        for index, step in enumerate(STEP.iter_unpack(schedule.steps)):
            action, peer, buffer, start, length = step
            span = buffers[buffer][start : start + length]
            if action == _WAIT:
                self._wait_for(range(start, start + length))
            elif action == _CONNECT:
                if peer not in self._connections:
                    self._connections[peer] = connect(self._members, peer, self._monitor)
            elif action == _STOP:
                if not self._agreed:
                    self._wait_for(range(index))
                    return False
            elif action == _INPUT:
                inputs.append(span)
            elif action == _COPY:
                span[:] = inputs.pop()
            elif action == _COMBINE:
                dtype = self._call.dtype
                arrays = [np.frombuffer(each, dtype) for each in inputs]
                reduction.combine(arrays, self._call.op, np.frombuffer(span, dtype))
                inputs.clear()
            else:
                sending = action in (_SEND, _ANNOUNCE)
                parts = self._parts_of(action, peer, span)
                rank = self._members.ranks[peer]
                self._flows[index] = Flow(rank, self._connections[peer], sending, parts)
        return True

    def _parts_of(self, action: int, peer: int, span: memoryview) -> Iterable[Any]:
        """Return the buffers that a transfer sends or fills."""
        if action == _HEAR:
            return self._hear(peer, len(span))
        if action == _RECEIVE and not self._agreed:
            return _room_to_drop(self._announced[peer])
        if action != _ANNOUNCE:
            return [span]
        header = HEADER.pack(self._signature if self._agreed else 0, len(span))
        if len(span) <= _CHEAP_TO_COPY:
            return [header + span]
        return [header, span]

    def _hear(self, peer: int, expected_length: int) -> Iterator[bytearray]:
        header = bytearray(HEADER.size)
        yield header
        signature, self._announced[peer] = HEADER.unpack(header)
        if signature != self._signature:
            self._agreed = False
        elif self._announced[peer] != expected_length:  # No rank that keeps the rules sends this.
            self._monitor.lose(self._members.ranks[peer], CLOSED)

    def _wait_for(self, steps: range) -> None:
        """Move bytes until these steps are done."""
        blocked: dict[tuple[int, bool], Flow] = {}  # by peer and direction
        try:
            while True:
                is_awaited = False
                for index, flow in list(self._flows.items()):
                    if (flow.peer, flow.sending) not in blocked and flow.advance():
                        del self._flows[index]
                    else:
                        blocked.setdefault((flow.peer, flow.sending), flow)
                        is_awaited = is_awaited or index in steps
                if not is_awaited:
                    return
                ready = await_any(list(blocked.values()), self._monitor)
                blocked = {
                    key: flow
                    for key, flow in blocked.items()
                    if flow.connection.fileno() not in ready
                }
        finally:
            self._monitor.finish()


def _room_to_drop(length: int) -> Iterator[memoryview]:
    room = memoryview(bytearray(_CHEAP_TO_COPY))
    for start in range(0, length, len(room)):
        yield room[: length - start]
