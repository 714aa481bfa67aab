"""Keeps the messages from one rank that have arrived before their recvs.

Several recvs from a rank may wait at once, each on its own thread. One of them, the reader, takes
messages from the transport and stores those that are for the others. When it has got its own, the
recv that has waited longest becomes the reader.
"""

import collections
import contextlib
import queue
import threading
from typing import Any, NamedTuple

from oarlock.kernels.backends.transport import Header


class Envelope(NamedTuple):
    context: int
    tag: int


class Message(NamedTuple):
    header: Header
    data: Any  # This is None if the message was thrown away.


class Recv:
    """One call's place at an inbox."""

    def __init__(self, envelope: Envelope) -> None:
        self.envelope = envelope
        # Unlike a Condition, a SimpleQueue stays sound wherever an interrupt strikes its user.
        self.wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()


class Inbox:
    def __init__(self) -> None:
        self.arrivals = 0  # This counts all messages from the rank, stored or not.
        self._lock = threading.RLock()
        self._stored: dict[Envelope, collections.deque[Message]] = {}
        self._reader: Recv | None = None
        self._waiting: dict[Recv, None] = {}  # This is a set that keeps its order.

    def put(self, message: Message) -> None:
        envelope = Envelope(message.header.context, message.header.tag)
        with self._lock:
            self._stored.setdefault(envelope, collections.deque()).append(message)
            for recv in self._waiting:
                if recv.envelope == envelope:
                    recv.wakeups.put(None)

    def take_or_join(self, recv: Recv, may_read: bool) -> Message | None:
        """Return the recv's message if it is here. If not, make the recv a reader or a waiter."""
        with self._lock:
            messages = self._stored.get(recv.envelope)
            if messages:
                if len(messages) == 1:
                    del self._stored[recv.envelope]
                return messages.popleft()
            if may_read and self._reader is None:
                self._reader = recv
                self._waiting.pop(recv, None)
            elif self._reader is not recv:
                self._waiting[recv] = None
            return None

    def is_reader(self, recv: Recv) -> bool:
        return self._reader is recv

    def wait(self, recv: Recv, seconds: float) -> None:
        """Sleep until the recv's message is stored or the reader has left, for at most so long."""
        with contextlib.suppress(queue.Empty):
            recv.wakeups.get(timeout=seconds)

    def leave(self, recv: Recv) -> None:
        """End a recv's part. Calling this twice does no harm."""
        with self._lock:
            self._waiting.pop(recv, None)
            if self._reader is recv:
                self._reader = None
            if self._reader is None and self._waiting:
                next(iter(self._waiting)).wakeups.put(None)
