"""The hub's socket. Each agent of a job on several hosts holds one connection to it."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from oarlock.rendezvous import protocol, serving
from oarlock.rendezvous.hub import messages
from oarlock.rendezvous.hub.messages import FromHub, JobSettings, ToHub
from oarlock.rendezvous.hub.state import HubState
from oarlock.rendezvous.keys import Keys
from oarlock.rendezvous.links import Listener
from oarlock.rendezvous.sockets import LARGEST_PIECE, in_pieces, is_readable


class Hub:
    """Its owner calls `serve` whenever one of `descriptors` is readable.

    The owner also lends it `after`, to set a timer, and `say`, to print a warning. The constructor
    raises OSError if it cannot listen on the address.
    """

    def __init__(
        self,
        address: str,
        keys: Keys,
        after: Callable[[float, Callable[[], None]], None],
        say: Callable[[str], None],
        settings: JobSettings | None = None,
    ) -> None:
        self._listener = Listener(LARGEST_PIECE, heartbeats=True)
        try:
            self.address = self._listener.listen(address, keys)
        except OSError:
            self._listener.close()
            raise
        self.port = int(self.address.rpartition(":")[2])
        self.descriptors = [socket.fileno() for socket in self._listener.sockets]
        self._state = HubState(self._send, time.monotonic, settings)
        self._after = after
        self._say = say
        self._timer_due = 0.0
        self._warned_of_token = False

    @property
    def is_empty(self) -> bool:
        return not self._state.agents

    @property
    def is_sending(self) -> bool:
        return self._listener.is_sending

    def serve(self) -> None:
        listener = self._listener
        while not listener.socket.closed:
            # A lost agent's last messages are read before it counts as lost.
            lost = []
            if listener.until_probe() == 0:
                lost = listener.absent(self._state.agents)
            serving.serve(listener.socket, ToHub, self._handle, self._refuse, joins=True)
            for agent in lost:
                self._state.handle(agent, messages.Leave("has died, or cannot be reached"))
            self._serve_again_in(self._state.send_news_if_due())
            self._serve_again_in(self._state.consider_next_round())
            self._serve_again_in(listener.until_probe())
            if listener.rejected_handshakes and not self._warned_of_token:
                self._warned_of_token = True
                self._say("refused a connection that lacks the job's token")
            # Sending can swallow the descriptor's signal that more has come, so look once more.
            if not is_readable(listener.socket):
                return

    def close(self) -> None:
        self._listener.close(linger=1)

    def _handle(self, agent: bytes, message: ToHub, frames: Sequence[Any]) -> None:
        self._state.handle(agent, message)

    def _refuse(self, agent: bytes, reason: str) -> None:
        self._send([agent], messages.Refused(reason))

    def _send(self, agents: Iterable[bytes], message: FromHub) -> None:
        frames = in_pieces(protocol.encode(message, compact=True))
        for agent in agents:
            self._listener.send(agent, frames)

    def _serve_again_in(self, seconds: float | None) -> None:
        """Set a timer, unless one that comes soon enough is already set."""
        if seconds is None:
            return
        now = time.monotonic()
        if not now < self._timer_due <= now + seconds + 0.001:
            self._timer_due = now + seconds
            self._after(seconds, self.serve)
