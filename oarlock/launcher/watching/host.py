"""Puts the leader's questions to the ranks of this host. The other end is `_oarlock_watch.py`."""

import contextlib
import json
import socket
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from oarlock.launcher.base import sockets
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.requests import Look
from oarlock.launcher.watching.messages import HostAnswer, RankAnswer, read_answer, rename_groups

# A rank that holds the GIL does not answer. A late answer is passed on with the next look's.
PATIENCE = 1.0
_PATIENCE_FOR_PLACES = 2.5  # To find a call's line, PyTorch must write out the stacks of all calls.


class _Script:
    """The socket of a rank's script. `number` counts that rank's watched scripts from 1."""

    def __init__(self, connection: socket.socket, number: int) -> None:
        self.socket = connection
        # A wrapper may run one script after another, and each names and numbers its groups anew.
        self.suffix = ""
        if number > 1:
            self.suffix = f" of script {number}"
        self.unread = bytearray()
        self.is_asked = False


class WatchedRanks:
    """`on_leaving` is called when a rank is about to end, and waits for a last look."""

    def __init__(self, loop: Loop, host: int, on_leaving: Callable[[], None]) -> None:
        self._loop = loop
        self._host = host
        self._on_leaving = on_leaving
        self._scripts: dict[int, _Script] = {}
        self._counts: Counter[int] = Counter()  # Each rank has had so many scripts.
        self._answers: list[RankAnswer] = []
        self._awaited: set[int] = set()
        self._reply: Callable[[], None] | None = None  # This ends the look that is under way.

    def add(self, rank: int, connection: socket.socket, unread: bytes) -> None:
        """Take over a rank's socket, from which `unread` has come already."""
        self._drop(rank)
        self._counts[rank] += 1
        script = self._scripts[rank] = _Script(connection, self._counts[rank])
        self._loop.watch(connection.fileno(), partial(self._read, rank))
        self._take(rank, script, unread)

    def look(self, look: Look, reply: Callable[[HostAnswer], None]) -> None:
        self._finish()
        asked_at = time.time()
        for rank in look.release:
            self._drop(rank)
        self._awaited = set()
        for rank, script in self._scripts.items():
            if not script.is_asked:
                places = [
                    (group.removesuffix(script.suffix), number) for group, number in look.places
                ]
                question = json.dumps({"most_calls": look.most_calls, "places": places}) + "\n"
                with contextlib.suppress(OSError):  # Reading will show that the rank has gone.
                    script.socket.send(question.encode())
                    script.is_asked = True
                    self._awaited.add(rank)

        def send_answers() -> None:
            answers, self._answers = self._answers, []
            watched, is_paused = list(self._scripts), self._loop.clock.paused
            reply(HostAnswer(self._host, asked_at, time.time(), watched, answers, is_paused))

        def give_up() -> None:
            if self._reply is send_answers:
                self._finish()

        self._reply = send_answers
        if not self._awaited:
            self._finish()
        elif look.places:
            self._loop.after(_PATIENCE_FOR_PLACES, give_up)
        else:
            self._loop.after(PATIENCE, give_up)

    def close(self) -> None:
        """Stop watching. That also lets every rank go that is waiting to end."""
        for rank in list(self._scripts):
            self._drop(rank)

    def _finish(self) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply()

    def _read(self, rank: int) -> None:
        script = self._scripts[rank]
        data = sockets.receive(script.socket, 1 << 18)
        if data is None:
            return
        if data:
            self._take(rank, script, data)
        else:
            self._drop(rank)

    def _take(self, rank: int, script: _Script, data: bytes) -> None:
        script.unread += data
        if b"\n" not in data:
            return
        *messages, script.unread = script.unread.split(b"\n")
        for message in messages:
            if message == b"null":
                self._loop.soon(self._on_leaving)
                continue
            try:
                answer = read_answer(rank, json.loads(message))
            except (ValueError, KeyError, TypeError):  # The framework's fields are not as we knew.
                self._drop(rank)
                return
            if script.suffix:
                answer = rename_groups(answer, script.suffix)
            self._answers.append(answer)
            script.is_asked = False
            self._stop_awaiting(rank)

    def _drop(self, rank: int) -> None:
        if script := self._scripts.pop(rank, None):
            self._loop.unwatch(script.socket.fileno())
            script.socket.close()
            self._stop_awaiting(rank)

    def _stop_awaiting(self, rank: int) -> None:
        if rank in self._awaited:
            self._awaited.remove(rank)
            if not self._awaited:
                self._loop.soon(self._finish_if_complete)

    def _finish_if_complete(self) -> None:
        if not self._awaited:
            self._finish()
