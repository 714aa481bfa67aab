"""Finds out whether more may still come from a rank of another host.

Word of an exit comes by way of the store, and can overtake the rank's last bytes by any length of
time. Its host goes on sending those, and then closes the connection. So that is what to wait for.
"""

import contextlib
import os
import socket
import time
from typing import NamedTuple

from oarlock import interrupts
from oarlock.linux import tcp

# A connection that carries nothing for so many seconds after its rank's exit never will. Either
# the link is cut and there is no agent to say so, or another process has kept the connection open.
_LONGEST_SILENCE = 60.0
# Without an agent, a link counts as cut after so many seconds without an answer. An agent can tell
# sooner, because it probes the link; see launcher/agent/link_watch.py.
_CUT_AFTER = 20
_FEWEST_TRIES = 3  # A receiver that has no room can also cost a packet or two.


class _Handle(NamedTuple):
    """Names a socket without keeping it open. The C kernel holds only the descriptor."""

    descriptor: int
    inode: int

    def is_open(self) -> bool:
        try:
            return os.fstat(self.descriptor).st_ino == self.inode
        except OSError:
            return False

    @interrupts.defer  # An alarm's TimeoutError would otherwise pass for a failure of the socket.
    def info(self) -> tcp.TcpInfo | None:
        if self.is_open():
            with contextlib.suppress(OSError), tcp.copy_of(self.descriptor) as connection:
                return tcp.info_of(connection)
        return None


_inodes: dict[int, int] = {}  # for all streams of this process, by descriptor


class Streams:
    """One generation's TCP connections, each by the other rank and by the scope that it serves."""

    def __init__(self, looks_for_cuts: bool = False) -> None:
        self._looks_for_cuts = looks_for_cuts
        self._handles: dict[tuple[int, str], set[_Handle]] = {}
        self._ended_at: dict[tuple[int, str], float] = {}

    def add(self, rank: int, scope: str, connection: socket.socket) -> None:
        if not tcp.is_tcp(connection):
            return
        handle = _Handle(connection.fileno(), os.fstat(connection.fileno()).st_ino)
        handles = self._handles.setdefault((rank, scope), set())
        if handle in handles:  # Every transfer names its connections again.
            return
        handles.add(handle)
        _inodes[handle.descriptor] = handle.inode
        if self._looks_for_cuts:  # A rank that only waits would otherwise ask for no answer.
            with interrupts.deferred:
                tcp.keep_asking(connection)

    def is_cut(self, rank: int, scope: str) -> bool:
        """Say whether a rank's host has stopped answering, if no agent looks out for that."""
        if not self._looks_for_cuts:
            return False
        infos = [handle.info() for handle in self._handles.get((rank, scope), set()).copy()]
        return any(info and _is_unanswered(info) for info in infos)

    def ended_at(self, rank: int, scope: str, exited_at: float) -> float | None:
        """Return since when all of an exited rank's bytes are on this host, if they are."""
        key = rank, scope
        if key not in self._handles:
            return exited_at
        if key not in self._ended_at:
            if any(_may_bring_more(handle, exited_at) for handle in self._handles[key].copy()):
                return None
            self._ended_at[key] = time.monotonic()
        return self._ended_at[key]


def _is_unanswered(info: tcp.TcpInfo) -> bool:
    if info.state == tcp.SYN_SENT:  # It has been silent for ever, and the kernel will give up.
        return False
    return max(info.retransmissions, info.probes) >= _FEWEST_TRIES and info.silent_for > _CUT_AFTER


def _may_bring_more(handle: _Handle, exited_at: float) -> bool:
    info = handle.info()
    if info is None:
        return False
    silent_for = min(info.silent_for, time.monotonic() - exited_at)
    return info.state in (tcp.ESTABLISHED, tcp.SYN_SENT) and silent_for < _LONGEST_SILENCE


def _let_go_in_child() -> None:
    """A forked child that outlived its rank would keep the rank's connections from ending."""
    for descriptor, inode in _inodes.items():
        if _Handle(descriptor, inode).is_open():
            # The number stays taken, because the child's copy of the owner will close it.
            with contextlib.suppress(OSError), open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _inodes.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
