"""The caller's side of a running job: the keeper's process, and a thread that follows its news."""

import codecs
import contextlib
import contextvars
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, TextIO

import msgpack

from oarlock import linux
from oarlock.env.rank_id import RankId

_ENTRY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "entry.py")
_MOST_HELD = 1 << 20  # characters of output


class Session:
    def __init__(self, size: int, *, is_local: bool) -> None:
        self.is_local = is_local
        linux.allow_descriptors(size + 256)
        self.slots: list[int] = []  # where each rank leaves its result
        self.attempt = -1  # until the agent has accepted the job
        self.pids: list[int | None] = [None] * size
        self.returncodes: list[int | None] = [None] * size
        self.deliveries = [b""] * size
        self.outcome: dict[str, Any] | None = None
        self.refusal = ""
        self.ended = False
        self._changed = threading.Condition()
        self._output: deque[tuple[str, str]] = deque()
        self._held = 0
        self._printing = threading.RLock()
        self._resources = contextlib.ExitStack()
        with self._resources as undo:
            self._channel, self.far_end = map(undo.enter_context, socket.socketpair())
            for _ in range(size):
                self.slots.append(linux.anonymous_memory())
                undo.callback(os.close, self.slots[-1])
            self._resources = undo.pop_all()

    def start(self, payload: int, environ: Mapping[str, str]) -> None:
        direct = _writes_to(sys.stdout, 1) and _writes_to(sys.stderr, 2)
        for stream in (sys.stdout, sys.stderr) if direct else ():
            stream.flush()
        # The keeper stays in our process group, where the terminal's Ctrl-C and Ctrl-Z reach it.
        self._keeper = subprocess.Popen(
            [sys.executable, _ENTRY, "keeper", str(payload)],
            env=environ,
            pass_fds=(payload, self.far_end.fileno(), *self.slots),
            stdin=None if direct else subprocess.DEVNULL,
            stdout=None if direct else subprocess.PIPE,
            stderr=None if direct else subprocess.PIPE,
        )
        self.far_end.close()
        # A notebook finds the cell that output belongs to through the context.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._follow,), name="oarlock", daemon=True
        )
        self._thread.start()

    def order(self, number: int) -> None:
        with self._changed, contextlib.suppress(OSError):
            self._channel.send(bytes([number]), socket.MSG_NOSIGNAL)

    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """Until `done` or the job's end. Prints meanwhile, from this thread and so in its cell."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            left = None if deadline is None else min(deadline - time.monotonic(), 86400)
            with self._changed:
                self._changed.wait_for(lambda: self._output or self.ended or done(), left)
                finished = bool(self.ended or done())
            self._print()
            if self.ended:
                self._thread.join()
            if finished or (left is not None and left <= 0):
                return finished

    def release(self) -> None:
        """Also in a forked child, whose copy of the channel would hide our death from the agent."""
        self._resources.close()

    def _follow(self) -> None:
        try:
            self._read_until_closed()
        finally:
            with self._changed:
                self.release()  # should we have failed, this ends the job
            self._keeper.communicate()
            with self._changed:
                self.ended = True
                self._changed.notify_all()

    def _read_until_closed(self) -> None:
        news = msgpack.Unpacker(unicode_errors="surrogateescape")
        with selectors.PollSelector() as selector:
            selector.register(self._channel, selectors.EVENT_READ)
            for name in "stdout", "stderr":
                if pipe := getattr(self._keeper, name):
                    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
                    selector.register(pipe, selectors.EVENT_READ, (name, decoder))
            # Once the channel has closed, all output is already in the pipes.
            while ready := selector.select(None if self._channel in selector.get_map() else 0):
                for key, _ in ready:
                    data = b""
                    with contextlib.suppress(ConnectionError):
                        data = os.read(key.fd, 1 << 16)
                    if not data:
                        selector.unregister(key.fd)
                    with self._changed:
                        if key.data:
                            self._hold(key.data[0], key.data[1].decode(data, final=not data))
                        else:
                            news.feed(data)
                            for _, *event in news:
                                self._note(*event)
                        self._changed.notify_all()
                if self._held > _MOST_HELD:  # nobody is waiting, or not fast enough
                    with contextlib.suppress(Exception):
                        self._print()

    def _hold(self, stream: str, text: str) -> None:
        if text:
            self._output.append((stream, text))
            self._held += len(text)

    def _print(self) -> None:
        with self._printing:
            with self._changed:
                output, self._output, self._held = self._output, deque(), 0
            for name, text in output:
                print(text, end="", file=getattr(sys, name))
            for name in {name for name, _ in output}:
                print(end="", file=getattr(sys, name), flush=True)

    def _note(self, kind: str, *fields: Any) -> None:
        if kind == "attempt":
            size = len(self.pids)
            self.attempt, self.pids, self.returncodes = fields[0], [None] * size, [None] * size
        elif kind in ("started", "exited") and RankId.from_number(fields[0]).is_server:
            pass
        elif kind == "started":
            self.pids[fields[0]] = fields[1]
        elif kind == "exited":
            rank, self.returncodes[fields[0]] = fields
            with open(linux.reopen(self.slots[rank]), "rb") as slot:
                self.deliveries[rank] = slot.read()
        elif kind == "outcome":
            self.outcome = fields[0]
        elif kind == "refused":
            self.refusal = fields[0]


def _writes_to(stream: TextIO, descriptor: int) -> bool:
    """Whether ranks can write where this stream does. A notebook's is not a file, for one."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return stream in (sys.__stdout__, sys.__stderr__) and stream.fileno() == descriptor
    return False


def rank_environment() -> dict[str, str]:
    """Ours, without what a notebook's kernel has set for itself."""
    environ = dict(os.environ)
    environ.pop("PYTHON_EXEC", None)  # pickled code runs only on this version of Python
    if "inline" in environ.get("MPLBACKEND", ""):
        del environ["MPLBACKEND"]
    if "ipykernel" in sys.modules:
        for name in "FORCE_COLOR", "CLICOLOR_FORCE":
            environ.pop(name, None)
    return environ
