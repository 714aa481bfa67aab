"""The caller's side of a running job: the keeper, and a thread that follows the job's events."""

import codecs
import contextlib
import contextvars
import math
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import TextIO

from oarlock import linux
from oarlock.env.rank_id import RankId
from oarlock.errors import SettingError
from oarlock.launcher import events
from oarlock.launcher.failure.outcome import Outcome
from oarlock.launcher.requests import Stop
from oarlock.rendezvous import protocol

_ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry.py")
_MOST_HELD = 1 << 20  # Past this many characters, output is printed although nobody is waiting.


class Session:
    """Knows how a job of `size` ranks stands, from its agent's events.

    In a terminal the job writes straight to our stdout and stderr. Elsewhere, as in a notebook, its
    output is read from pipes and held until a thread calls `wait`, so that it appears in the cell
    that is waiting.
    """

    def __init__(self, size: int, *, is_local: bool) -> None:
        linux.allow_descriptors(size + 256)
        self.is_local = is_local
        self.attempt = -1  # It stays at this until the first attempt starts.
        self.pids: list[int | None] = [None] * size
        self.returncodes: list[int | None] = [None] * size
        self.pickled_results = [b""] * size
        self.outcome: Outcome | None = None
        self.recording = events.Recording(None)
        self.refusal: SettingError | None = None
        self.ended = False  # The keeper has exited.
        self.result_files: list[int] = []
        self._changed = threading.Condition()
        self._output: deque[tuple[str, str]] = deque()  # Each has a stream's name and its text.
        self._held = 0
        self._printing = threading.RLock()
        with contextlib.ExitStack() as undo:
            self._channel, self.agent_end = map(undo.enter_context, socket.socketpair())
            for _ in range(size):
                self.result_files.append(linux.anonymous_memory())
                undo.callback(os.close, self.result_files[-1])
            self._resources = undo.pop_all()

    def start(self, payload: int, environ: Mapping[str, str]) -> None:
        stdin = output = None
        if _writes_to(sys.stdout, 1) and _writes_to(sys.stderr, 2):
            sys.stdout.flush()
            sys.stderr.flush()
        else:
            stdin, output = subprocess.DEVNULL, subprocess.PIPE
        # The keeper stays in our process group, where the terminal's Ctrl-C and Ctrl-Z reach it.
        self._keeper = subprocess.Popen(
            [sys.executable, _ENTRY, "keeper", str(payload)],
            env=environ,
            pass_fds=(payload, self.agent_end.fileno(), *self.result_files),
            stdin=stdin,
            stdout=output,
            stderr=output,
        )
        self.agent_end.close()
        # A notebook finds the cell that output belongs to through the context.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._follow,), name="oarlock", daemon=True
        )
        self._thread.start()

    def stop(self, signal: int) -> None:
        """Ask the agent to stop the job as that signal would."""
        with self._changed, contextlib.suppress(OSError):
            self._channel.send(protocol.frame(Stop(signal)), socket.MSG_NOSIGNAL)

    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Print output until `done()` is true or the job ends. Return False at the timeout."""
        deadline = math.inf
        if timeout is not None:
            deadline = time.monotonic() + timeout
        while True:
            left = min(deadline - time.monotonic(), 86400)  # Locks refuse endless timeouts.
            with self._changed:
                self._changed.wait_for(lambda: self._output or self.ended or done(), left)
                finished = bool(self.ended or done())
            self._print()
            if self.ended:
                self._thread.join()
            if finished or left <= 0:
                return finished

    def release(self) -> None:
        """Close our descriptors. A forked child must too, or the agent would miss our death."""
        self._resources.close()

    def _follow(self) -> None:
        try:
            self._read_until_closed()
        finally:
            with self._changed:
                self.release()  # If this thread has failed, that ends the job.
            self._keeper.communicate()
            with self._changed:
                self.ended = True
                self._changed.notify_all()

    def _read_until_closed(self) -> None:
        with selectors.PollSelector() as selector:
            reader = protocol.FrameReader(events.Event)
            selector.register(self._channel, selectors.EVENT_READ, partial(self._on_events, reader))
            for name, pipe in ("stdout", self._keeper.stdout), ("stderr", self._keeper.stderr):
                if pipe:
                    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
                    on_data = partial(self._on_output, name, decoder)
                    selector.register(pipe, selectors.EVENT_READ, on_data)
            timeout = None
            while ready := selector.select(timeout):
                for key, _ in ready:
                    data = b""
                    with contextlib.suppress(ConnectionError):
                        data = os.read(key.fd, 1 << 16)
                    if not data:
                        selector.unregister(key.fd)
                    if not data and key.fileobj is self._channel:
                        timeout = 0  # The agent has gone, so all output is already in the pipes.
                    with self._changed:
                        key.data(data)
                        self._changed.notify_all()
                if self._held > _MOST_HELD:
                    with contextlib.suppress(Exception):
                        self._print()

    def _on_output(self, stream: str, decoder: codecs.IncrementalDecoder, data: bytes) -> None:
        if text := decoder.decode(data, final=not data):
            self._output.append((stream, text))
            self._held += len(text)

    def _print(self) -> None:
        with self._printing:
            with self._changed:
                output = self._output
                self._output = deque()
                self._held = 0
            for name, text in output:
                print(text, end="", file=getattr(sys, name))
            for name in {name for name, _ in output}:
                print(end="", file=getattr(sys, name), flush=True)

    def _on_events(self, reader: protocol.FrameReader, data: bytes) -> None:
        for event in reader.feed(data):
            match event.change:
                case events.AttemptStarted(attempt):
                    self._enter(attempt)
                case events.RankStarted(attempt, rank, _, pid) if _is_trainer(rank):
                    self._enter(attempt)
                    self.pids[rank] = pid
                case events.RankExited(_, rank, returncode) if _is_trainer(rank):
                    with open(linux.reopen(self.result_files[rank]), "rb") as file:
                        self.pickled_results[rank] = file.read()
                    self.returncodes[rank] = returncode
                case events.Recording() as recording:
                    self.recording = recording
                case events.JobEnded(outcome):
                    self.outcome = outcome
                case events.JobRefused(problem, fix, option, flags):
                    self.refusal = SettingError(problem, fix, option, flags)

    def _enter(self, attempt: int) -> None:
        """Forget the last attempt. A rank on another host may be heard of before its attempt is."""
        if attempt > self.attempt:
            self.attempt = attempt
            self.pids = [None] * len(self.pids)
            self.returncodes = [None] * len(self.pids)


def _is_trainer(number: int) -> bool:
    return not RankId.from_number(number).is_server


def _writes_to(stream: TextIO, descriptor: int) -> bool:
    """Say whether ranks can write where this stream does. A notebook's is not even a file."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return stream in (sys.__stdout__, sys.__stderr__) and stream.fileno() == descriptor
    return False


def rank_environment() -> dict[str, str]:
    """Return our environment, without what a notebook's kernel has set for itself."""
    environ = dict(os.environ)
    environ.pop("PYTHON_EXEC", None)  # Pickled code runs only on this version of Python.
    if "inline" in environ.get("MPLBACKEND", ""):
        del environ["MPLBACKEND"]
    if "ipykernel" in sys.modules:
        for name in "FORCE_COLOR", "CLICOLOR_FORCE":
            environ.pop(name, None)
    return environ
