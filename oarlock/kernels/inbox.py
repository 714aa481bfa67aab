"""Decides which recv gets which message. Nothing here waits for another rank.

A message belongs to the recv that was made first among those that accept it, and that recv reads it
from the transport itself. Messages from one rank can be read only in their order. So a recv that
finds a message for which no recv is waiting reads that too, and stores it for later.

Each recv waits on its own thread. Among those with the same source, only the first watches the
transport. It wakes any other whose message it sees. Hundreds of recvs may be waiting, so a message
must wake only those that it concerns.
"""

import collections
import contextlib
import enum
import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oarlock.kernels.backends.transport import Header
from oarlock.kernels.calls import ANY_SOURCE

_MOST_TURNS = 4096  # Whose turn it is to be heard is remembered for this many envelopes.


class Context(enum.IntEnum):
    """Whose message it is. A recv never takes a message of another context."""

    USER = 0
    COLLECTIVE = 1
    TORCH = 2


class Envelope(NamedTuple):
    context: int
    tag: int | None  # A probe may give None, which stands for any tag.


class Message(NamedTuple):
    source: int
    header: Header
    data: Any = None  # This is None while the bytes are in the transport, or were thrown away.
    number: int = 0  # Stored messages are numbered in the order of their arrival.


class Recv:
    """One call's place at an inbox. A probe is a recv that leaves its message where it is."""

    def __init__(self, source: int, envelope: Envelope, is_probe: bool) -> None:
        self.source = source  # a rank, or ANY_SOURCE
        self.envelope = envelope
        self.is_probe = is_probe
        self.is_running = False  # Until then it is queued, and would not read a message soon.
        self.message: Message | None = None  # what the inbox has given it
        # The next three describe its latest look at the inbox.
        self.drained: list[int] = []  # the sources that had nothing for it, nor anything unread
        self.is_held_up = False  # Another recv has to deal with a message first.
        self.is_watcher = False
        # Unlike a Condition, a SimpleQueue stays sound wherever an interrupt strikes its user.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def accepts(self, source: int, context: int, tag: int | None) -> bool:
        if self.source not in (source, ANY_SOURCE) or self.envelope.context != context:
            return False
        return self.envelope.tag in (tag, None)

    def wake(self) -> None:
        self._wakeups.put(None)

    def sleep(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)


class Inbox:
    """The messages to one member of a group. `peek` gives the next header from another member."""

    def __init__(self, rank: int, size: int, peek: Callable[[int], Header | None]) -> None:
        self._rank = rank
        self._size = size
        self._peek = peek
        # A signal handler may come in under this lock and receive, so loops here go over copies.
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._turns: dict[Envelope, int] = {}  # the source that ANY_SOURCE will try first
        self.arrivals = [0] * size  # This counts the messages that were read from each source.
        self.recvs: dict[Recv, None] = {}  # those without a message, as a set that keeps its order
        self.stored: dict[tuple[int, int, int], collections.deque[Message]] = {}  # as in `accepts`
        self.readers: dict[int, object] = {}  # who is reading a message from each source

    def join(self, recv: Recv) -> None:
        with self._lock:
            self.recvs[recv] = None

    def look(self, recv: Recv) -> Message | None:
        """Give the recv its message if that is here, as `recv.message`.

        Otherwise this may return a message that is in the way. The caller must read that from the
        transport and `store` it.
        """
        with self._lock:
            recv.is_running = True
            recv.is_held_up = False
            recv.drained = []
            running = (each for each in list(self.recvs) if each.is_running)
            recv.is_watcher = next(each for each in running if each.source == recv.source) is recv
            for source in self._sources_of(recv):
                message = self._next_from(source, recv)
                if message is None:
                    continue
                owner = self._owner_of(message)
                if owner is recv:
                    self._give(recv, message)
                    return None
                if owner is not None and (owner.is_running or message.data is not None):
                    # The watcher will see what lies behind a message in the transport.
                    if recv.is_watcher or message.data is not None:
                        recv.is_held_up = True
                    owner.wake()
                else:
                    self._pass_turn(recv, source + 1)
                    self.readers[source] = recv
                    return message
            return None

    def store(self, message: Message) -> None:
        key = message.source, message.header.context, message.header.tag
        with self._lock:
            message = message._replace(number=next(self._numbers))
            self.stored.setdefault(key, collections.deque()).append(message)
            self.arrivals[message.source] += 1
            self.readers.pop(message.source, None)
            for recv in list(self.recvs):
                if recv.is_held_up or recv.accepts(*key):
                    recv.wake()

    def leave(self, recv: Recv) -> None:
        """End a recv's part. Calling this twice does no harm."""
        with self._lock:
            self.recvs.pop(recv, None)
            for source, reader in list(self.readers.items()):
                if reader is recv:
                    del self.readers[source]
            needs_watcher = True
            for other in list(self.recvs):
                if needs_watcher and other.is_running and other.source == recv.source:
                    needs_watcher = False
                    other.wake()
                elif other.is_held_up:
                    other.wake()

    def wake_all(self) -> None:
        for recv in list(self.recvs):
            recv.wake()

    def _sources_of(self, recv: Recv) -> Sequence[int]:
        """List the ranks to try. Any source takes them in turn, so that none is starved."""
        if recv.source != ANY_SOURCE:
            return (recv.source,)
        first = self._turns.get(recv.envelope, 0)
        return [*range(first, self._size), *range(first)]

    def _pass_turn(self, recv: Recv, source: int) -> None:
        if recv.source == ANY_SOURCE:
            if len(self._turns) > _MOST_TURNS:
                self._turns.clear()
            self._turns[recv.envelope] = source

    def _next_from(self, source: int, recv: Recv) -> Message | None:
        """Return the oldest stored message that the recv accepts, or else any unread one."""
        context, tag = recv.envelope
        if tag is None:
            stored = list(self.stored.items())
            oldest = [each[0] for key, each in stored if each and key[:2] == (source, context)]
            if oldest:
                return min(oldest, key=lambda message: message.number)
        elif messages := self.stored.get((source, context, tag)):
            return messages[0]
        if source == self._rank:
            return None
        if source in self.readers:
            if recv.is_watcher:
                recv.is_held_up = True
            return None
        header = self._peek(source)
        if header is None:
            recv.drained.append(source)
            return None
        return Message(source, header)

    def _owner_of(self, message: Message) -> Recv | None:
        for recv in list(self.recvs):
            if recv.accepts(message.source, message.header.context, message.header.tag):
                return recv
        return None

    def _give(self, recv: Recv, message: Message) -> None:
        source = message.source
        del self.recvs[recv]
        recv.message = message
        if recv.is_probe and recv.envelope.tag is not None:
            self._pass_turn(recv, source)  # So a recv from any source gets what the probe saw.
            return
        self._pass_turn(recv, source + 1)
        if recv.is_probe:
            return
        if message.data is None:
            self.readers[source] = recv
            self.arrivals[source] += 1
            return
        key = source, message.header.context, message.header.tag
        self.stored[key].popleft()
        if not self.stored[key]:
            del self.stored[key]
