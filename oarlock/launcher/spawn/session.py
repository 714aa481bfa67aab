"""The caller's side of a running job: a thread that starts the keeper, and follows the job.

An interrupt, such as Ctrl-C's KeyboardInterrupt, may be raised at any line that the caller's thread
runs. So the session's own thread, where no signal handler runs, opens and closes everything. The
caller's thread uses only `_thread` and plain locks, each of whose calls is atomic. A Thread or a
Condition is written in Python, and an interrupt can leave it locked.
"""

import _thread
import contextlib
import contextvars
import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from oarlock import limits, linux
from oarlock.env.rank_id import RankId
from oarlock.errors import MachineError, SettingError
from oarlock.launcher import events
from oarlock.launcher.description import Caller
from oarlock.launcher.failure.outcome import Outcome
from oarlock.launcher.requests import Request, Stop
from oarlock.launcher.spawn import descriptors, output, payloads
from oarlock.rendezvous import protocol

if TYPE_CHECKING:
    from oarlock.launcher.notebook.output import NotebookOutput

_ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry.py")
# A signal that the kernel hands to another thread does not end a wait for a lock. Its handler runs
# when the wait ends by itself, after this many seconds.
_LONGEST_WAIT = 0.1


class LaunchRefused(SettingError, MachineError):
    """The agent could not start the job.

    Scripts catch any such refusal as a ValueError, and any limit of the machine as a RuntimeError.
    """


class Launch(NamedTuple):
    """All that is needed to start a job."""

    flags: list[tuple[str, str]]
    caller: Caller  # The session fills in its descriptors.
    pickles: list[bytes]
    environ: Mapping[str, str]
    server: descriptors.DescriptorServer | None  # None if nothing is shared


class Session:
    """Knows how a job of `size` ranks stands, from its agent's events."""

    def __init__(self, size: int, *, is_local: bool) -> None:
        self.on_change: Callable[[events.Change | None], None] | None = None  # None is the end.
        self.is_local = is_local
        self.attempt = -1  # It stays at this until the first attempt starts.
        self.pids: list[int | None] = [None] * size
        self.returncodes: list[int | None] = [None] * size
        self.pickled_results = [b""] * size
        self.outcome: Outcome | None = None
        self.recording = events.Recording(None)
        self.error: Exception | None = None  # This kept the job from starting, or from going on.
        self.ended = False  # The keeper has exited, or will never start.
        self.in_background = False  # Nobody is sure to wait for the job's end.
        self.in_notebook = output.notebook_shell() is not None
        self.output = self._new_output(size)
        self._resources = contextlib.ExitStack()
        self._keeper: subprocess.Popen[bytes] | None = None
        self._changed = _locked()  # Each change releases this, and puts a new one in its place.
        self._notifying = _thread.allocate_lock()
        self._guard = threading.RLock()  # This guards the next two.
        self._has_begun = False
        self._channel: socket.socket | None = None

    def start(self, launch: Launch) -> None:
        """Start the job in the background. If that fails, `error` will say why."""
        self._launch = launch
        self._inherits_streams = not self.in_notebook and output.hand_over_streams()
        _thread.start_new_thread(contextvars.copy_context().run, (self._run,))

    def stop(self, number: int) -> None:
        """Ask the agent to stop the job as that signal would. This may come at any time."""
        with self._guard:
            if not self._has_begun:
                self.ended = True
            self.request(Stop(number))

    def request(self, request: Request) -> None:
        """Send the agent a request, if it runs. Any thread may."""
        data = protocol.frame(request)
        with self._guard:
            if self._channel:
                with contextlib.suppress(ConnectionError):
                    self._channel.sendall(data, socket.MSG_NOSIGNAL)

    def notify(self) -> None:
        """Have each `wait` look at its condition again. Only background threads may call this."""
        with self._notifying:
            changed, self._changed = self._changed, _locked()
        changed.release()

    def wait(
        self, done: Callable[[], object], timeout: float | None = None, *, prints: bool = True
    ) -> bool:
        """Print output until `done()` is true or the job ends. Return False at the timeout."""
        deadline = float("inf")
        if timeout is not None:
            deadline = time.monotonic() + timeout
        while True:
            changed = self._changed
            finished = bool(self.ended or done())
            if prints:
                self.output.print()
            left = deadline - time.monotonic()
            if finished or left <= 0:
                return finished
            if prints:
                self.output.attend()
            if changed.acquire(timeout=min(_LONGEST_WAIT, left)):
                changed.release()  # Other threads may be waiting too.

    def release(self) -> None:
        """Close our descriptors. A forked child must too, or the agent would miss our death."""
        self._channel = None
        self._resources.close()

    def _new_output(self, size: int) -> "output.HeldOutput | NotebookOutput":
        if not self.in_notebook:
            return output.HeldOutput()
        from oarlock.launcher.notebook.output import NotebookOutput

        return NotebookOutput(
            output.notebook_shell(), size, self.request, lambda: self.recording.key
        )

    # The rest runs on the session's thread.

    def _run(self) -> None:
        try:
            with selectors.PollSelector() as selector:
                with self._guard:
                    if self.ended:
                        return
                    self._has_begun = True
                    self._start_keeper(selector)
                self._follow(selector)
            self._note_launchers_error()
        except Exception as error:
            self.error = limits.explain(error) or error
        finally:
            self._finish()

    def _start_keeper(self, selector: selectors.BaseSelector) -> None:
        launch = self._launch
        del self._launch  # The pickles may be large.
        linux.allow_descriptors(len(self.pids) + 256)
        ours = self._resources
        if launch.server:
            ours.callback(launch.server.close)
            launch.server.open(selector)
        self._result_files = [_hold(linux.anonymous_memory(), ours) for _ in self.pids]
        self._error_file = _hold(linux.anonymous_memory(), ours)

        with ours.enter_context(contextlib.ExitStack()) as keepers:
            our_end, agent_end = map(keepers.enter_context, socket.socketpair())
            agent_end.settimeout(None)
            channel = _hold(agent_end.detach(), keepers)
            self._channel = ours.enter_context(descriptors.move_socket(our_end))
            on_events = partial(self._on_events, protocol.FrameReader(events.Event))
            _watch(selector, self._channel.fileno(), on_events)

            streams: dict[str, Any] = {}
            if not self._inherits_streams:
                streams["stdin"] = subprocess.DEVNULL
                streams["stderr"] = subprocess.STDOUT  # A notebook has one pipe, to keep the order.
                for name in output.STREAMS[:1] if self.in_notebook else output.STREAMS:
                    reader, streams[name] = _pipe(ours, keepers)
                    _watch(selector, reader, partial(self.output.add, name))

            result_files = dict(enumerate(self._result_files))
            caller = launch.caller._replace(
                channel=channel, result_files=result_files, in_notebook=self.in_notebook
            )
            payload = _hold(payloads.write(launch.flags, caller, launch.pickles), keepers)
            self._keeper = _start_process(
                [sys.executable, _ENTRY, "keeper", str(payload), str(self._error_file)],
                env=launch.environ,
                pass_fds=(payload, channel, self._error_file, *self._result_files),
                # Jupyter interrupts the kernel's whole process group, with any job in it.
                start_new_session=self.in_notebook,
                **streams,
            )

    def _follow(self, selector: selectors.BaseSelector) -> None:
        assert self._channel
        timeout: float | None = None
        while (ready := selector.select(timeout)) or timeout:
            for key, _ in ready:
                key.data()
            self.notify()
            timeout = self.output.tick()
            if self._channel.fileno() not in selector.get_map():
                timeout = 0  # The launcher has gone, so all output is already in the pipes.
        self.output.flush()
        if self.in_background and self.outcome and self.outcome.failure:
            summary = self.outcome.failure.summary
            self.output.announce(f"the job has failed, and its join() will tell more: {summary}")

    def _note_launchers_error(self) -> None:
        """The keeper or the agent leaves a cause in this file, if the machine has ended it."""
        if data := _read(self._error_file):
            self.error = MachineError(*marshal.loads(data))

    def _finish(self) -> None:
        try:
            with self._guard:
                self.release()  # If this thread has failed, that ends the job.
            if self._keeper:
                self._keeper.wait()
                self._keeper = None  # Its destructor could swallow an interrupt on another thread.
        finally:
            self.ended = True
            if self.on_change:
                self.on_change(None)
            self.notify()

    def _on_events(self, reader: protocol.FrameReader, data: bytes) -> None:
        for event in reader.feed(data):
            match event.change:
                case events.AttemptStarted(attempt):
                    self._enter(attempt)
                case events.RankStarted(attempt, rank, _, pid) if _is_trainer(rank):
                    self._enter(attempt)
                    self.pids[rank] = pid
                case events.RankExited(_, rank, returncode) if _is_trainer(rank):
                    self.pickled_results[rank] = _read(self._result_files[rank])
                    self.returncodes[rank] = returncode
                case events.Recording() as recording:
                    self.recording = recording
                case events.JobEnded(outcome):
                    self.outcome = outcome
                case events.JobRefused() as refusal:
                    self.error = LaunchRefused(*refusal)
            if self.on_change:
                self.on_change(event.change)

    def _enter(self, attempt: int) -> None:
        """Forget the last attempt. A rank on another host may be heard of before its attempt is."""
        if attempt > self.attempt:
            self.pids = [None] * len(self.pids)
            self.returncodes = [None] * len(self.pids)
            self.attempt = attempt


def _start_process(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start the keeper in our process group, where the terminal's Ctrl-C and Ctrl-Z reach it.

    It begins with SIGINT blocked, since a Python that is still starting would print a traceback.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return subprocess.Popen(command, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _locked() -> _thread.LockType:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock


def _hold(descriptor: int, stack: contextlib.ExitStack) -> int:
    """Move a new descriptor past the standard streams, and have the stack close it."""
    moved = descriptors.move(descriptor)
    stack.callback(os.close, moved)
    return moved


def _pipe(readers: contextlib.ExitStack, writers: contextlib.ExitStack) -> tuple[int, int]:
    """Make a pipe, and `_hold` each of its ends in a stack."""
    reader, writer = os.pipe()
    try:
        reader = _hold(reader, readers)
    finally:
        writer = _hold(writer, writers)
    return reader, writer


def _watch(
    selector: selectors.BaseSelector, descriptor: int, on_data: Callable[[bytes], None]
) -> None:
    """Have all that comes on a descriptor passed to `on_data`, which gets b"" at the end."""

    def read() -> None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = os.read(descriptor, 1 << 16)
        if not data:
            selector.unregister(descriptor)
        on_data(data)

    selector.register(descriptor, selectors.EVENT_READ, read)


def _read(descriptor: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        return file.read()


def _is_trainer(number: int) -> bool:
    return not RankId.from_number(number).is_server
