"""Passes a remotely started agent's events on to its remote launcher."""

from collections.abc import Callable

from oarlock import linux
from oarlock.launcher.cluster.messages import Ask, PeerMessage
from oarlock.launcher.description import Caller
from oarlock.launcher.events import Event, RankExited, RankStarted
from oarlock.launcher.requests import StoreResult

_PIECE = 1 << 20  # A result travels in pieces of this size, so that heartbeats get a turn.


class EventForwarder:
    """This subscriber forwards each rank's start and exit, and a spawned rank's result."""

    def __init__(self, tell_launcher: Callable[[PeerMessage], None], caller: Caller | None) -> None:
        self._tell_launcher = tell_launcher
        self._result_files = {}
        if caller:
            self._result_files = caller.result_files

    def __call__(self, event: Event) -> None:
        if event.is_remote:  # The remote launcher has gone, and this agent has become the leader.
            return
        change = event.change
        # The caller reads a rank's result when it hears of the rank's exit, so that goes first.
        if isinstance(change, RankExited) and change.rank in self._result_files:
            self._send_result(change.rank)
        if isinstance(change, RankStarted | RankExited):
            self._tell_launcher(event)

    def _send_result(self, rank: int) -> None:
        offset = 0
        with open(linux.reopen(self._result_files[rank]), "rb") as file:
            while piece := file.read(_PIECE):
                self._tell_launcher(Ask(None, StoreResult(rank, offset, piece)))
                offset += len(piece)
