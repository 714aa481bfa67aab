"""Which of the job's ranks a backend connects."""

import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oarlock.kernels.calls import Call
from oarlock.kernels.peers.monitor import CallMonitor

if TYPE_CHECKING:
    from oarlock.kernels.peers.directory import PeerDirectory

EXITING = "exiting"  # the scope that a rank gives up when its script has ended


class Members:
    """`members` are ranks of the job. Everything else counts by position among them."""

    def __init__(
        self,
        mesh: "PeerDirectory",
        name: str,
        members: Sequence[int],
        whole: "Members | None" = None,
    ) -> None:
        self.mesh = mesh
        self.name = name  # the same on all members, and no other team's
        self.members = tuple(members)
        self.rank = self.members.index(mesh.rank)
        self.size = len(self.members)
        self.steps = 0  # counted by a backend that cannot see for itself who is absent
        self._whole = whole

    @property
    def whole(self) -> "Members":
        """The group's own team, of which this one may be a part."""
        return self._whole or self

    def part(self, name: str, ranks: Sequence[int]) -> "Members":
        members = [self.members[rank] for rank in ranks]
        return Members(self.mesh, f"{self.name}/{name}", members, self.whole)

    def by_host(self) -> list[list[int]]:
        hosts: dict[str, list[int]] = {}
        for rank, member in enumerate(self.members):
            hosts.setdefault(self.mesh.cards[member].host, []).append(rank)
        return list(hosts.values())

    def vigil(self, call: Call) -> CallMonitor:
        whole = self.whole
        return CallMonitor(self.mesh.watch, call, whole.name, whole.members, whole.steps)

    def give_up(self) -> None:
        self.mesh.give_up(self.whole.name, "gave up on an earlier call")

    def announce_exit(self) -> None:
        self.mesh.give_up(EXITING, "has reached the end of its script")

    def dial(
        self, rank: int, purpose: str, vigil: CallMonitor, *, tcp: bool = False
    ) -> socket.socket:
        """A new connection. That rank need not be waiting for it yet."""
        return self.mesh.dial(self.members[rank], f"{self.name} {purpose}", vigil, tcp=tcp)

    def answer(self, rank: int, purpose: str, vigil: CallMonitor) -> socket.socket:
        """The connection that a rank has dialled, or will."""
        return self.mesh.answer(self.members[rank], f"{self.name} {purpose}", vigil)
