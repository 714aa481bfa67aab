"""The agent's end of the bootstrap: one probe for each Python process that is part of a rank."""

import contextlib
import os
import signal
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from oarlock import linux
from oarlock.launcher import bootstrap
from oarlock.launcher.base import sockets, tree
from oarlock.launcher.base.loop import Loop

BOOTSTRAP_VARIABLE = "OARLOCK_BOOTSTRAP"

_BOOTSTRAP = os.path.dirname(os.path.abspath(bootstrap.__file__))
_LONGEST_DUMP = 1 << 20


def bootstrap_variables(address: str, environ: Mapping[str, str]) -> dict[str, str]:
    """What makes a rank's Python load the bootstrap, which then removes both."""
    path = os.pathsep.join(filter(None, (_BOOTSTRAP, environ.get("PYTHONPATH"))))
    return {BOOTSTRAP_VARIABLE: address, "PYTHONPATH": path}


class RankConnection:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.pid = linux.peer_of(connection)[0]
        self.rank = -1  # until it says hello
        self.dump = ""  # what faulthandler has written lately
        self.dumps = 0  # how many it has finished
        self.unread = bytearray()

    def answer(self, descriptors: Iterable[int] = ()) -> None:
        with contextlib.suppress(OSError):
            socket.send_fds(self.connection, [b"."], list(descriptors))


# Told of each message's word and fields, and of "closed" when the process has gone.
Listener = Callable[[RankConnection, str, list[str]], None]


class RankConnections:
    def __init__(self, loop: Loop, path: str, listener: Listener) -> None:
        self._loop = loop
        self._path = path
        self._listener = listener
        self._door = sockets.listen(path)
        self._all: set[RankConnection] = set()
        self._by_rank: dict[int, list[RankConnection]] = defaultdict(list)
        self._on_dump: list[Callable[[], None]] = []
        loop.watch(self._door.fileno(), self._accept)

    def __len__(self) -> int:
        return len(self._all)

    def address(self, rank: int, stderr: int) -> str:
        return f"{rank}:{os.fstat(stderr).st_ino}:{self._path}"

    def of(self, rank: int) -> list[RankConnection]:
        """A rank's live probes, after handling all that they have said so far."""
        self._accept()
        for probe in list(self._by_rank[rank]):
            self._read(probe)
        return self._by_rank[rank]

    def collect_dumps(
        self, ranks: Iterable[int], done: Callable[[dict[int, list[str]]], None]
    ) -> None:
        """Ask for stacks. Each rank has a dump for each of its Python processes."""
        probes = {rank: list(self.of(rank)) for rank in ranks}
        silent = {probe: probe.dumps for group in probes.values() for probe in group}
        patience = 0.4 + 0.005 * len(silent)

        def check() -> None:
            for probe in [
                p for p, dumps in silent.items() if p.dumps > dumps or p not in self._all
            ]:
                del silent[probe]
            if not silent:
                finish()

        def insist() -> None:
            tree.send((probe.pid for probe in silent), signal.SIGWINCH)
            self._loop.after(patience, finish)  # that kind of dump does not say when it ends

        def finish() -> None:
            if check in self._on_dump:
                self._on_dump.remove(check)
                silent.clear()
                done({rank: [probe.dump for probe in group] for rank, group in probes.items()})

        for probe in silent:
            probe.dump = ""
        tree.send((probe.pid for probe in silent), signal.SIGURG)
        self._on_dump.append(check)
        self._loop.after(patience, insist)
        check()

    def close(self) -> None:
        self._loop.unwatch(self._door.fileno())
        self._door.close()
        for probe in list(self._all):
            self._drop(probe)

    def _accept(self) -> None:
        if self._door.fileno() < 0:
            return
        for connection in sockets.accept_all(self._door):
            probe = RankConnection(connection)
            self._all.add(probe)
            self._loop.watch(connection.fileno(), partial(self._read, probe))
            self._read(probe)

    def _read(self, probe: RankConnection) -> None:
        while probe in self._all:
            try:
                data = probe.connection.recv(1 << 16)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            if not data:
                self._drop(probe)
                return
            probe.unread += data
            while (end := probe.unread.find(b"\n")) >= 0:
                line = probe.unread[:end].decode(errors="replace")
                del probe.unread[: end + 1]
                self._handle(probe, line)

    def _handle(self, probe: RankConnection, line: str) -> None:
        if not line.startswith("@"):
            if len(probe.dump) < _LONGEST_DUMP:
                probe.dump += line + "\n"
            return
        word, *encoded = line[1:].split(" ")
        try:
            fields = [bytes.fromhex(field).decode() for field in encoded]
        except ValueError:  # a crash broke into the message
            return
        if word == "dumping":
            probe.dump = ""
        elif word == "dumped":
            probe.dumps += 1
            self._dumps_changed()
        else:
            if word == "hello":
                probe.rank = int(fields[0])
                self._by_rank[probe.rank].append(probe)
            self._listener(probe, word, fields)

    def _drop(self, probe: RankConnection) -> None:
        self._all.remove(probe)
        self._loop.unwatch(probe.connection.fileno())
        probe.connection.close()
        self._dumps_changed()
        if probe.rank >= 0:
            self._by_rank[probe.rank].remove(probe)
            self._listener(probe, "closed", [])

    def _dumps_changed(self) -> None:
        for check in list(self._on_dump):
            check()
