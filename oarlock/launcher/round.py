"""Which hosts take part in an attempt. A job on one host has rounds too, each of that one host."""

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.env.plan import RankPlan, plan
from oarlock.env.ports import Ports
from oarlock.env.spec import Member, Spec


class Round(NamedTuple):
    number: int  # This is also the attempt's number, counting from 0.
    restarts_used: int
    spec: Spec  # This has what the hosts have settled between them, such as the master's address.
    hosts: Sequence[Member]  # A remote launcher is the first of them, and has no ranks.
    ports: Ports
    position: int = 0  # This is the index of this agent's own host.

    def plan(self) -> list[RankPlan]:
        """Work out this host's ranks and their variables."""
        if not self.hosts[self.position].size:
            return []
        with_ranks = [host for host in self.hosts if host.size]
        node_rank = self.position - (len(self.hosts) - len(with_ranks))
        return plan(self.spec, with_ranks, self.ports, self.number, node_rank)

    def has_same_hosts(self, other: "Round") -> bool:
        return self.hosts == other.hosts and self.ports == other.ports
