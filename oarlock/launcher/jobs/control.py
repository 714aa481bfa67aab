"""The control socket, over which a command sends a running agent one request and gets one reply."""

import os
import socket
from functools import partial
from typing import Any

from oarlock.launcher.base import sockets
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.requests import Request, RequestRouter
from oarlock.rendezvous import protocol

_NAME = "control"
_TIMEOUT = 20
OTHER_HOSTS_WITHIN = 15.0  # An agent waits so many seconds for others, whose links may be slow.


class ControlServer:
    """The agent's end of the socket."""

    def __init__(self, loop: Loop, folder: str, requests: RequestRouter) -> None:
        self._loop = loop
        self._requests = requests
        self._listener = sockets.Listener(socket_path(folder))
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for connection in sockets.accept_all(self._listener):
            self._loop.watch(connection.fileno(), partial(self._read_request, connection))

    def _read_request(self, connection: socket.socket) -> None:
        self._loop.unwatch(connection.fileno())
        try:
            request = protocol.decode(connection.recv(4096), Request)
        except (OSError, protocol.Refusal):
            self._reply(connection, None)
        else:
            self._requests.submit(request, partial(self._reply, connection))

    def _reply(self, connection: socket.socket, value: Any) -> None:
        self._loop.write_and_close(connection.detach(), protocol.encode(value))


def socket_path(folder: str) -> str:
    return os.path.join(folder, _NAME)


def find_agents() -> list[str]:
    """Return the control sockets of this user's running jobs, wherever their TMPDIR is."""
    found = []
    for path in sorted(sockets.find(_NAME)):
        if connection := sockets.connect(path):
            connection.close()
            found.append(path)
    return found


def ask(path: str, request: Request, expected: Any, timeout: float | None = _TIMEOUT) -> Any:
    """Return an agent's reply, or None if its job has just ended or it does not answer.

    Raises protocol.VersionMismatch if another release of oarlock started the job.
    """
    agent = sockets.connect(path)
    if agent is None:
        return None
    try:
        with agent:
            agent.settimeout(timeout)
            agent.sendall(protocol.encode(request))
            with agent.makefile("rb") as stream:
                return protocol.decode(stream.read(), expected)
    except protocol.VersionMismatch:
        raise
    except (OSError, protocol.Refusal):
        return None
