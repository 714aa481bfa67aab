"""Point-to-point messages: what a send, a recv and a probe do, on any transport.

Every message has an *envelope*, which is a context and a tag. A recv takes the oldest message from
its source that has the same envelope. inbox.py finds that message, and message_notes.py says
whether it fits.
"""

import contextlib
import pickle
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from oarlock import interrupts
from oarlock.errors import CollectiveMismatch, CollectiveTimeout, Error
from oarlock.kernels import message_notes, objects, p2p_shortcuts
from oarlock.kernels.arrays import host
from oarlock.kernels.arrays.host import bytes_of, is_plain, plain
from oarlock.kernels.backends.base import Methods
from oarlock.kernels.backends.transport import Header, Transport
from oarlock.kernels.calls import ANY_SOURCE, Call
from oarlock.kernels.cancellation import raise_if_cancelled
from oarlock.kernels.inbox import Context as Context
from oarlock.kernels.inbox import Envelope, Inbox, Message, Recv
from oarlock.kernels.message_notes import Note
from oarlock.kernels.p2p_shortcuts import InHand
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.transfer import TICK
from oarlock.kernels.validation import describe
from oarlock.kernels.work_queue import Work, WorkQueues

if TYPE_CHECKING:
    from oarlock.kernels.tasks import Task

# Both of these are in seconds. A recv that does not watch the transport is woken when it can go on.
# So it needs to look only rarely for its deadline and for an interrupt.
_WAITER_TICK = 0.25
_HELD_UP_TICK = 0.001  # A watcher that is held up by one source looks at the others this often.

# Each further so many waiting recvs make all of them look more rarely. Otherwise a few hundred
# would keep the interpreter so busy that no message got through.
_CROWD = 32

# This is given a message's header, and returns the buffer that the message is to fill.
Allocate = Callable[[Header], Any]
_Direction = tuple[int, str, int]  # a thread, "send" or "recv", and the other rank


@dataclass(frozen=True, kw_only=True)
class MessageInfo:
    """What `Group.probe` has found. For a message that is no array, the last two are None."""

    src: int
    tag: int
    shape: tuple[int, ...] | None
    dtype: "np.dtype[Any] | None"


class _ThisThread(threading.local):
    queued: Recv | None = None  # the place that `submit` has kept for the work that is running
    last_source = ANY_SOURCE


class Messages:
    """The messages of one group in one generation.

    As with collectives, a `prepare` method checks a call at once and returns the work that will do
    it. `run` or `submit` then does that work in its turn. In every Call, `root` is the other rank.
    """

    def __init__(self, members: Members, transport: Transport) -> None:
        self.members = members
        self._transport = transport
        self._queues = WorkQueues()
        self._inbox = Inbox(members.rank, members.size, transport.peek)
        self._this_thread = _ThisThread()
        # The messages that threads are moving. A signal handler must not wait for its own thread.
        self._in_progress: set[_Direction] = set()
        self._sends: dict[object, None] = {}  # the sends that are queued or in progress, as a set

    def shortcuts(self, general: Methods) -> Methods:
        """Return faster versions of Group's methods, as `Backend.shortcuts` does."""
        inbox = self._inbox
        in_hand = InHand(self._in_progress, self._sends, inbox.recvs, inbox.stored, inbox.readers)
        return p2p_shortcuts.make(self._transport, general, in_hand)

    def prepare(self, call: Call, envelope: Envelope, x: Any, any_shape: bool) -> Work:
        """Prepare the send or recv of an array on the host."""
        if x is None and call.kind == "recv":
            return partial(self.take_new, call, envelope)
        array = host.as_array(x)
        call = describe_array(call, host, array, any_shape)
        if call.kind == "send":
            return lambda: self.post(call, envelope, bytes_of(plain(array)).data)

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

        return recv

    def prepare_object(self, call: Call, envelope: Envelope, value: Any) -> Work:
        """Prepare the send of a value as its pickle, or the recv of one."""
        call = call._replace(detail=message_notes.detail_of(envelope.tag, is_object=True))
        if call.kind == "send":
            return partial(self.post, call, envelope, objects.dumps(value))
        return lambda: pickle.loads(self.take(call, envelope, _new_buffer))

    def prepare_probe(self, call: Call, envelope: Envelope) -> Work:
        def probe() -> MessageInfo:
            message = self._receive(call, envelope, lambda _: None)
            note = message_notes.read(message.header.note)
            shape = None
            if note.is_array:
                shape = note.shape
            tag = message.header.tag
            return MessageInfo(src=message.source, tag=tag, shape=shape, dtype=note.dtype)

        return probe

    def with_source(self, work: Work) -> Work:
        """Make a recv's work return a pair: its result, and the rank that sent the message."""
        return lambda: (work(), self._this_thread.last_source)

    def run(self, call: Call, envelope: Envelope, work: Work) -> Any:
        self._refuse_if_inside(call)
        return self._queues.run(_queue_key(call, envelope), work)

    @interrupts.defer
    def submit(self, call: Call, envelope: Envelope, work: Work) -> "Task[Any]":
        key = _queue_key(call, envelope)
        if call.kind == "send":
            task = self._submit_send(key, work)
        else:
            task = self._submit_recv(key, Recv(call.root, envelope, call.kind == "probe"), work)
        if self._is_inside(call):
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
                    self._receive(invalid, envelope, lambda _: None)

        if call.root != ANY_SOURCE:  # Otherwise no message in particular was meant for the call.
            self.submit(call, envelope, work)

    def post(self, call: Call, envelope: Envelope, data: Any, on_gpu: bool = False) -> None:
        """Send flat bytes, or any other buffer that the transport takes."""
        length = getattr(data, "nbytes", None)
        if length is None:
            length = len(data)
        assert envelope.tag is not None
        header = Header(envelope.context, envelope.tag, length, message_notes.write(call, on_gpu))
        if call.root == self.members.rank:
            self.members.directory.raise_if_dropped()
            with interrupts.deferred:
                self._inbox.store(Message(call.root, header, bytearray(data)))
            return
        direction = _direction_of(call)
        try:
            self._in_progress.add(direction)
            self._sends[direction] = None
            self._transport.send(call, header, data)
        finally:
            self._in_progress.discard(direction)
            self._sends.pop(direction, None)

    def take(self, call: Call, envelope: Envelope, allocate: Allocate) -> Any:
        """Receive a message with the call's dtype and shape, and return the buffer that holds it.

        That is the buffer from `allocate`, unless the message had come early and was stored.
        """
        layout = message_notes.layout_of(call.dtype, call.shape)

        def buffer_for(header: Header) -> Any:
            if header.note.startswith(layout):
                return allocate(header)
            return None

        message = self._receive(call, envelope, buffer_for)
        if not message.header.note.startswith(layout):
            self._raise_mismatch(call, message)
        return message.data

    def take_new(
        self, call: Call, envelope: Envelope, gpu_array: Callable[[Note, Any], Any] | None = None
    ) -> Any:
        """Receive any array into a new one.

        For an array from a GPU, `gpu_array` makes the new one, and fills it with any bytes given.
        """

        def buffer_for(header: Header) -> Any:
            note = message_notes.read(header.note)
            if note.dtype is None:
                return None
            if note.on_gpu and gpu_array is not None:
                return gpu_array(note, None)
            return _new_buffer(header)

        message = self._receive(call, envelope, buffer_for)
        note = message_notes.read(message.header.note)
        if note.dtype is None:
            self._raise_mismatch(call, message)
        if host.on_gpu(message.data):
            return message.data
        if note.on_gpu and gpu_array is not None:
            return gpu_array(note, message.data)
        return np.ndarray(note.shape, note.dtype, message.data)

    def close(self) -> None:
        self._queues.close()
        self._transport.close()
        self._inbox.wake_all()
        self._inbox = Inbox(self.members.rank, self.members.size, self._transport.peek)

    def join(self, deadline: float) -> None:
        self._queues.join(deadline)

    def _is_inside(self, call: Call) -> bool:
        """Say whether the caller has interrupted a message that this one may have to wait for."""
        if not self._in_progress:
            return False
        thread, kind, peer = _direction_of(call)
        for other in self._in_progress.copy():
            if other[:2] == (thread, kind) and (other[2] == peer or ANY_SOURCE in (peer, other[2])):
                return True
        return False

    def _refuse_if_inside(self, call: Call) -> None:
        if self._is_inside(call):
            other = f"another {_direction_of(call)[1]}"
            if call.root != ANY_SOURCE:
                other += f" with rank {self.members.ranks[call.root]}"
            raise interrupts.reentry_error(call.kind, other)

    def _submit_send(self, key: object, work: Work) -> "Task[Any]":
        # Another rank may be waiting for a send, so the script finishes it before it exits.
        at_exit = self.members.announce_exit
        self._sends[work] = None
        try:
            return self._queues.submit(key, partial(self._run_send, work), at_exit)
        except BaseException:
            del self._sends[work]
            raise

    def _submit_recv(self, key: object, recv: Recv, work: Work) -> "Task[Any]":
        # Recvs get their messages in the order of the calls, whenever their threads start.
        self._inbox.join(recv)
        try:
            return self._queues.submit(key, partial(self._run_in_place_of, recv, work), None)
        except BaseException:
            self._inbox.leave(recv)
            raise

    def _run_send(self, work: Work) -> None:
        try:
            work()
        finally:
            del self._sends[work]

    def _run_in_place_of(self, recv: Recv, work: Work) -> Any:
        self._this_thread.queued = recv
        try:
            return work()
        finally:
            if self._this_thread.queued is recv:  # The work has failed before it could receive.
                self._this_thread.queued = None
                self._inbox.leave(recv)

    def _receive(self, call: Call, envelope: Envelope, buffer_for: Allocate) -> Message:
        """Wait for the call's message, and read it unless the call is a probe."""
        inbox = self._inbox
        recv = self._this_thread.queued or Recv(call.root, envelope, call.kind == "probe")
        self._this_thread.queued = None
        direction = _direction_of(call)
        try:
            try:
                self._in_progress.add(direction)
                inbox.join(recv)
                message = self._await_message(call, recv, inbox)
                if message.data is None and not recv.is_probe:
                    message = self._read(call, message, buffer_for(message.header))
            finally:
                inbox.leave(recv)
            self._in_progress.discard(direction)
        except BaseException:
            self._in_progress.discard(direction)
            inbox.leave(recv)  # The interrupt may have come while it was leaving.
            raise
        self._this_thread.last_source = message.source
        return message

    def _read(self, call: Call, message: Message, buffer: Any) -> Message:
        self._transport.recv(_recv_from(message.source, call), message.header, buffer)
        return Message(message.source, message.header, buffer)

    def _store(self, call: Call, message: Message, inbox: Inbox) -> None:
        buffer = _new_buffer(message.header)
        try:
            inbox.store(self._read(call, message, buffer))
        except BaseException as error:  # If it were lost quietly, its recv would take the next one.
            self._transport.break_off(_recv_from(message.source, call), error)
            raise

    def _await_message(self, call: Call, recv: Recv, inbox: Inbox) -> Message:
        members = self.members
        sources = [call.root]
        if call.root == ANY_SOURCE:
            sources = list(range(members.size))
        if members.rank in sources:
            sources.remove(members.rank)
        began = ticked_at = time.monotonic()
        arrivals = 0
        monitor = None  # Most waits are over before they need one.
        try:
            while True:
                members.directory.raise_if_dropped()
                looked_at = time.monotonic()
                in_the_way = inbox.look(recv)
                if recv.message is not None:
                    return recv.message
                slowdown = 1 + len(inbox.recvs) // _CROWD
                if in_the_way is not None:
                    self._store(call, in_the_way, inbox)
                elif not sources:
                    self._await_own_send(call, recv, began)
                elif recv.is_watcher and not recv.is_held_up:
                    self._transport.wait(sources)
                elif recv.is_watcher:
                    recv.sleep(_HELD_UP_TICK)
                else:
                    recv.sleep(_WAITER_TICK * slowdown)
                if not sources or time.monotonic() < ticked_at + TICK * slowdown:
                    continue
                ticked_at = time.monotonic()
                monitor = monitor or self._transport.monitor(call)
                before, arrivals = arrivals, sum(inbox.arrivals[source] for source in sources)
                if arrivals != before:  # A rank that is still sending is not absent.
                    monitor.finish()
                if recv.is_watcher or slowdown == 1:
                    self._transport.check_senders(monitor, sources, recv.drained, looked_at)
                else:  # Awaiting no rank only keeps the time, until this recv is the watcher.
                    monitor.tick(awaited=list)
        finally:
            if monitor is not None:
                monitor.finish()

    def _await_own_send(self, call: Call, recv: Recv, began: float) -> None:
        interrupts.deliver()
        raise_if_cancelled()
        if time.monotonic() > began + self.members.timeout.seconds:
            raise CollectiveTimeout(f"{call} timed out: this rank sent itself nothing")
        recv.sleep(TICK)

    def _raise_mismatch(self, call: Call, message: Message) -> NoReturn:
        members = self.members
        peer = members.ranks[message.source]
        if message.source != members.rank:
            members.monitor(call).report_mismatch([peer])
        send = message_notes.read(message.header.note).describe_send(
            members.rank, message.header.tag
        )
        recv = f"{call._replace(whole=None)}{message_notes.remark_on(call)}"
        raise CollectiveMismatch(
            "a recv does not match its send, and the message was dropped:"
            f"\n  rank {peer}: {send}\n  rank {members.directory.rank}: {recv}"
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


def _new_buffer(header: Header) -> Any:
    return np.empty(header.length, np.uint8).data


def _recv_from(source: int, call: Call) -> Call:
    """Return the call on whose behalf a message from this source is read."""
    if call.kind == "recv" and call.root == source:
        return call
    return call._replace(kind="recv", root=source)


def _direction_of(call: Call) -> _Direction:
    if call.kind == "probe":
        return threading.get_ident(), "recv", call.root
    return threading.get_ident(), call.kind, call.root


def _queue_key(call: Call, envelope: Envelope) -> object:
    """Sends to a rank share a queue. A recv waits only behind recvs with the same envelope."""
    if call.kind == "send":
        return call.root
    return call.root, envelope
