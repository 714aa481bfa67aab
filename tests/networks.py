"""The cluster of namespaces.py, with links that a test can slow down, cut and mend."""

import contextlib

from harness import PATIENCE
from namespaces import ADDRESSES, NODES, Hosts, need

# Each way to cut a link has the command that does so and the one that undoes it. All of them stop
# only what one host sends to another. The other direction still works, but gets no answers.
CUTS = {
    # Packets vanish on their way.
    "lost": (
        "ip neigh replace {address} lladdr 02:00:00:00:00:99 dev eth0",
        "ip neigh del {address} dev eth0",
    ),
    # The sender's kernel refuses them, and says so to a program that connects.
    "unreachable": ("ip route add unreachable {address}", "ip route del unreachable {address}"),
}


class Network(Hosts):
    def slow_down(self, name, rate, queue="100ms"):
        """Limit what a node receives and sends. Packets that overflow the queue are lost."""
        limit = f"root tbf rate {rate} burst 32k latency {queue}"
        self.run("login", f"tc qdisc replace dev {name} {limit}")
        self.run(name, f"tc qdisc replace dev eth0 {limit}")

    def cut(self, sender, receiver, how="lost"):
        self.run(sender, CUTS[how][0].format(address=ADDRESSES[receiver]))

    def mend(self, sender, receiver, how="lost"):
        self.run(sender, CUTS[how][1].format(address=ADDRESSES[receiver]))

    def interrupt(self, sender, receiver, seconds, how="lost", meanwhile="true"):
        """Cut a link for a moment, during which the shell code `meanwhile` runs."""
        cut, mend = (line.format(address=ADDRESSES[receiver]) for line in CUTS[how])
        self.run(sender, f"{cut} && {meanwhile} && sleep {seconds} && {mend}")

    def launch_on(self, nodes, *words):
        """Start a launcher by hand on each of the first so many nodes, and return their `Job`s.

        The first node is the master.
        """
        cluster = f"--master={ADDRESSES['node1']}", f"--nnodes={nodes}"
        return [
            self.launch(name, *cluster, f"--node-rank={node}", *words)
            for node, name in enumerate(NODES[:nodes])
        ]


@contextlib.contextmanager
def opened(sandbox):
    """Make a `Network` for a block, and check afterwards that its jobs left no process."""
    need("ip", "tc", "unshare", "nsenter")
    network = Network(sandbox)
    try:
        network.open()
        yield network
        assert not sandbox.survivors(within=PATIENCE)
    finally:
        network.close()
