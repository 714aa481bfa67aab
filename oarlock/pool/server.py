"""What a pool's rank runs: it connects to the caller, and runs one call after another.

Calls run on the main thread, as a script would. Another thread listens to the caller, so that it
can free or interrupt the main one.
"""

import contextlib
import io
import os
import queue
import socket
import sys
import threading
import traceback
from types import CoroutineType
from typing import Any, NamedTuple

import oarlock
from oarlock import limits, linux
from oarlock.env.values import LOOPBACK
from oarlock.errors import Error, PeerLost
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.peers import listener
from oarlock.launcher.failure.raised import Raised
from oarlock.launcher.notebook import rank as notebook
from oarlock.launcher.spawn import pickling
from oarlock.pool import groups, messages, parcels, variables
from oarlock.pool.interruption import Interrupter
from oarlock.recovery import frameworks
from oarlock.recovery.survivor import Survivor

CALLER = 1 << 31  # In the handshake, this stands for the caller's rank.
_PACKAGE = os.path.join(os.path.dirname(oarlock.__file__), "")
_CONNECT_WITHIN = 30.0  # seconds


class Invitation(NamedTuple):
    """How the ranks reach the caller."""

    token: bytes
    address: str  # This is a Unix socket's, or with a port a host's. It may then be empty.
    port: int


def serve(invitation: Invitation) -> None:
    if "OARLOCK_SERVER" in os.environ:
        raise Error("a pool has no parameter servers; use spawn() for those")
    variables.begin()
    _Server(messages.Connection(_connect(invitation), messages.ToRank)).run()


def _connect(invitation: Invitation) -> socket.socket:
    address: str | tuple[str, int] = invitation.address
    if invitation.port:
        came_from = os.environ.get("SSH_CONNECTION", "").partition(" ")[0].removeprefix("::ffff:")
        address = invitation.address or came_from or LOOPBACK, invitation.port
    try:
        connected = listener.connect(address)
        connected.settimeout(_CONNECT_WITHIN)
        for step in listener.handshake(invitation.token, int(os.environ["RANK"]), CALLER, "pool"):
            if step.sending:
                connected.sendall(step.buffer)
                continue
            rest = memoryview(step.buffer)
            while rest:
                count = connected.recv_into(rest)
                if not count:
                    raise ConnectionResetError("it has hung up")
                rest = rest[count:]
    except OSError as error:
        raise Error(f"cannot reach the pool's caller at {address!r} ({error})") from None
    return connected


class _Server:
    def __init__(self, caller: messages.Connection) -> None:
        self._caller = caller
        self._pid = os.getpid()
        self._inbox: queue.SimpleQueue[tuple[Any, list[bytearray]]] = queue.SimpleQueue()
        self._interrupter = Interrupter()
        self._unpacker = parcels.Unpacker()
        self._writes = _WriteCounter()
        self._kept: io.FileIO | None = None
        self._is_freed = False  # The groups have been dropped under the latest call.
        self._main_thread = threading.get_ident()
        os.register_at_fork(after_in_child=caller.disown)

    def run(self) -> None:
        frameworks.track()
        survivor = Survivor.offer(self._on_loss, shares_state=False)
        threading.Thread(target=self._listen, name="oarlock-pool", daemon=True).start()
        self._say_ready()
        try:
            while isinstance(message := self._take_next(), messages.Run | messages.Leaving):
                if isinstance(message, messages.Leaving):
                    groups.disband()
                    if not survivor or not survivor.wait(None):
                        return
                    self._say_ready()
        finally:
            if os.getpid() == self._pid:
                self._writes.end()
                self._caller.hang_up()  # After `exit`, threads may keep this process alive.
        if survivor and message is not None:
            survivor.close()

    def _say_ready(self) -> None:
        attempt, node = int(os.environ["OARLOCK_ATTEMPT"]), int(os.environ["GROUP_RANK"])
        self._caller.send(messages.Ready(attempt, self._pid, os.uname().nodename, node))

    def _take_next(self) -> object:
        """Return the next message, once it has been run if it is a call, or None at their end."""
        message, frames = self._inbox.get()
        if not isinstance(message, messages.Run):
            return message
        self._writes.begin()
        try:
            frames = self._pickle_result(*self._run_call(message, frames))
        except SystemExit:
            raise
        except BaseException as error:
            self._report(message.number, error)
        else:
            self._caller.send(
                messages.Returned(message.number, self._end_output(message.number)), frames
            )
        return message

    def _end_output(self, number: int) -> bool:
        """Return whether the call may have made any output."""
        has_written = self._writes.end()
        if has_written:
            notebook.end_call(number)
        return has_written

    def _run_call(self, run: messages.Run, frames: list[Any]) -> tuple[Any, str]:
        """Return the result, and the name under which the user knows it."""
        try:
            with self._interrupter.allowed(run.number):
                if run.file:
                    frames = parcels.read_file(run.file, run.sizes)
                with self._unpacker.unpack(frames) as call, notebook.cell():
                    result = call.func(*call.args, **call.kwargs)
                    if isinstance(result, CoroutineType):
                        import asyncio

                        result = asyncio.run(result)
                    if call.func is variables.pull:
                        return result, call.args[0]
                    return result, "result"
        finally:
            if os.getpid() != self._pid:
                _end_forked_child()

    def _pickle_result(self, result: Any, name: str) -> list[Any]:
        originals = self._unpacker.originals
        stream = io.BytesIO()
        buffers = parcels.Buffers()
        try:
            pickling.send_back(result, stream, originals, buffers)
        except Exception as error:
            cause: Exception = error
            if limit := limits.explain(error):
                cause = limit.within("the result cannot be sent back")
            elif message := pickling.explain_result(result, originals, name):
                cause = TypeError(message)
            raise variables.Unavailable from cause
        return [stream.getbuffer(), *buffers]

    def _report(self, number: int, error: BaseException) -> None:
        is_unavailable = isinstance(error, variables.Unavailable)
        if is_unavailable:
            error = error.__cause__ or error
        raised = _describe(error)
        first = _first_in_chain(error)
        was_freed = self._is_freed and _may_come_from_freeing(first)
        if is_unavailable:
            kind = "result"
        elif raised.is_effect or was_freed:
            kind = "victim"
        elif isinstance(first, KeyboardInterrupt) and self._interrupter.was_asked(number):
            kind = "stopped"
        else:
            kind = "own"
        text = ""
        pickles: list[bytes] = []
        with contextlib.suppress(Exception):  # The traceback has the exception's text anyway.
            text, pickles = pickling.describe_error(error, self._unpacker.originals)
        has_written = self._end_output(number)
        failed = messages.Failed(number, has_written, raised, text, kind, groups.has_torch_group())
        self._caller.send(failed, pickles)

    # The rest runs on other threads.

    def _on_loss(self, reason: str) -> None:
        self._caller.send(messages.Leaving())
        try:
            self._is_freed = True
            groups.free()
        finally:
            self._inbox.put((messages.Leaving(), []))

    def _listen(self) -> None:
        try:
            while True:
                self._handle(*self._caller.receive())
        except EOFError:
            self._inbox.put((None, []))
        except BaseException:  # A rank that cannot hear the caller must be replaced.
            traceback.print_exc()
            os._exit(os.EX_SOFTWARE)

    def _handle(self, message: messages.ToRank, frames: list[bytearray]) -> None:
        match message:
            case messages.Keep():
                self._keep(frames)
            case messages.Free(number):
                if self._interrupter.needs_freeing(number):
                    self._is_freed = True
                    groups.free()
            case messages.Interrupt(number, spares_imports):
                self._interrupter.interrupt(number, spares_imports)
            case messages.Locate():
                from oarlock.pool import stranding  # Few calls need what this imports.

                self._caller.send(stranding.locate(self._main_thread))
            case messages.Run():
                self._is_freed = False
                self._inbox.put((message, frames))
            case _:
                self._inbox.put((message, frames))

    def _keep(self, frames: list[bytearray]) -> None:
        if self._kept:
            self._kept.close()
        if not frames:
            return
        try:
            self._kept = parcels.write_file(frames)
        except OSError as error:
            self._caller.send(messages.Kept("", str(limits.explain(error) or error)))
        else:
            self._caller.send(messages.Kept(linux.reopen(self._kept.fileno(), self._pid), ""))


class _WriteCounter:
    """Tells whether a call may have printed anything, be it in Python, in C or in a child.

    The caller then waits for that output, which would take longer than a whole quiet call does.
    """

    def __init__(self) -> None:
        self._counter = linux.WriteCounter()
        self._before: int | None = None

    def begin(self) -> None:
        self._before = self._counter.read()

    def end(self) -> bool:
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):  # It is whatever the user has put there.
                stream.flush()
        return self._before is None or self._counter.read() != self._before


def _end_forked_child() -> None:
    """A child that a call has forked ends with the call, as it would with a spawned function."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return
    if error:
        traceback.print_exc()
    sys.exit(int(error is not None))


def _first_in_chain(error: BaseException) -> BaseException:
    seen = set()
    while id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__ or error.__context__ or error
    return error


def _may_come_from_freeing(error: BaseException) -> bool:
    """PyTorch has no class for a connection that was shut down, and many wordings."""
    if isinstance(error, GroupDropped | PeerLost):
        return True
    if type(error).__module__.startswith("torch.distributed"):
        return True
    return any(word in _summarise(error) for word in ("gloo", "NCCL", "GroupDropped"))


def _describe(error: BaseException) -> Raised:
    """Describe an exception as Python would, without the frames that lead to the user's code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return Raised(_summarise(error), _summarise(_first_in_chain(error)), text, printed=False)


def _summarise(error: BaseException) -> str:
    """Return "Type: message". A SyntaxError has its place in the lines before that."""
    lines = traceback.format_exception_only(error)
    return next(line for line in lines if not line.startswith(" ")).strip()
