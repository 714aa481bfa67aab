"""Serves PMIx, the protocol by which Open MPI starts.

Its wire format is private to the PMIx library, so the MPI's own copy of that is the server. It runs
in a process of its own (`pmix_host.py`), because it starts threads and may crash.
"""

import contextlib
import socket
from collections.abc import Callable, Mapping
from functools import partial

from oarlock import paths
from oarlock.launcher.base import sockets
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.mpi import pmix_messages as messages
from oarlock.launcher.mpi.server import Layout, Observer
from oarlock.launcher.ranks.process import Process
from oarlock.rendezvous import protocol


class PmixServer:
    """It is ready once it has either `variables` or a `problem`, and then calls `on_ready`."""

    def __init__(
        self, loop: Loop, observer: Observer, process: Process, on_ready: Callable[[], None]
    ) -> None:
        self.process = process
        self.variables: dict[int, dict[str, str]] = {}
        self.problem = ""
        self._loop = loop
        self._observer = observer
        self._on_ready = on_ready
        self._reader = protocol.FrameReader(messages.FromHost)
        self._socket, self._theirs = socket.socketpair()

    @property
    def is_ready(self) -> bool:
        return bool(self.variables or self.problem)

    def start(self, library: str, layout: Layout, environ: Mapping[str, str]) -> None:
        """Raises OSError if the process cannot be started."""
        with self._theirs:
            self._theirs.set_inheritable(True)
            command = paths.python_command("oarlock.launcher.mpi.pmix_host")
            self.process.execute([*command, str(self._theirs.fileno())], environ, has_stdin=False)
        self._loop.watch(self._socket.fileno(), self.catch_up)
        name, hosts, sizes, node, folder = layout
        self._send(messages.Begin(library, name, list(hosts), list(sizes), node, folder))

    def catch_up(self) -> None:
        """Handle all that the library has told of so far. It does so before it answers a rank."""
        while not self.problem:
            data = sockets.receive(self._socket, 1 << 20)
            if data is None:
                return
            if not data:
                self._fail("the process that hosts Open MPI's PMIx library has died")
            for message in self._reader.feed(data):
                self._handle(message)

    def close(self) -> None:
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()
        self.process.close()

    def _handle(self, message: messages.FromHost) -> None:
        match message:
            case messages.Serving(variables):
                self.variables = variables
                self._on_ready()
            case messages.CannotServe(reason):
                self._fail(reason)
            case messages.Started(rank):
                self._observer.on_started(rank)
            case messages.Finalized(rank):
                self._observer.on_finalized(rank)
            case messages.Aborted(rank, code):
                self._observer.on_aborted(rank, code, must_kill=False)
            case messages.Logged(rank, text):
                self._observer.on_logged(rank, text)
            case messages.Refused(rank, what):
                self._observer.on_refused(rank, what)
            case messages.Fence(id, name, ranks, data):
                self._observer.fence(name, ranks, data, partial(self._release, id))

    def _release(self, id: int, data: bytes) -> None:
        self._send(messages.Release(id, data))

    def _send(self, message: messages.ToHost) -> None:
        # This cannot block for long, as the other side has a thread that does nothing but read.
        with contextlib.suppress(OSError):
            self._socket.sendall(protocol.frame(message))

    def _fail(self, problem: str) -> None:
        self.problem = problem
        self._loop.unwatch(self._socket.fileno())
        self._on_ready()
