"""The `tcp` backend. The C kernel carries out the schedules, and asks for what it lacks."""

from typing import Any

from oarlock import interrupts
from oarlock.kernels.backends import _native
from oarlock.kernels.backends.port import PortBackend, call_of
from oarlock.kernels.backends.tcp.algorithms import Place, plan
from oarlock.kernels.backends.tcp.connections import connect, prepare
from oarlock.kernels.backends.tcp.schedule import Schedule
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import check_connection


class CompiledTcp(PortBackend):
    name = "tcp"
    _port: _native.SocketPort

    def __init__(self, members: Members, inside: _native.Port | None = None) -> None:
        super().__init__(members)
        self._place = Place.among(members)
        self._port = _native.SocketPort(members.rank, members.size, self, inside)

    def on_new_call(
        self, kind: str, subject: Any, op: int, root: int, block: int
    ) -> tuple[int, int, bytes]:
        schedule = prepare(self.members, self._plan(kind, root, block))
        return call_of(kind, subject, op, root).signature, *schedule

    def on_new_peer(self, kind: str, subject: Any, op: int, root: int, peer: int) -> None:
        monitor = self._monitor_for(call_of(kind, subject, op, root))
        connection = connect(self.members, peer, monitor)
        with interrupts.deferred:
            self._port.attach(peer, connection.detach())

    def _plan(self, kind: str, root: int, block: int) -> Schedule:
        return plan(self._place, kind, root, block)

    def _extra_of(self, call: Call) -> int:
        return call.signature  # The port keeps this with the schedule, so it must be in the key.

    def _monitor_for(self, call: Call) -> CallMonitor:
        self.members.steps = self._port.steps  # The shortcuts run no Python that could count them.
        return self.members.monitor(call)

    def _tick(self, monitor: CallMonitor) -> None:
        port = self._port
        monitor.tick(self._absent, port.drained_at)
        peer = self.members.ranks[port.broken_peer]
        check_connection(peer, port.broken_at, port.drained_at, monitor)
