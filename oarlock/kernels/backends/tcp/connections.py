"""Opens the connections that the `tcp` backend's collectives use."""

import contextlib
import socket

from oarlock import interrupts
from oarlock.kernels.backends.tcp.schedule import STEP, Action, Schedule
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor


def prepare(members: Members, schedule: Schedule) -> Schedule:
    """Have the addresses that a new schedule needs looked up together, and return it."""
    steps = STEP.iter_unpack(schedule.steps)
    peers = [step[1] for step in steps if step[0] == Action.CONNECT and step[1] > members.rank]
    members.directory.expect_dials([members.ranks[peer] for peer in peers])
    return schedule


@interrupts.defer
def connect(members: Members, peer: int, monitor: CallMonitor) -> socket.socket:
    """Return a connection to a member. Both call this, and the lower rank dials."""
    if peer > members.rank:
        connection = members.dial(peer, "tcp", monitor, tcp=True)
    else:
        connection = members.accept(peer, "tcp", monitor)
    if members.directory.is_on_this_host(members.ranks[peer]):
        # Nothing is congested inside a host. The system's choice may be BBR, whose pacing makes
        # large calls a tenth slower there. Some sandboxes let nobody choose.
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return connection
