"""Passes a remotely started agent's events on to its remote launcher."""

import time
from collections.abc import Callable

from oarlock import linux
from oarlock.launcher import events
from oarlock.launcher.agent.recording import MOST_WAITING_OUTPUT
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.messages import Ask, Events, PeerMessage
from oarlock.launcher.description import Caller
from oarlock.launcher.events import Event
from oarlock.launcher.requests import StoreResult
from oarlock.records.output import Backlog, Position

_PIECE = 1 << 20  # Results and output travel in pieces of this size, so that heartbeats get a turn.
_INTERVAL = 0.2  # Output is collected for so many seconds before it is sent.


class EventForwarder:
    """This subscriber forwards what concerns this host's ranks, and a spawned rank's result.

    The next piece of output is sent only when the launcher has taken the last. Until then it waits
    here, where it is cut if there is too much, so a slow link never holds up a rank.
    """

    def __init__(
        self,
        loop: Loop,
        tell_launcher: Callable[[PeerMessage], None],
        caller: Caller | None,
    ) -> None:
        self._loop = loop
        self._tell_launcher = tell_launcher
        self._result_files = {}
        if caller:
            self._result_files = caller.result_files
        self._host = ""
        self._output = Backlog(MOST_WAITING_OUTPUT)
        self._sent = Position()
        self._is_in_attempt = False  # The hub forwards nothing between two attempts.
        self._is_sending = False

    def __call__(self, event: Event) -> None:
        if event.is_remote:  # The remote launcher has gone, and this agent has become the leader.
            return
        match event.change:
            case events.JobStarted(host=host):
                self._host = host
            case events.AttemptStarted():
                self._is_in_attempt = True
                self._is_sending = False
            case events.RankOutput(rank, data):
                self._output.add(event.time, rank, data)
                self._send_soon()
            case events.RanksClosed():
                while self._output:
                    self._send_piece(wants_receipt=False)
                self._is_in_attempt = False
            case events.RankExited(rank=rank):
                # The caller reads a rank's result when it hears of its exit, so that goes first.
                if rank in self._result_files:
                    self._send_result(rank)
                self._send([event])
            case events.RankStarted() | events.UsageMeasured():
                self._send([event])
            case events.Notice(text, is_job_wide=False):
                self._send([event._replace(change=events.Notice(f"on {self._host}: {text}"))])

    def on_receipt(self, _: object) -> None:
        self._is_sending = False
        if self._output.size >= _PIECE:
            self._is_sending = True
            self._send_piece()
        elif self._output:
            self._send_soon()

    def _send_soon(self) -> None:
        if not self._is_sending:
            self._is_sending = True
            self._loop.after(_INTERVAL, self._send_piece)

    def _send_piece(self, wants_receipt: bool = True) -> None:
        if not self._is_in_attempt or not self._output:
            self._is_sending = False
            return
        piece = [
            Event(chunk.time, events.RankOutput(chunk.rank, chunk.data, bytes_cut))
            for chunk, bytes_cut in self._sent.advance(self._output.take(_PIECE))
        ]
        self._send(piece, wants_receipt)

    def _send(self, piece: list[Event], wants_receipt: bool = False) -> None:
        self._tell_launcher(Events(piece, time.time(), wants_receipt))

    def _send_result(self, rank: int) -> None:
        offset = 0
        with open(linux.reopen(self._result_files[rank]), "rb") as file:
            while piece := file.read(_PIECE):
                self._tell_launcher(Ask(None, StoreResult(rank, offset, piece)))
                offset += len(piece)
