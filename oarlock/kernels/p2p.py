"""Point-to-point messages: matches each recv with its send, on any transport.

Every message has an *envelope*, which is a context and a tag. A recv takes the oldest message from
its source that has the same envelope. If other messages arrive before that one, they are kept in
memory for the recvs that will ask for them.

A message's note holds a signature of its dtype and shape, which the recv must share, and a
description of the send for the error if it does not.
"""

import contextlib
import enum
import functools
import pickle
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from oarlock import interrupts
from oarlock.errors import CollectiveMismatch, CollectiveTimeout, Error
from oarlock.kernels import objects
from oarlock.kernels.arrays import host
from oarlock.kernels.arrays.host import bytes_of, is_plain, plain
from oarlock.kernels.backends.transport import Header, Transport
from oarlock.kernels.calls import Call
from oarlock.kernels.cancellation import raise_if_cancelled
from oarlock.kernels.inbox import Envelope, Inbox, Message, Recv
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import IGNORE_EXITS
from oarlock.kernels.peers.transfer import TICK
from oarlock.kernels.validation import describe
from oarlock.kernels.work_queue import Work, WorkQueues

if TYPE_CHECKING:
    from oarlock.kernels.tasks import Task

_SIGNATURE_BYTES = 8
_LONGEST_DESCRIPTION = 1000  # in bytes, so that 32 headers take little of a transport's buffer
# A recv that waits behind another is woken when it can go on. So it needs to look only this many
# seconds apart for its deadline and for an interrupt, and hundreds of them cost little.
_WAITER_TICK = 0.25

# This is given a message's length in bytes, and returns the buffer that the message is to fill.
Allocate = Callable[[int], Any]
_Direction = tuple[int, str, int]  # a thread, a call's kind, and its root


class Context(enum.IntEnum):
    """Whose message it is. A recv never takes a message of another context."""

    USER = 0
    COLLECTIVE = 1
    TORCH = 2


class Messages:
    """The messages of one group in one generation.

    As with collectives, a `prepare` method checks a call at once and returns the work that will do
    it. `run` or `submit` then does that work in its turn. In every Call, `root` is the other rank.
    """

    def __init__(self, members: Members, transport: Transport) -> None:
        self.members = members
        self._transport = transport
        self._queues = WorkQueues()
        self._inboxes: dict[int, Inbox] = {}
        # The messages that threads are moving. A signal handler must not wait for its own thread.
        self._in_progress: set[_Direction] = set()

    def prepare(self, call: Call, envelope: Envelope, x: Any, any_shape: bool) -> Work:
        """Prepare the send or recv of an array on the host."""
        array = host.as_array(x)
        call = describe_array(call, host, array, any_shape)

        def send() -> None:
            self.post(call, envelope, bytes_of(plain(array)).data)

        def recv() -> Any:
            staged = array
            if not is_plain(array):
                staged = np.empty(array.shape, call.dtype)
            buffer = bytes_of(staged).data
            arrived = self.take(call, envelope, lambda _: buffer)
            if arrived is not buffer:
                array[...] = np.ndarray(array.shape, call.dtype, arrived)
            elif staged is not array:
                array[...] = staged
            return x

        if call.kind == "send":
            return send
        return recv

    def prepare_object(self, call: Call, envelope: Envelope, value: Any) -> Work:
        """Prepare the send of a value as its pickle, or the recv of one."""
        call = call._replace(detail=", ".join(filter(None, ["an object", call.detail])))
        if call.kind == "send":
            return partial(self.post, call, envelope, objects.dumps(value))
        return lambda: pickle.loads(self.take(call, envelope, bytearray))

    def run(self, call: Call, envelope: Envelope, work: Work) -> Any:
        self._refuse_if_inside(call)
        return self._queues.run(_queue_key(call, envelope), work)

    def submit(self, call: Call, envelope: Envelope, work: Work) -> "Task[Any]":
        at_exit = None
        if call.kind == "send":  # Another rank may be waiting for a send, but never for a recv.
            at_exit = self.members.announce_exit
        task = self._queues.submit(_queue_key(call, envelope), work, at_exit)
        if _direction_of(call) in self._in_progress:
            task._check_waiter = partial(self._refuse_if_inside, call)
        return task

    def decline(self, call: Call, envelope: Envelope, reason: str) -> None:
        """Take the turn of an invalid call, so that its peer does not wait for it."""
        invalid = call._replace(detail=reason, invalid=True)

        def work() -> None:
            with contextlib.suppress(Error):  # The caller gets the reason instead.
                if call.kind == "send":
                    self.post(invalid, envelope, b"")
                else:
                    self._await_message(invalid, envelope, lambda _: None)

        self.submit(call, envelope, work)

    def post(self, call: Call, envelope: Envelope, data: Any) -> None:
        """Send flat bytes, or any other buffer that the transport takes."""
        length = getattr(data, "nbytes", None)
        if length is None:
            length = len(data)
        header = Header(envelope.context, envelope.tag, length, _note_of(call))
        if call.root == self.members.rank:
            self.members.directory.raise_if_dropped()
            with interrupts.deferred:
                self._inbox_of(call.root).put(Message(header, bytes(data)))
            return
        direction = _direction_of(call)
        try:
            self._in_progress.add(direction)
            self._transport.send(call, header, data)
        finally:
            self._in_progress.discard(direction)

    def take(self, call: Call, envelope: Envelope, allocate: Allocate) -> Any:
        """Receive a message, and return the buffer that holds it.

        That is the buffer from `allocate`, unless the message had come early and was stored.
        """
        signature = _signature_of(call)

        def buffer_for(header: Header) -> Any:
            if header.note.startswith(signature):
                return allocate(header.length)
            return None

        message = self._await_message(call, envelope, buffer_for)
        if not message.header.note.startswith(signature):
            self._raise_mismatch(call, message.header)
        return message.data

    def close(self) -> None:
        self._queues.close()
        self._transport.close()
        self._inboxes = {}

    def join(self, deadline: float) -> None:
        self._queues.join(deadline)

    def _refuse_if_inside(self, call: Call) -> None:
        if self._in_progress and _direction_of(call) in self._in_progress:
            peer = self.members.ranks[call.root]
            raise interrupts.reentry_error(call.kind, f"another {call.kind} with rank {peer}")

    def _inbox_of(self, rank: int) -> Inbox:
        inbox = self._inboxes.get(rank)
        if inbox is None:
            inbox = self._inboxes.setdefault(rank, Inbox())
        return inbox

    def _await_message(
        self, call: Call, envelope: Envelope, buffer_for: Callable[[Header], Any]
    ) -> Message:
        inbox = self._inbox_of(call.root)
        recv = Recv(envelope)
        direction = _direction_of(call)
        try:
            try:
                self._in_progress.add(direction)
                message = self._read_or_wait(call, recv, buffer_for, inbox)
            finally:
                inbox.leave(recv)
            self._in_progress.discard(direction)
        except BaseException:
            self._in_progress.discard(direction)
            inbox.leave(recv)  # The interrupt may have come while it was leaving.
            raise
        return message

    def _read_or_wait(
        self, call: Call, recv: Recv, buffer_for: Callable[[Header], Any], inbox: Inbox
    ) -> Message:
        if call.root == self.members.rank:
            return self._await_own_send(call, recv, inbox)
        message = inbox.take_or_join(recv, may_read=True)
        if message is None and not inbox.is_reader(recv):
            message = self._await_reader(call, recv, inbox)
        while message is None:
            message = self._read_next(call, recv.envelope, buffer_for, inbox)
        return message

    def _read_next(
        self, call: Call, envelope: Envelope, buffer_for: Callable[[Header], Any], inbox: Inbox
    ) -> Message | None:
        """Read one message. Return it if it has this envelope, and otherwise store it."""
        own: Message | None = None
        other: Message | None = None

        def choose_buffer(header: Header) -> Any:
            nonlocal own, other
            if (header.context, header.tag) == envelope:
                own = Message(header, buffer_for(header))
                return own.data
            other = Message(header, np.empty(header.length, np.uint8).data)
            return other.data

        try:
            self._transport.recv(call, choose_buffer)
            inbox.arrivals += 1
            if other is not None:
                inbox.put(other)
        except BaseException as error:
            if other is not None:  # If it were lost quietly, its recv would take the next one.
                self._transport.break_off(call, error)
            raise
        return own

    def _await_reader(self, call: Call, recv: Recv, inbox: Inbox) -> Message | None:
        """Return the message once the reader has stored it, or None on becoming the reader."""
        monitor = self._transport.monitor(call)
        peer = self.members.ranks[call.root]
        arrivals = inbox.arrivals
        try:
            while True:
                inbox.wait(recv, _WAITER_TICK)
                message = inbox.take_or_join(recv, may_read=True)
                if message is not None or inbox.is_reader(recv):
                    return message
                if inbox.arrivals != arrivals:  # A rank that is still sending is not absent.
                    arrivals = inbox.arrivals
                    monitor.finish()
                # Only the reader can tell whether a rank that has exited left messages behind.
                monitor.tick(lambda: [peer], drained_at=IGNORE_EXITS)
        finally:
            monitor.finish()

    def _await_own_send(self, call: Call, recv: Recv, inbox: Inbox) -> Message:
        deadline = time.monotonic() + self.members.timeout.seconds
        while (message := inbox.take_or_join(recv, may_read=False)) is None:
            interrupts.deliver()
            raise_if_cancelled()
            self.members.directory.raise_if_dropped()
            if time.monotonic() > deadline:
                raise CollectiveTimeout(f"{call} timed out: this rank sent itself nothing")
            inbox.wait(recv, TICK)
        return message

    def _raise_mismatch(self, call: Call, header: Header) -> NoReturn:
        members = self.members
        peer = members.ranks[call.root]
        if call.root != members.rank:
            members.monitor(call).report_mismatch([peer])
        send = header.note[_SIGNATURE_BYTES:].decode(errors="replace")
        raise CollectiveMismatch(
            f"a recv does not match its send, and the message was dropped:\n  rank {peer}: {send}"
            f"\n  rank {members.directory.rank}: {_describe_message(call)}"
        )


def describe_array(call: Call, memory: Any, array: Any, any_shape: bool) -> Call:
    """Check a message's array, and return the call with its dtype and shape.

    With `any_shape`, the two ends need to agree only on the number of elements.
    """
    shape = array.shape
    if any_shape:
        shape = (array.size,)
    described = describe(call.kind, call.site, array.dtype, shape, root=call.root)
    if call.kind == "recv":
        memory.check_writable(array)
    if call.detail or call.whole:
        return described._replace(detail=call.detail, whole=call.whole)
    return described


def _direction_of(call: Call) -> _Direction:
    return threading.get_ident(), call.kind, call.root


def _queue_key(call: Call, envelope: Envelope) -> object:
    """Sends to a rank share a queue. A recv waits only behind recvs with the same envelope."""
    if call.kind == "send":
        return call.root
    return call.root, envelope


def _describe_message(call: Call) -> str:
    """Describe the send or recv itself, even if it is only a part of a collective."""
    if call.whole is None:
        return f"{call} at {call.place}"
    return f"{call._replace(whole=None)} in {call.whole.kind} at {call.place}"


@functools.lru_cache(1024)
def _signature_of(call: Call) -> bytes:
    if call.invalid:
        return bytes(_SIGNATURE_BYTES)  # No valid call has the signature 0.
    contents = Call("", call.site, call.dtype, call.shape)
    return contents.signature.to_bytes(_SIGNATURE_BYTES, "little")


@functools.lru_cache(1024)
def _note_of(call: Call) -> bytes:
    description = _describe_message(call)
    if call.invalid:
        description += f": {call.detail}"
    return _signature_of(call) + description.encode(errors="replace")[:_LONGEST_DESCRIPTION]
