"""The control socket, over which a command sends a running agent one request and gets one reply."""

import contextlib
import os
import socket
import threading
from functools import partial
from typing import Any

from oarlock import linux
from oarlock.launcher.base import sockets
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.requests import Request, RequestRouter
from oarlock.rendezvous import protocol

_NAME = "control"
_TIMEOUT = 20


class ControlServer:
    """The agent's end of the socket."""

    def __init__(self, loop: Loop, folder: str, requests: RequestRouter) -> None:
        self._loop = loop
        self._requests = requests
        self._listener = sockets.listen(os.path.join(folder, _NAME))
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for connection in sockets.accept_all(self._listener):
            self._loop.watch(connection.fileno(), partial(self._read_request, connection))

    def _read_request(self, connection: socket.socket) -> None:
        self._loop.unwatch(connection.fileno())
        try:
            request = protocol.decode(connection.recv(4096), Request)
        except (OSError, protocol.Refusal):
            _reply(connection, None)
        else:
            self._requests.submit(request, partial(_reply, connection))


def _reply(connection: socket.socket, value: Any) -> None:
    data = protocol.encode(value)

    def send() -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_TIMEOUT)
            connection.sendall(data)

    # The command may be slow to read, and that must not hold up the agent's loop.
    threading.Thread(target=send, daemon=True).start()


def find_agents() -> list[str]:
    """Return the control sockets of this user's running jobs, wherever their TMPDIR is."""
    found = []
    for path in linux.unix_socket_paths():
        folder, name = os.path.split(path)
        if name == _NAME and os.path.basename(folder).startswith(sockets.PREFIX):
            with contextlib.suppress(OSError):
                if os.stat(folder).st_uid == os.geteuid():
                    found.append(path)
    return sorted(found)


def ask(path: str, request: Request, expected: Any, timeout: float = _TIMEOUT) -> Any:
    """Return an agent's reply, or None if its job has just ended or it does not answer.

    Raises protocol.VersionMismatch if another release of oarlock started the job.
    """
    try:
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(timeout)
            agent.connect(path)
            agent.sendall(protocol.encode(request))
            with agent.makefile("rb") as stream:
                return protocol.decode(stream.read(), expected)
    except protocol.VersionMismatch:
        raise
    except (OSError, protocol.Refusal):
        return None
