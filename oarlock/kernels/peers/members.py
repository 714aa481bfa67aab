"""Which of the job's ranks a group, or one part of its backend, connects."""

import socket
import time
from collections.abc import Sequence
from typing import TypeVar

from oarlock.kernels.calls import Call
from oarlock.kernels.peers.directory import PeerDirectory
from oarlock.kernels.peers.monitor import CallMonitor, Timeout
from oarlock.kernels.peers.transfer import NoRoute

T = TypeVar("T")

EXITING = "exiting"  # A rank gives up this scope when its script has ended.
HAS_ENDED = "has reached the end of its script"
GAVE_UP = "gave up on an earlier call"

# A rank's host may be out of reach for so many seconds, in which it is dialled again and again.
LONGEST_OUTAGE = 5.0
_REDIAL_AFTER = 0.05


class Members:
    """The members of a group in one generation.

    `ranks` holds each member's rank in the job. Everywhere else here, a rank is a position in that
    list. The `name` is the same on all members, and no other group has it.
    """

    def __init__(
        self,
        directory: PeerDirectory,
        name: str,
        ranks: Sequence[int],
        timeout: Timeout,
        whole: "Members | None" = None,
    ) -> None:
        self.directory = directory
        self.name = name
        self.ranks = tuple(ranks)
        self.rank = self.ranks.index(directory.rank)
        self.size = len(self.ranks)
        self.timeout = timeout
        self.steps = 0  # Only a backend that cannot see for itself who is absent counts them.
        self._whole = whole

    @property
    def whole(self) -> "Members":
        """All members of the group, of whom these may be only a part."""
        return self._whole or self

    def part(self, name: str, ranks: Sequence[int]) -> "Members":
        """Return some of the members, for a backend that works in stages."""
        job_ranks = [self.ranks[rank] for rank in ranks]
        return Members(self.directory, f"{self.name}/{name}", job_ranks, self.timeout, self.whole)

    def by_host(self) -> list[list[int]]:
        """Return a list of ranks for each host."""
        hosts: dict[int, list[int]] = {}
        for rank, job_rank in enumerate(self.ranks):
            hosts.setdefault(self.directory.peers[job_rank].host, []).append(rank)
        return list(hosts.values())

    def monitor(self, call: Call) -> CallMonitor:
        """Return a monitor for a collective call on the whole group."""
        whole = self.whole
        peers = self.directory.monitor
        return CallMonitor(peers, call, whole.timeout, (whole.name,), whole.ranks, whole.steps)

    def exchange(self, call: Call, value: T, name: str) -> dict[int, T]:
        """Wait for all members at the store, and return their values by their ranks in the job."""
        title = f"{call} at {call.place}"
        return self.directory.exchange(title, value, self.timeout, name=name, ranks=self.ranks)

    def give_up(self) -> None:
        """Fail the other members' collectives on this group."""
        self.directory.give_up(self.whole.name, GAVE_UP)

    def announce_exit(self) -> None:
        """Tell the other ranks that this rank's script has ended, and will receive nothing more."""
        self.directory.give_up(EXITING, HAS_ENDED)

    def dial(
        self, rank: int, purpose: str, monitor: CallMonitor, *, tcp: bool = False
    ) -> socket.socket:
        """Open a connection to a member, who need not be waiting for it yet."""
        peer = self.ranks[rank]
        give_up_at = time.monotonic() + LONGEST_OUTAGE
        while True:
            try:
                return self.directory.dial(peer, f"{self.name} {purpose}", monitor, tcp=tcp)
            except NoRoute:
                pass
            if time.monotonic() >= give_up_at:
                monitor.lose(peer, "is on a host to which there is no route")
            time.sleep(_REDIAL_AFTER)
            monitor.tick(lambda: [peer])

    def accept(self, rank: int, purpose: str, monitor: CallMonitor) -> socket.socket:
        """Return the connection that a member has dialled, waiting for it if need be."""
        connection = self.directory.accept(self.ranks[rank], f"{self.name} {purpose}", monitor)
        monitor.follow(self.ranks[rank], connection)
        return connection

    def await_dial(self, ranks: Sequence[int], purpose: str, timeout: float) -> bool:
        """Wait until `accept` would not have to wait for one of these members. Say whether so."""
        job_ranks = [self.ranks[rank] for rank in ranks]
        return self.directory.await_dial(job_ranks, f"{self.name} {purpose}", timeout)
