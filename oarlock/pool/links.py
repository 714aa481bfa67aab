"""What a pool's caller knows of one rank, and of one reply."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock import interrupts
from oarlock.launcher.spawn import pickling
from oarlock.launcher.spawn.job import unreadable_result
from oarlock.pool import messages
from oarlock.pool.connection import Connection


class Link:
    """One process of one rank. Its replacement gets a new link."""

    def __init__(
        self, rank: int, calls: Connection, control: Connection, place: messages.Ready
    ) -> None:
        self.rank = rank
        self.calls = calls
        self.control = control
        self.place = place
        self.is_new = True  # It has run none of the user's calls.
        self.is_leaving = False
        self.is_lost = False
        self.was_stuck = False  # The caller has had it killed, after a second interrupt.
        self.owes_reply = False  # It has been sent a call.
        self.kept: messages.Kept | None = None
        self.located: messages.Located | None = None
        self.owes_location = False  # It has been sent Locate.

    @property
    def state(self) -> str:
        if self.is_lost:
            return "lost"
        if self.owes_reply:
            return "running"
        return "idle"

    def hang_up(self) -> None:
        self.calls.hang_up()
        self.control.hang_up()


class Reply(NamedTuple):
    """What a rank has answered to a call."""

    rank: int
    message: messages.Returned | messages.Failed
    frames: list[bytearray]
    is_before_loss: bool  # No rank was known to be lost when it came.

    @property
    def is_out_of_step(self) -> bool:
        """Whether the rank has left the call before its end."""
        return isinstance(self.message, messages.Failed) and self.message.kind != "result"

    def value(self, classes: Sequence[type]) -> Any:
        """Unpickle what the rank has returned."""
        try:
            if not classes:  # This is the same, but quicker.
                return pickle.loads(self.frames[0], buffers=self.frames[1:])
            return pickling.receive(io.BytesIO(self.frames[0]), classes, self.frames[1:])
        except Exception as error:
            if interrupts.is_interrupt(error):
                raise
            raise unreadable_result(self.rank, error) from error
