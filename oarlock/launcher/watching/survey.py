"""Puts a look to the agents of all hosts, this one included, and collects their answers."""

import time
from collections.abc import Callable

from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.requests import Look, RequestRouter
from oarlock.launcher.watching.clocks import Clocks
from oarlock.launcher.watching.messages import HostAnswer


class Survey:
    """Each round trip also tells `clocks` something of that host's clock."""

    def __init__(self, requests: RequestRouter, peers: Peers) -> None:
        self.clocks = Clocks()
        self._requests = requests
        self._peers = peers

    def ask(self, look: Look, done: Callable[[list[HostAnswer]], None]) -> None:
        """`done` gets the answers that have come in time."""
        answers: list[HostAnswer] = []
        awaited = {"this host", "other hosts"}
        sent_at = time.time()

        def add(source: str, parts: list[HostAnswer | None]) -> None:
            answers.extend(filter(None, parts))
            awaited.remove(source)
            if not awaited:
                done(answers)

        self._peers.gather(
            look,
            HostAnswer,
            lambda parts: add("other hosts", parts),
            on_each=lambda answer: self.clocks.note(answer, sent_at, time.time()),
        )
        self._requests.submit(look, lambda answer: add("this host", [answer]))
