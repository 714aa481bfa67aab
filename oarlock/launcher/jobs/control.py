"""How `oarlock ps` and `oarlock stacks` talk to running agents: one request, one reply."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from oarlock import linux
from oarlock.launcher.base import sockets
from oarlock.launcher.base.loop import Loop
from oarlock.rendezvous import protocol

_NAME = "control"
_TIMEOUT = 20

Handler = Callable[[Callable[[Any], None]], None]  # is given the function to reply with


class Control:
    def __init__(self, loop: Loop, folder: str, handlers: Mapping[str, Handler]) -> None:
        self._loop = loop
        self._handlers = handlers
        self._listener = sockets.listen(os.path.join(folder, _NAME))
        loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        for connection in sockets.accept_all(self._listener):
            self._loop.watch(connection.fileno(), partial(self._answer, connection))

    def _answer(self, connection: socket.socket) -> None:
        self._loop.unwatch(connection.fileno())
        try:
            handler = self._handlers[protocol.decode_fields(connection.recv(256))[0]]
        except (OSError, ValueError, KeyError, TypeError):
            _reply(connection, None)
        else:
            handler(partial(_reply, connection))


def _reply(connection: socket.socket, answer: Any) -> None:
    def send() -> None:
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_TIMEOUT)
            connection.sendall(protocol.encode_fields(answer))

    threading.Thread(target=send, daemon=True).start()  # the asker may be slow to read


def find_agents() -> list[str]:
    """The control sockets of this user's running jobs, wherever their TMPDIR is."""
    found = []
    for path in linux.unix_socket_paths():
        folder, name = os.path.split(path)
        if name == _NAME and os.path.basename(folder).startswith(sockets.PREFIX):
            with contextlib.suppress(OSError):
                if os.stat(folder).st_uid == os.geteuid():
                    found.append(path)
    return sorted(found)


def ask(path: str, request: str, timeout: float = _TIMEOUT) -> Any:
    """None if the job has ended in the meantime, or its agent does not answer."""
    with socket.socket(socket.AF_UNIX) as agent, contextlib.suppress(OSError, ValueError):
        agent.settimeout(timeout)
        agent.connect(path)
        agent.sendall(protocol.encode_fields(request))
        return protocol.decode_fields(b"".join(iter(partial(agent.recv, 1 << 16), b"")))[0]
    return None
