"""Which hosts a job has, and in which order. Agents are known here by their connections."""

import zlib
from collections.abc import Sequence

from oarlock.env.addresses import is_loopback
from oarlock.env.plan import LONGEST_VARIABLE
from oarlock.env.values import join_endpoint
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub.messages import HostInfo, JobSettings, RoundHosts
from oarlock.rendezvous.protocol import Refusal


class Roster:
    def __init__(self, settings: JobSettings) -> None:
        self.settings = settings
        self.agents: dict[bytes, HostInfo] = {}  # Those of the last round come first.
        self.waiting: set[bytes] = set()  # These have asked for a place in the next round.
        self.host_count = 0  # This leaves out a remote launcher, which has no ranks.
        self._names_by_node_rank: dict[int, str] = {}
        self._is_taken = bytearray(settings.most)  # A node rank's byte is 1 while a host has it.
        self._flexible_hosts = 0  # These have not said which node rank is theirs.
        self._flexible_masters = 0  # Nor have these, but a host with the hub will be node 0.

    @property
    def is_elastic(self) -> bool:
        return self.settings.least < self.settings.most

    def admit(self, agent: bytes, settings: JobSettings, host: HostInfo) -> None:
        """Let an agent wait for the next round, or raise Refusal with the reason why not."""
        if agent not in self.agents:
            if host.accepts_any_place and host.node_rank in self._names_by_node_rank:
                host = host._replace(node_rank=None)
            self._check_newcomer(settings, host)
            self.agents[agent] = host
            self._count(host, 1)
            if host.node_rank is not None:
                self._names_by_node_rank[host.node_rank] = host.name
        self.waiting.add(agent)

    def remove(self, agent: bytes) -> HostInfo:
        host = self.agents.pop(agent)
        self.waiting.discard(agent)
        self._count(host, -1)
        if host.node_rank is not None:
            del self._names_by_node_rank[host.node_rank]
        return host

    def missing_node_ranks(self, most: int) -> list[int]:
        """Return the first free node ranks, or none if some host has not said which is its own."""
        if self._flexible_hosts:
            return []
        missing: list[int] = []
        node_rank = self._is_taken.find(0, 1 if self._flexible_masters else 0)
        while node_rank >= 0 and len(missing) < most:
            missing.append(node_rank)
            node_rank = self._is_taken.find(0, node_rank + 1)
        return missing

    def assign_node_ranks(self, is_first_round: bool) -> list[bytes]:
        """Choose the agents of the next round, in order. A remote launcher comes before them all.

        In later rounds of an elastic job, the survivors keep their order and newcomers follow.
        """
        launchers = [agent for agent, host in self.agents.items() if host.is_remote_launcher]
        hosts = [agent for agent, host in self.agents.items() if not host.is_remote_launcher]
        if is_first_round:
            hosts.sort(key=lambda agent: not self.agents[agent].has_hub)
        if is_first_round or not self.is_elastic:
            hosts = self._in_requested_order(hosts)
        chosen = launchers + hosts[: self.settings.most]
        self.agents = {agent: self.agents[agent] for agent in [*chosen, *self.agents]}
        self.waiting.difference_update(chosen)
        return chosen

    def as_others_reach(self, agents: list[bytes]) -> dict[bytes, HostInfo]:
        """Describe a round's hosts, with endpoints that all of them can use."""
        hosts = {agent: self.agents[agent] for agent in agents}
        # A host that reaches the hub by loopback is the hub's own. The other hosts must reach it
        # at the address that they use for the hub.
        hub_addresses = dict.fromkeys(host.hub_address for host in hosts.values())
        inside = {address for address in hub_addresses if address and is_loopback(address)}
        outside = [address for address in hub_addresses if address and address not in inside]
        for agent, host in hosts.items():
            if outside and host.hub_address in inside:
                hosts[agent] = host._replace(
                    ranks=[(outside[0], port) for _, port in host.ranks],
                    servers=[(outside[0], port) for _, port in host.servers],
                )
        return hosts

    def _count(self, host: HostInfo, change: int) -> None:
        """Count a host that has come, with a `change` of 1, or one that has gone, with -1."""
        if host.is_remote_launcher:
            return
        self.host_count += change
        if host.node_rank is None and host.has_hub:
            self._flexible_masters += change
        elif host.node_rank is None:
            self._flexible_hosts += change
        elif host.node_rank < self.settings.most:
            self._is_taken[host.node_rank] += change

    def _check_newcomer(self, settings: JobSettings, host: HostInfo) -> None:
        for name, ours in self.settings.options.items():
            theirs = settings.options.get(name)
            if theirs != ours:
                raise Refusal(
                    f"{name} is {_shown(theirs)} here, and {_shown(ours)} in the job that is "
                    "there; make them agree, or give another job its own --master port"
                )
        if host.node_rank in self._names_by_node_rank:
            raise Refusal(
                f"{self._names_by_node_rank[host.node_rank]} is node {host.node_rank} already; "
                "give each host its own --node-rank"
            )
        if self.host_count >= self.settings.most and not self.is_elastic and not host.has_hub:
            raise Refusal(f"the job has its {self.host_count} hosts already; is this another?")

    def _in_requested_order(self, agents: list[bytes]) -> list[bytes]:
        """Put each agent at the node rank that it asked for, and fill the gaps with the others."""
        requested = {self.agents[agent].node_rank: agent for agent in agents}
        flexible = (agent for agent in agents if self.agents[agent].node_rank is None)
        ordered = []
        for node_rank in range(self.settings.most):
            agent = requested.get(node_rank) or next(flexible, None)
            if agent is not None:
                ordered.append(agent)
        return ordered


def pack(hosts: Sequence[HostInfo]) -> bytes:
    """Describe a round's hosts. Every agent gets this, so it is made once and made small."""
    ranks = [host.ranks for host in hosts]
    listed = ",".join(join_endpoint(*endpoint) for host in hosts for endpoint in host.ranks)
    if len(listed) >= LONGEST_VARIABLE:
        ranks = []
    with_rank_0 = next((host for host in hosts if host.ranks), hosts[0])
    with_server_0 = next((host for host in hosts if host.servers), hosts[0])
    round_hosts = RoundHosts(
        [host.name for host in hosts],
        [host.address for host in hosts],
        [len(host.ranks) for host in hosts],
        ranks,
        {position: host.servers for position, host in enumerate(hosts) if host.servers},
        with_rank_0.store_ports,
        with_server_0.gloo_port,
    )
    return zlib.compress(protocol.encode(round_hosts))


def unpack(packed: bytes) -> RoundHosts:
    hosts: RoundHosts = protocol.decode(zlib.decompress(packed), RoundHosts)
    return hosts


def _shown(value: object) -> str:
    if value is None:
        return "not given"
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)
