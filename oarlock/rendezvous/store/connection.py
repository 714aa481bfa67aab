"""Requests to the rendezvous and their replies, from any thread and after a fork."""

import itertools
import os
import threading
from typing import Any

import zmq

from oarlock import linux
from oarlock.errors import Error
from oarlock.rendezvous import protocol
from oarlock.rendezvous.keys import SAME_TOKEN, Keys
from oarlock.rendezvous.sockets import Link, shared_context

_FILELESS = "ipc://@"  # a standalone rendezvous has such an address
_PATIENCE = 300  # seconds that a live server may take over a request that needs no waiting


class ClientSocket:
    """One thread's socket."""

    def __init__(self, address: str, keys: Keys | None = None) -> None:
        self._address = address
        self.has_agent = not (keys or address.startswith(_FILELESS))
        self._link = keys and Link(address, keys, protocol.MAX_MESSAGE)
        self.socket = self._link.socket if self._link else shared_context().socket(zmq.DEALER)
        if not self._link:
            self.socket.linger, self.socket.reconnect_ivl = 0, 10
            self.socket.connect(address)
        self._ids = itertools.count(1)
        self._replies: dict[int, tuple[str, Any] | None] = {}  # None while it is awaited

    def __del__(self) -> None:
        self.socket.close()
        if self._link:
            self._link.monitor.close()

    def send(self, operation: str, *arguments: Any) -> int:
        id = next(self._ids)
        self.socket.send(protocol.encode(id, operation, *arguments))
        self._replies[id] = None
        return id

    def receive(self, id: int, timeout: float) -> tuple[str, Any] | None:
        """The reply's status and value, or None if it does not come in time."""
        while (reply := self._replies[id]) is None:
            if not self.socket.poll(round(timeout * 1000)):
                return None
            answered, status, value = protocol.decode(self.socket.recv())
            answered = answered or id  # 0: the server could not even read the request
            if answered in self._replies:
                self._replies[answered] = status, value
        self.forget(id)
        if reply[0] == protocol.REFUSED:
            raise ValueError(reply[1])
        return reply

    def forget(self, id: int) -> None:
        self._replies.pop(id, None)

    def ask(self, operation: str, *arguments: Any) -> Any:
        id = self.send(operation, *arguments)
        # In slices, so that hours spent suspended count as one second.
        for _ in range(_PATIENCE):
            if reply := self.receive(id, 1):
                return reply[1]
            if not self._may_answer():
                break
        raise Error(f"the rendezvous at {self._address} does not answer; has its job ended?")

    def _may_answer(self) -> bool:
        if self._link:
            if self._link.check() == "refused":
                raise Error(
                    f"whatever is at {self._address} refuses this job's token; {SAME_TOKEN}"
                )
            return self._link.state != "lost"
        path = self._address.removeprefix("ipc://")
        return os.path.exists(path) if self.has_agent else path in linux.unix_socket_paths()


class Connection:
    def __init__(
        self,
        address: str,
        job_id: str,
        rank: int,
        lifeline: object = None,
        keys: Keys | None = None,
    ) -> None:
        self.master = ""  # over TCP, the rendezvous's address as this host sees it
        self._keys = keys
        self._lifeline = lifeline  # open for as long as this is used
        self._address = address
        self._identity = job_id, rank
        self._pid = 0

    def line(self) -> ClientSocket:
        """The calling thread's line, which has joined the job."""
        if self._pid != os.getpid():  # inherited sockets lose messages silently
            self._local = threading.local()
            self._pid = os.getpid()
        if not hasattr(self._local, "line"):
            self._local.line = self.new_line()
        line: ClientSocket = self._local.line
        return line

    def new_line(self) -> ClientSocket:
        line = ClientSocket(self._address, self._keys)
        self.token: bytes = line.ask("join", *self._identity, self._pid)
        return line
