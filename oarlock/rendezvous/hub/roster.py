"""Which hosts a job has, and in which order. Agents are known here by their connections."""

import zlib

from oarlock.env.addresses import is_loopback
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub.messages import HostInfo, JobSettings, RoundHost, RoundHosts
from oarlock.rendezvous.protocol import Refusal


class Roster:
    def __init__(self, settings: JobSettings) -> None:
        self.settings = settings
        self.agents: dict[bytes, HostInfo] = {}  # Those of the last round come first.
        self.waiting: set[bytes] = set()  # These have asked for a place in the next round.
        self.host_count = 0  # This leaves out a remote launcher, which has no ranks.
        self._names_by_node_rank: dict[int, str] = {}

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
            if not host.is_remote_launcher:
                self.host_count += 1
            if host.node_rank is not None:
                self._names_by_node_rank[host.node_rank] = host.name
        self.waiting.add(agent)

    def remove(self, agent: bytes) -> HostInfo:
        host = self.agents.pop(agent)
        self.waiting.discard(agent)
        if not host.is_remote_launcher:
            self.host_count -= 1
        if host.node_rank is not None:
            del self._names_by_node_rank[host.node_rank]
        return host

    def missing_node_ranks(self) -> list[int]:
        """Return the free node ranks, or none if some host here has not said which is its own."""
        taken = set()
        for host in self.agents.values():
            if host.is_remote_launcher:
                continue
            if host.node_rank is not None:
                taken.add(host.node_rank)
            elif host.has_hub:
                taken.add(0)
            else:
                return []
        return [node_rank for node_rank in range(self.settings.most) if node_rank not in taken]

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

    def pack(self, agents: list[bytes]) -> bytes:
        """Describe a round's hosts. Every agent gets this, so it is made once and made small."""
        hosts = [self.agents[agent] for agent in agents]
        # A host that reaches the hub by loopback is the hub's own. The other hosts must reach it
        # at the address that they use for the hub.
        outside_address = ""
        for host in hosts:
            if host.hub_address and not is_loopback(host.hub_address):
                outside_address = host.hub_address
                break
        described = []
        for host in hosts:
            ranks, servers = host.ranks, host.servers
            if outside_address and is_loopback(host.hub_address):
                ranks = [(outside_address, port) for _, port in ranks]
                servers = [(outside_address, port) for _, port in servers]
            described.append(RoundHost(host.name, ranks, servers))
        with_rank_0 = next((host for host in hosts if host.ranks), hosts[0])
        with_server_0 = next((host for host in hosts if host.servers), hosts[0])
        round_hosts = RoundHosts(described, with_rank_0.store_ports, with_server_0.gloo_port)
        return zlib.compress(protocol.encode(round_hosts))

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


def unpack(packed: bytes) -> RoundHosts:
    hosts: RoundHosts = protocol.decode(zlib.decompress(packed), RoundHosts)
    return hosts


def _shown(value: object) -> str:
    if value is None:
        return "not given"
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)
