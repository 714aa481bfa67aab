"""Answers the ranks' questions about PyTorch's store, and loads its server at the first of them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.ranks.connections import RankConnection
from oarlock.launcher.ranks.reports import MakesStore, Question
from oarlock.launcher.round import Round

if TYPE_CHECKING:
    from oarlock.launcher.agent.torch_store.hosting import StoreHost


class TorchStoreService:
    """Each attempt has its own, so no key and no client of one attempt reaches the next."""

    def __init__(
        self, loop: Loop, round: Round, cluster: ClusterClient, say: Callable[[str], None]
    ) -> None:
        self._loop = loop
        self._round = round
        self._cluster = cluster
        self._say = say
        self._host: StoreHost | None = None
        self._rank_0_has_exited = False

    def on_question(self, connection: RankConnection, question: Question) -> None:
        host = self._host or self._start_host()
        if isinstance(question, MakesStore):
            connection.answer_with(host.place(connection, question))
        else:
            host.release_port()
            connection.answer()

    def on_exit(self, rank: int) -> None:
        if self._host:
            self._host.on_exit(rank)
        elif rank == 0:
            self._rank_0_has_exited = True

    def close(self) -> None:
        if self._host:
            self._host.close()

    def _start_host(self) -> "StoreHost":
        from oarlock.launcher.agent.torch_store.hosting import StoreHost

        hub = None
        if self._cluster.spans_hosts:
            hub = self._cluster.hub_address, self._cluster.hub_port
        self._host = StoreHost(self._loop, self._round, hub, self._say)
        if self._rank_0_has_exited:
            self._host.on_exit(0)
        return self._host
