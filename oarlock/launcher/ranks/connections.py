"""The agent's end of the bootstrap: one connection for each Python process that is part of a rank.

The bootstrap is a sitecustomize module that Python runs before the user's script. It reports how
the script ends, and writes the process's stacks when the agent asks with a signal.
"""

import contextlib
import marshal
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from oarlock import linux
from oarlock.launcher import bootstrap
from oarlock.launcher.base import sockets
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.ranks import reports
from oarlock.launcher.ranks.reports import Hello, Note, Question, Report

BOOTSTRAP_VARIABLE = "OARLOCK_BOOTSTRAP"

_BOOTSTRAP_FOLDER = os.path.dirname(os.path.abspath(bootstrap.__file__))
_LONGEST_DUMP = 1 << 20


def bootstrap_variables(address: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make a Python load the bootstrap, which then undoes both."""
    path = _BOOTSTRAP_FOLDER
    if environ.get("PYTHONPATH"):
        path += os.pathsep + environ["PYTHONPATH"]
    return {BOOTSTRAP_VARIABLE: address, "PYTHONPATH": path}


class RankConnection:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.pid, _ = linux.peer_of(connection)
        self.rank: int | None = None  # This is known once the bootstrap has said hello.
        self.is_open = True
        self.dump = ""  # This is what faulthandler has written lately.
        self.unread = bytearray()

    def answer(self, descriptors: Iterable[int] = ()) -> None:
        """Let a bootstrap go on that waits for the agent, and lend it any descriptors."""
        with contextlib.suppress(OSError):
            socket.send_fds(self.socket, [b"."], list(descriptors))

    def answer_with(self, words: Iterable[object]) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(" ".join(map(str, words)).encode())


class RankConnections:
    """Accepts the bootstraps' connections, and passes each report on with its rank's number."""

    def __init__(
        self, loop: Loop, path: str, on_report: Callable[[int, RankConnection, Report], None]
    ) -> None:
        # This is called with a script's pid when it has written its stacks, or never will.
        self.on_dump_ended: Callable[[int], None] = lambda pid: None
        self._loop = loop
        self._path = path
        self._on_report = on_report
        self._listener = sockets.Listener(path)
        self._open: set[RankConnection] = set()
        self._by_rank: dict[int, list[RankConnection]] = defaultdict(list)
        loop.watch(self._listener.fileno(), self._accept)

    @property
    def any_open(self) -> bool:
        return bool(self._open)

    def address_for(self, rank: int, stderr: int) -> str:
        """With the inode, the bootstrap can tell whether its stderr still leads to the agent."""
        return f"{rank}:{os.fstat(stderr).st_ino}:{self._path}"

    def of(self, rank: int) -> list[RankConnection]:
        """Return a rank's open connections, after handling all that they have reported so far."""
        self._accept()
        for connection in list(self._by_rank[rank]):
            self._read(connection)
        return list(self._by_rank[rank])

    def hand_over(self, connection: RankConnection) -> tuple[socket.socket, bytes]:
        """Stop reading a question's connection. Return its socket, and what is unread of it."""
        connection.is_open = False
        self._open.discard(connection)
        self._loop.unwatch(connection.socket.fileno())
        unread = bytes(connection.unread)
        connection.unread.clear()
        return connection.socket, unread

    def take_over(self, earlier: "RankConnections", old_rank: int, rank: int) -> None:
        """Take the connections of a rank that has survived an earlier attempt."""
        for connection in earlier._by_rank.pop(old_rank, []):
            earlier._open.discard(connection)
            connection.rank = rank
            self._open.add(connection)
            self._by_rank[rank].append(connection)
            self._loop.unwatch(connection.socket.fileno())
            self._loop.watch(connection.socket.fileno(), partial(self._read, connection))

    def leave_variables(self, attempt: int, rank: int, changes: Mapping[str, str | None]) -> None:
        """Leave changes for the later scripts of a wrapper that began as that attempt's rank.

        The wrapper still has its first variables, so each script's bootstrap looks for this file.
        """
        with contextlib.suppress(OSError), open(f"{self._path}-{attempt}-{rank}", "wb") as file:
            marshal.dump(dict(changes), file, 2)  # Any Python can read this version.

    def close(self, spared: Collection[int] = ()) -> None:
        """Stop listening, and close the connections of all but the `spared` ranks."""
        if self._listener.fileno() >= 0:
            self._loop.unwatch(self._listener.fileno())
            self._listener.close()
        for connection in list(self._open):
            if connection.rank not in spared:
                self._drop(connection)

    def _accept(self) -> None:
        if self._listener.fileno() < 0:
            return
        for accepted in sockets.accept_all(self._listener):
            connection = RankConnection(accepted)
            self._open.add(connection)
            self._loop.watch(accepted.fileno(), partial(self._read, connection))
            self._read(connection)

    def _read(self, connection: RankConnection) -> None:
        while connection.is_open:
            data = sockets.receive(connection.socket, 1 << 16)
            if data is None:
                return
            if not data:
                self._drop(connection)
                return
            connection.unread += data
            while (end := connection.unread.find(b"\n")) >= 0:
                line = connection.unread[:end].decode(errors="replace")
                del connection.unread[: end + 1]
                self._handle_line(connection, line)

    def _handle_line(self, connection: RankConnection, line: str) -> None:
        if not line.startswith("@"):
            if len(connection.dump) < _LONGEST_DUMP:
                connection.dump += line + "\n"
            return
        report = reports.parse(line)
        if isinstance(report, Hello):
            connection.rank = report.rank
            self._by_rank[report.rank].append(connection)
        if report is Note.DUMP_BEGINS:
            connection.dump = ""
        elif report is Note.DUMP_ENDS:
            self.on_dump_ended(connection.pid)
        elif isinstance(report, Question):
            self._on_report(report.rank, connection, report)
        elif report is not None and connection.rank is not None:
            self._on_report(connection.rank, connection, report)

    def _drop(self, connection: RankConnection) -> None:
        connection.is_open = False
        self._open.discard(connection)
        self._loop.unwatch(connection.socket.fileno())
        connection.socket.close()
        if connection.rank is not None:
            self._by_rank[connection.rank].remove(connection)
            self.on_dump_ended(connection.pid)
            self._on_report(connection.rank, connection, Note.CLOSED)
