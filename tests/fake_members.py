"""Stands in for a job, so that threads of one process can be the ranks of the `tcp` backend."""

import itertools
import socket
import time
from types import SimpleNamespace

from harness import PATIENCE

import oarlock


class FakeMembers:
    """One rank's `Members`, which is also the monitor of its calls. `sockets` is by peer."""

    def __init__(self, rank, hosts, sockets, patience=PATIENCE):
        self.name = "fake"
        self.rank = rank
        self.size = sum(map(len, hosts))
        self.ranks = range(self.size)
        self.whole = self
        self.sockets = sockets
        self.by_host = lambda: hosts
        self.directory = SimpleNamespace(
            monitor=self, is_on_this_host=lambda _: False, expect_dials=self._nothing
        )
        self._deadline = time.monotonic() + patience

    def dial(self, peer, *_, **__):
        return self.sockets.pop(peer)

    accept = dial

    def monitor(self, _call):
        return self

    def tick(self, awaited, _drained_at):
        if time.monotonic() >= self._deadline:
            self.lose(awaited(), "did not arrive")

    def lose(self, rank, how):
        raise oarlock.PeerLost(f"rank {rank} {how}")

    def _nothing(self, *_):
        pass

    finish = first_to_give_up = give_up = _nothing


def connected(hosts):
    """Return the members of a group, given each host's ranks. Their sockets buffer very little."""
    size = sum(map(len, hosts))
    everyone = [FakeMembers(rank, hosts, {}) for rank in range(size)]
    for first, second in itertools.combinations(everyone, 2):
        pair = first.sockets[second.rank], second.sockets[first.rank] = socket.socketpair()
        for end in pair:
            end.setblocking(False)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    return everyone
