"""Carries MPI's fences between hosts. A fence is a barrier in which each host shares some bytes.

Each host sends one message to the leader when its own ranks have all arrived, and the leader sends
one message back for all hosts. On a single host, the agent is its own leader.
"""

import bisect
import itertools
import zlib
from collections.abc import Callable, Sequence

from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.requests import FencePassed, FenceReached
from oarlock.rendezvous.protocol import MAX_MESSAGE

OnPassed = Callable[[bytes], None]  # This gets all hosts' bytes, joined.

_MOST_BYTES = MAX_MESSAGE - (64 << 10)


class Fences:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._attempt = peers.round.number
        self._sizes = [host.nprocs for host in peers.round.hosts if host.size]
        self._ends = list(itertools.accumulate(self._sizes))
        self._waiting: dict[str, OnPassed] = {}
        self._arrivals: dict[str, list[bytes]] = {}  # Only the leader has these.

    def enter(self, name: str, ranks: Sequence[int], data: bytes, then: OnPassed) -> None:
        """Arrive for this host's part of `ranks`. If those are empty, all ranks take part."""
        hosts = len([size for size in self._sizes if size])
        if ranks:
            hosts = len({bisect.bisect_right(self._ends, rank) for rank in ranks})
            name += f" {sorted(ranks)}"
        self._waiting[name] = then
        self._peers.tell_leader(FenceReached(self._attempt, name, hosts, data))

    def on_reached(self, reached: FenceReached) -> None:
        arrivals = self._arrivals.setdefault(reached.name, [])
        arrivals.append(reached.data)
        if len(arrivals) < reached.hosts:
            return
        del self._arrivals[reached.name]
        # Addresses are much alike, and every host gets all of them.
        data = zlib.compress(b"".join(arrivals), 1)
        if len(data) > _MOST_BYTES:
            summary = "MPI's ranks have more than 16 MiB of addresses to exchange; use its mpirun"
            self._peers.job_failure = Failure("start", summary, 2)
            return
        self._peers.tell_all(FencePassed(self._attempt, reached.name, data))

    def on_passed(self, passed: FencePassed) -> None:
        if then := self._waiting.pop(passed.name, None):
            then(zlib.decompress(passed.data))
