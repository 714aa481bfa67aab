"""Keeps a rank from exiting while its host still holds messages for which the receiver has no room.

A send returns once the kernel has the bytes, which may be megabytes. After the sender's exit, the
kernel throws them away if the receiver reads nothing for a few minutes.
"""

import atexit
import contextlib
import os
import socket
import time
import weakref
from typing import NamedTuple

from oarlock import interrupts
from oarlock.errors import Error
from oarlock.kernels import work_queue
from oarlock.kernels.calls import Call, Site
from oarlock.kernels.peers.members import EXITING, HAS_ENDED, Members
from oarlock.kernels.peers.monitor import IGNORE_EXITS, CallMonitor, PeerMonitor, Timeout
from oarlock.kernels.peers.transfer import TICK
from oarlock.linux import tcp


class _Outlet(NamedTuple):
    """A connection for messages to another host. It may outlast its group."""

    connection: socket.socket
    group: weakref.ref[Members]
    peers: PeerMonitor
    timeout: Timeout
    first_site: Site
    receiver: int

    @property
    def has_unsent(self) -> bool:
        info = tcp.info_of(self.connection)
        return info.has_unsent and info.state == tcp.ESTABLISHED


_outlets: dict[_Outlet, None] = {}  # This is a set.


def await_at_exit(members: Members, call: Call, connection: socket.socket) -> None:
    """Take note of the connection that a first send has opened."""
    if not tcp.is_tcp(connection):
        return
    for outlet in list(_outlets):
        if outlet.group() is None and not outlet.has_unsent:
            _outlets.pop(outlet, None)
    peers = members.directory.monitor
    receiver = members.ranks[call.root]
    outlet = _Outlet(connection, weakref.ref(members), peers, members.timeout, call.site, receiver)
    _outlets[outlet] = None


def forget(members: Members) -> None:
    """Give up on the messages of a group's generation, which has ended."""
    for outlet in list(_outlets):
        if outlet.group() in (members, None):
            _outlets.pop(outlet, None)


@atexit.register
def _await_all() -> None:
    if not _outlets or not work_queue.finish():
        return
    with contextlib.suppress(KeyboardInterrupt), interrupts.deferred:
        for outlet in list(_outlets):
            with contextlib.suppress(Error):  # The receiver's error will say what is missing.
                _await_room(outlet)


def _await_room(outlet: _Outlet) -> None:
    if not outlet.has_unsent:
        return
    # Two ranks that each hold a message which the other never receives must not wait for ever.
    outlet.peers.give_up(EXITING, HAS_ENDED)
    call = Call("send", outlet.first_site, root=outlet.receiver)
    monitor = CallMonitor(outlet.peers, call, outlet.timeout, [EXITING])
    try:
        while outlet.has_unsent and not outlet.peers.exits_of([outlet.receiver], [EXITING]):
            monitor.tick(lambda: [outlet.receiver], IGNORE_EXITS)
            time.sleep(TICK)
    finally:
        monitor.finish()


os.register_at_fork(after_in_child=_outlets.clear)
