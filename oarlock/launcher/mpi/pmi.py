"""Serves PMI-1, the protocol by which MPICH and Intel MPI start.

Each rank has a socket, on which it sends lines such as `cmd=put kvsname=x key=a value=b`, and gets
a line in return. Ranks put their addresses, meet in a barrier, and get those of the others.
"""

import contextlib
import itertools
import socket
from collections.abc import Callable
from functools import partial

from oarlock.launcher.base import sockets
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.mpi.server import Layout, Observer

_LONGEST_VALUE = 1024
_LONGEST_LINE = 1 << 16
_NAME_REQUESTS = {
    "publish_name": ("publish_result", "MPI_Publish_name"),
    "unpublish_name": ("unpublish_result", "MPI_Unpublish_name"),
    "lookup_name": ("lookup_result", "MPI_Lookup_name"),
}


class _Client:
    def __init__(self, rank: int, connection: socket.socket) -> None:
        self.rank = rank
        self.socket = connection
        self.unread = b""
        self.spawn: dict[str, str] | None = None  # This request alone has a line for each field.

    def send(self, reply: str) -> None:
        with contextlib.suppress(OSError):  # The rank's exit will be noticed anyway.
            self.socket.send(f"cmd={reply}\n".encode("latin-1"))


class PmiServer:
    def __init__(self, loop: Loop, layout: Layout, observer: Observer) -> None:
        self._loop = loop
        self._layout = layout
        self._observer = observer
        self._clients: set[_Client] = set()
        self._in_barrier: dict[int, _Client] = {}
        self._values: dict[str, str] = {}
        self._unshared: list[str] = []  # These keys have been put since the last barrier.
        mapping = describe_mapping(layout)
        self.has_mapping = len(mapping) < _LONGEST_VALUE
        if self.has_mapping:  # Without it, the ranks compare their hosts' names.
            self._values["PMI_process_mapping"] = mapping
        self._handlers: dict[str, Callable[[_Client, dict[str, str]], None]] = {
            "init": self._init,
            "put": self._put,
            "get": self._get,
            "barrier_in": self._barrier,
            "finalize": self._finalize,
            "abort": self._abort,
        }
        self._constants = {
            "get_maxes": f"maxes kvsname_max=256 keylen_max=64 vallen_max={_LONGEST_VALUE}",
            "get_appnum": "appnum appnum=0",
            "get_my_kvsname": f"my_kvsname kvsname={layout.name}",
            "get_universe_size": f"universe_size size={layout.size}",
        }

    def add(self, rank: int, connection: socket.socket) -> None:
        client = _Client(rank, connection)
        connection.setblocking(False)
        self._clients.add(client)
        self._loop.watch(connection.fileno(), partial(self._read, client))

    def catch_up(self, rank: int) -> None:
        """Handle all that a rank has sent so far."""
        for client in [client for client in self._clients if client.rank == rank]:
            self._read(client)

    def close(self) -> None:
        for client in list(self._clients):
            self._drop(client)

    def _read(self, client: _Client) -> None:
        data = sockets.receive(client.socket, _LONGEST_LINE)
        if data is None:
            return
        *lines, client.unread = (client.unread + data).split(b"\n")
        for line in lines:
            self._handle(client, line.decode("latin-1"))
        if not data or len(client.unread) > _LONGEST_LINE:
            self._drop(client)

    def _drop(self, client: _Client) -> None:
        if client in self._clients:
            self._clients.remove(client)
            self._loop.unwatch(client.socket.fileno())
            client.socket.close()

    def _handle(self, client: _Client, line: str) -> None:
        if client.spawn is not None or line.startswith("mcmd=spawn"):
            self._read_spawn(client, line)
            return
        pairs = [word.partition("=") for word in line.split()]
        fields = {name: value for name, _, value in pairs}
        command = fields.get("cmd", "")
        if command in self._handlers:
            self._handlers[command](client, fields)
        elif command in self._constants:
            client.send(self._constants[command])
        elif command in _NAME_REQUESTS:
            reply, call = _NAME_REQUESTS[command]
            self._observer.on_refused(client.rank, call)
            client.send(f"{reply} info=ok rc=1 msg=oarlock_has_no_name_service")
        else:  # No reply would be understood, and without one the rank would wait for ever.
            self._observer.on_refused(client.rank, f"the PMI request {line[:40]!r}")
            self._drop(client)

    def _read_spawn(self, client: _Client, line: str) -> None:
        """MPI_Comm_spawn_multiple sends a request for each program, and expects one reply."""
        fields = client.spawn or {}
        name, _, value = line.strip().partition("=")
        client.spawn = fields | {name: value}
        if name == "endcmd":
            client.spawn = None
            if fields.get("spawnssofar") == fields.get("totspawns"):
                self._observer.on_refused(client.rank, "MPI_Comm_spawn")
                client.send("spawn_result rc=-1")

    def _init(self, client: _Client, fields: dict[str, str]) -> None:
        if fields.get("pmi_version") != "1":
            self._observer.on_refused(client.rank, f"version {fields.get('pmi_version')} of PMI")
            client.send("response_to_init pmi_version=1 pmi_subversion=1 rc=-1")
            return
        self._observer.on_started(client.rank)
        client.send("response_to_init pmi_version=1 pmi_subversion=1 rc=0")

    def _put(self, client: _Client, fields: dict[str, str]) -> None:
        key = fields.get("key", "")
        self._values[key] = fields.get("value", "")
        self._unshared.append(key)
        client.send("put_result rc=0 msg=success")

    def _get(self, client: _Client, fields: dict[str, str]) -> None:
        value = self._values.get(fields.get("key", ""))
        if value is None:
            client.send("get_result rc=-1 msg=key_not_found value=unknown")
        else:
            client.send(f"get_result rc=0 msg=success value={value}")

    def _barrier(self, client: _Client, fields: dict[str, str]) -> None:
        self._in_barrier[client.rank] = client
        if len(self._in_barrier) < self._layout.sizes[self._layout.node]:
            return
        clients, self._in_barrier = list(self._in_barrier.values()), {}
        lines = "".join(f"{key} {self._values[key]}\n" for key in self._unshared)
        self._unshared = []

        def release(data: bytes) -> None:
            for line in data.decode("latin-1").split("\n")[:-1]:
                key, _, value = line.partition(" ")
                self._values[key] = value
            for each in clients:
                each.send("barrier_out")

        self._observer.fence("barrier", (), lines.encode("latin-1"), release)

    def _finalize(self, client: _Client, fields: dict[str, str]) -> None:
        self._observer.on_finalized(client.rank)
        client.send("finalize_ack")

    def _abort(self, client: _Client, fields: dict[str, str]) -> None:
        code = 1
        with contextlib.suppress(ValueError):
            code = int(fields.get("exitcode", ""))
        # MPICH would return from MPI_Abort, and go on with the program.
        self._observer.on_aborted(client.rank, code, must_kill=True)
        self._drop(client)


def describe_mapping(layout: Layout) -> str:
    """Say which ranks share a host. Each triple has a first host, a count, and ranks on each."""
    triples = []
    first = 0
    for size, run in itertools.groupby(layout.sizes):
        count = len(list(run))
        triples.append(f"({first},{count},{size})")
        first += count
    return f"(vector,{','.join(triples)})"
