"""Tells the agent which collective calls this rank has made. The other end is `launcher/watching/`.

A *source* knows the calls of one framework. The first source starts a thread, which sleeps until
the agent asks a question. Questions and answers are lines of JSON on a socket of their own, and
`launcher/watching/messages.py` describes their fields. Any error here ends the watching, silently.
"""

import _thread
import atexit
import contextlib
import functools
import json
import operator
import os
import socket
import sys
import threading
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, Protocol

    from oarlock.launcher.bootstrap._oarlock_connection import AgentConnection

    # This is a call's group, its number in that group, its kind, and the times of its start and of
    # its end, which may be unknown. The kind has the fields of `Kind` in `watching/kinds.py`.
    # An infinite end means that a later read will give the call again, with its real end.
    Call = tuple[str, int, tuple[Any, ...], float, float | None]

    class Source(Protocol):
        groups: dict[str, list[int]]  # These are each group's ranks. An empty list means all.
        unfinished: list[Call]  # This and the next two fields are as of the last `read`.
        has_lost_calls: bool  # Some calls came and went between the last two reads.
        has_messages: bool  # The rank has also used send or recv since the read before.

        def count(self) -> tuple[int, int]:
            """Return, quickly, numbers that grow with each call's start and with each call's end.

            They are equal if no call is unfinished.
            """

        def read(self) -> list[Call]:
            """Return the calls that have started since the last read, the oldest first."""

        def stacks(self) -> dict[tuple[str, int], list[tuple[str, int]]]:
            """Return the files and lines of recent calls, the innermost first, by their numbers."""

        def forget(self) -> None:
            """Forget all groups and calls, and name later groups as a new process would."""


_LONGEST_DELAY = 8.0  # A rank that is about to end waits at most so many seconds for the agent.
# A rank that seems to be waiting reads its calls unasked, as that normally delays nothing. It may
# be computing after all, so it lets so many times as long as the last read pass before the next.
_PAUSE_FACTOR = 50


class Watcher:
    def __init__(self, agent: "AgentConnection") -> None:
        self._agent = agent
        self._sources: list[Source] = []
        self._socket: socket.socket | None = None
        self._inode = 0
        self._sending = threading.Lock()
        self._may_end = threading.Event()
        self._is_leaving = False
        self._counts: list[tuple[int, int]] = []  # This is as of the last question.
        self._counts_when_read: list[tuple[int, int]] = []
        self._read_at = time.time()
        self._may_read_at = 0.0
        self._most_calls = 100  # This is as the agent has last asked.
        self._terminate_hook: _TerminateHook | None = None
        self._has_hooks = False
        agent.on_next_attempt.append(self._forget)

    def add(self, source: "Source") -> None:
        """Watch a source's calls from now on. Call this when its first group has been made."""
        if source in self._sources or self._agent.is_inherited():
            return
        self._sources = [*self._sources, source]
        if self._socket is None:
            self._read_at = time.time()
            self._socket = socket.socket(fileno=self._agent.open_line("watch").detach())
            self._socket.setblocking(True)  # The script may have set a default timeout.
            self._inode = os.fstat(self._socket.fileno()).st_ino
            if not self._has_hooks:
                self._has_hooks = True
                os.register_at_fork(after_in_child=self._disown)
                atexit.register(self._on_exit)
            # Unlike a Thread, this does not show in the script's `threading.enumerate()`.
            _thread.start_new_thread(self._serve, ())

    def delay_aborts(self, wanted: bool) -> None:
        """Let the agent read this rank's calls before an uncaught C++ exception aborts it.

        Gloo ends a rank that way when ranks differ in the size of a call. The aborting thread must
        get the GIL for this, so it is unwise where a backend aborts ranks because they hang.
        """
        is_serving = self._socket is not None and not self._may_end.is_set()
        if wanted and is_serving:
            self._terminate_hook = self._terminate_hook or _TerminateHook(self._leave)
            self._terminate_hook.install()
        elif self._terminate_hook is not None:
            self._terminate_hook.remove()

    def _forget(self) -> None:
        """Begin anew in the next attempt, whose other ranks may be new processes."""
        if self._socket is None:
            return
        self._may_end.wait()  # The agent has closed the socket, so the thread is about to end.
        self._socket.close()
        self._socket = None
        self._may_end = threading.Event()
        for source in self._sources:
            source.forget()
        self._sources = []
        self._counts = []
        self._counts_when_read = []

    def _on_exit(self) -> None:
        try:
            with contextlib.suppress(KeyboardInterrupt):
                self._leave()
        finally:
            self.delay_aborts(False)  # Soon no Python code can run any more.

    def _leave(self) -> None:
        """Wait while the agent compares this rank's last calls with those of the others."""
        if self._may_end.is_set():
            return
        self._is_leaving = True
        with contextlib.suppress(OSError):
            self._send(None)
            self._may_end.wait(_LONGEST_DELAY)

    def _disown(self) -> None:
        """A forked child is not the rank, and has no thread to answer with."""
        self._may_end = threading.Event()
        self._may_end.set()
        if self._is_open():
            assert self._socket
            os.close(self._socket.detach())
        self.delay_aborts(False)

    def _is_open(self) -> bool:
        """A script may close descriptors that it does not know, and a file may reuse the number."""
        with contextlib.suppress(OSError):
            return (
                self._socket is not None and os.fstat(self._socket.fileno()).st_ino == self._inode
            )
        return False

    def _send(self, message: object) -> None:
        with self._sending:
            if not self._socket or not self._is_open():
                raise BrokenPipeError
            self._socket.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _serve(self) -> None:
        assert self._socket
        try:
            for line in self._socket.makefile("rb"):
                self._send(self._answer(**json.loads(line)))
        except Exception as error:
            if sys.flags.verbose:
                print(f"oarlock: watching has failed: {error!r}", file=sys.stderr)
        finally:
            if self._is_open():
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            else:
                self._socket.detach()
            self.delay_aborts(False)
            self._may_end.set()

    def _answer(self, most_calls: int, places: "list[list[Any]]") -> "dict[str, Any]":
        began = time.thread_time()
        sources = self._sources
        is_leaving = self._is_leaving
        counts = [source.count() for source in sources]
        has_moved = counts != self._counts
        self._counts = counts
        is_stale = counts != self._counts_when_read
        seems_to_wait = not has_moved and any(started != ended for started, ended in counts)
        wants_to_read = is_stale and seems_to_wait and time.monotonic() >= self._may_read_at

        batch = None
        self._most_calls = most_calls or self._most_calls
        if most_calls or wants_to_read:
            # A framework may count a call as ended a moment before it marks the call itself so.
            is_stale = is_stale or any(source.unfinished for source in sources)
            batch = self._read(sources, is_stale, self._most_calls)
            if is_stale:
                self._may_read_at = time.monotonic() + _PAUSE_FACTOR * (time.thread_time() - began)
            self._counts_when_read = counts
        waits_in = None
        if counts == self._counts_when_read:
            waits_in = _oldest_unfinished(sources)
        found_places = []
        if places:
            found_places = _find_places(sources, places)
        return {
            "has_moved": has_moved,
            "is_leaving": is_leaving,
            "unread": _started(counts) - _started(self._counts_when_read),
            "batch": batch,
            "waits_in": waits_in,
            "places": found_places,
            "cost": time.thread_time() - began,
        }

    def _read(self, sources: "list[Source]", is_stale: bool, most: int) -> "dict[str, Any]":
        since, self._read_at = self._read_at, time.time()
        calls: list[Call] = []
        if is_stale:
            for source in sources:
                new = source.read()
                if new and source.has_lost_calls:
                    since = max(since, new[0][3])
                calls += new
        calls.sort(key=lambda call: call[3])
        if len(calls) > most:
            del calls[:-most]
            since = max(since, calls[0][3])
        # Each batch names the ranks of its groups, as an earlier one may have been lost.
        unfinished = [call for source in sources for call in source.unfinished]
        names = {call[0] for call in calls + unfinished}
        groups = {
            name: source.groups[name] for source in sources for name in names & set(source.groups)
        }
        # A job repeats a few kinds of call, so each call only refers to one of those.
        kinds: dict[tuple[Any, ...], int] = {}
        rows = [
            (group, number, kinds.setdefault(kind, len(kinds)), start, end)
            for group, number, kind, start, end in calls
        ]
        return {
            "since": since,
            "until": self._read_at,
            "busy": _busy_seconds(),
            "has_messages": is_stale and any(source.has_messages for source in sources),
            "groups": groups,
            "kinds": list(kinds),
            "calls": rows,
        }


def _started(counts: "list[tuple[int, int]]") -> int:
    return sum(started for started, _ in counts)


def _oldest_unfinished(sources: "list[Source]") -> "list[Any] | None":
    """Return that call's group, number and kind, and the line at which the main thread stands."""
    unfinished = [call for source in sources for call in source.unfinished]
    if not unfinished:
        return None
    group, number, kind, _, _ = min(unfinished, key=lambda call: call[3])
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    stack = []
    while frame:
        stack.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return [group, number, kind, _users_line(stack)]


def _find_places(sources: "list[Source]", wanted: "list[list[Any]]") -> "list[list[Any]]":
    stacks = {key: stack for source in sources for key, stack in source.stacks().items()}
    return [
        [group, number, _users_line(stacks[group, number])]
        for group, number in wanted
        if (group, number) in stacks
    ]


def _users_line(stack: "Iterable[tuple[str, int]]") -> str:
    """Return the script's innermost line. An installed library's will do if it has none."""
    ours = os.path.normpath(os.path.join(__file__, "../../..")) + "/"
    standard = os.path.dirname(os.__file__) + "/"
    candidates = []
    for file, line in stack:
        is_installed = "-packages/" in file
        is_framework = "/torch/" in file or "/paddle/" in file
        if file.startswith((ours, "<frozen")) or (is_installed and is_framework):
            continue
        if is_installed or not file.startswith(standard):
            candidates.append((is_installed, f"{os.path.basename(file)}:{line}"))
    return min(candidates, key=lambda candidate: candidate[0], default=(False, ""))[1]


def _busy_seconds() -> float:
    """Return for how long the main thread has run, or has been ready to. It is 0 if unknown."""
    with contextlib.suppress(OSError), open("/proc/self/schedstat") as file:
        running, ready, _ = file.read().split()
        return (int(running) + int(ready)) / 1e9
    return 0.0


class _TerminateHook:
    """Calls a function from C++'s `std::terminate`, and then the handler that was there before."""

    def __init__(self, function: "Callable[[], None]") -> None:
        import ctypes

        handler_type = ctypes.CFUNCTYPE(None)
        self._set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        self._set_terminate.argtypes = [handler_type]
        self._set_terminate.restype = handler_type

        # The earlier handler prints the exception, and aborts. No Python function may call it, or
        # the crash would be reported at that function's line. So `sorted` makes both calls, as it
        # works out the key of each step in turn.
        self._steps = [function]
        call_each = functools.partial(sorted, self._steps, key=operator.methodcaller("__call__"))
        self._handler = handler_type(call_each)
        self._is_installed = False

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            self._steps[1:] = [self._set_terminate(self._handler)]

    def remove(self) -> None:
        if self._is_installed:
            self._is_installed = False
            self._set_terminate(self._steps[1])
