"""An attempt's part in watching a framework's calls, on any host. See `launcher/watching/`."""

import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure.mismatch import Mismatch
from oarlock.launcher.failure.outcome import Straggler
from oarlock.launcher.requests import GetWaits, LongWait, Look, Reply, RequestRouter, WantsLook

if TYPE_CHECKING:
    from oarlock.launcher.watching.host import WatchedRanks
    from oarlock.launcher.watching.leader import Leader

_LAST_LOOK = 5.0  # The ranks are stopped after so many seconds, even if the last look is not over.


class Watch:
    """It does nothing, and imports nothing, until a rank has made a group."""

    def __init__(
        self,
        loop: Loop,
        events: EventStream,
        requests: RequestRouter,
        peers: Peers,
        on_long_wait: Callable[[LongWait, Mismatch | None], None],
    ) -> None:
        self._loop = loop
        self._events = events
        self._peers = peers
        self._on_long_wait = on_long_wait
        self._ranks: WatchedRanks | None = None
        self._leader: Leader | None = None
        self._is_closed = peers.round.spec.no_watch
        requests.on_query(Look, self._on_look)
        requests.on_query(GetWaits, self._describe_waits)
        requests.on_command(WantsLook, self._on_wants_look)

    def add(self, rank: int, connection: socket.socket, unread: bytes) -> None:
        """Take the socket on which a rank of this host answers."""
        if self._is_closed:
            connection.close()
            return
        if self._ranks is None:
            from oarlock.launcher.watching.host import WatchedRanks

            host = self._peers.round.position
            on_ending = partial(self._peers.tell_leader, WantsLook(is_urgent=True))
            self._ranks = WatchedRanks(self._loop, host, on_ending)
            self._peers.tell_leader(WantsLook(is_urgent=False))
        self._ranks.add(rank, connection, unread)

    def sees_calls(self, seconds: float) -> bool:
        """Say whether any rank is in a call, or was within so long. Only the leader can tell."""
        if self._leader is None:
            return False
        return bool(self._leader.hangs.waits) or self._leader.hangs.any_moved_within(seconds)

    def mismatch(self) -> Mismatch | None:
        if self._leader is None:
            return None
        return self._leader.current_mismatch()

    def stragglers(self) -> list[Straggler]:
        if self._leader is None:
            return []
        return self._leader.account.stragglers()

    def take_last_look(self, give_up: Callable[[], bool]) -> None:
        """Read the ranks' latest calls before the ranks are stopped."""
        if leader := self._leader:
            leader.read_now()
            self._loop.run_until(lambda: leader.is_settled or give_up(), _LAST_LOOK)

    def close(self) -> None:
        self._is_closed = True
        if self._ranks:
            self._ranks.close()
        if self._leader:
            self._leader.close()

    def _on_wants_look(self, request: WantsLook) -> None:
        if self._is_closed:
            return
        if self._leader is None:
            from oarlock.launcher.watching.leader import Leader

            self._leader = Leader(self._loop, self._events, self._peers, self._on_long_wait)
        if request.is_urgent:
            self._leader.read_now()

    def _on_look(self, look: Look, reply: Reply) -> None:
        if self._ranks:
            self._ranks.look(look, reply)
        else:
            reply(None)

    def _describe_waits(self, _: GetWaits, reply: Reply) -> None:
        if self._leader and not self._is_closed:
            reply(self._leader.describe_waits())
        else:
            reply(None)
