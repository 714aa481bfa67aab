"""The socket of a rank that offers to survive its attempt, and the messages on it.

The rank's end is in `recovery/survivor.py`. The socket stays open from one attempt to the next:

    rank                        agent
    Offers          ──▶
    LongStep        ──▶                     whenever a step has taken longer than any before
    Interrupted     ──▶                     only if a collective fails before the agent has spoken
                    ◀──  AttemptEnding
    Ready           ──▶
                    ◀──  NextAttempt        or the agent closes the socket, if the rank is not kept
    Met             ──▶
    Resumed         ──▶
    Leaves          ──▶
"""

import contextlib
import socket
from collections.abc import Callable
from typing import NamedTuple

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.failure.raised import Raised
from oarlock.launcher.requests import Resumed
from oarlock.rendezvous import protocol

_TIME_TO_SEND = 5.0  # Messages fit in the socket's buffer, unless a rank's variables are huge.


class Offers(NamedTuple):
    shares_state: bool


class LongStep(NamedTuple):
    """The rank may need this long to notice that its attempt is ending."""

    seconds: float


class Interrupted(NamedTuple):
    """A collective has failed, so the rank is a victim and the attempt must end."""

    raised: Raised


class Ready(NamedTuple):
    """The rank has left its groups, and waits for the next attempt."""

    step: int | None  # None says that it has no state to give.
    refusal: str  # This says why all ranks must restart, if they must.


class Met(NamedTuple):
    """All ranks have reached `recover`, so this one no longer waits for any to start."""


class Leaves(NamedTuple):
    """The rank takes its offer back."""

    by_error: bool


class AttemptEnding(NamedTuple):
    reason: str


class NextAttempt(NamedTuple):
    variables: dict[str, str | None]  # These have changed. None stands for one that is now unset.


FromRank = Offers | LongStep | Interrupted | Ready | Met | Resumed | Leaves
FromAgent = AttemptEnding | NextAttempt


class OfferSocket:
    """The agent's end. Each attempt that has the rank sets `on_message`."""

    def __init__(self, loop: Loop, connection: socket.socket) -> None:
        self.on_message: Callable[[FromRank], None] = lambda message: None
        self.is_open = True
        self._loop = loop
        self._socket = connection
        self._reader = protocol.FrameReader(FromRank)
        loop.watch(connection.fileno(), self.read)

    def send(self, message: FromAgent) -> None:
        with contextlib.suppress(OSError):  # The rank's exit will show that it has gone.
            self._socket.settimeout(_TIME_TO_SEND)
            try:
                self._socket.sendall(protocol.frame(message))
            finally:
                self._socket.setblocking(False)

    def read(self) -> None:
        """Handle all that the rank has sent so far."""
        while self.is_open:
            try:
                data = self._socket.recv(1 << 16)
                messages = self._reader.feed(data)
            except BlockingIOError:
                return
            except (OSError, protocol.Refusal):  # The rank may run another release of oarlock.
                data, messages = b"", []
            if not data:
                self.close()
            for message in messages:
                self.on_message(message)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.unwatch(self._socket.fileno())
            self._socket.close()
