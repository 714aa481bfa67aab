"""The rendezvous's socket. Its host calls `serve` whenever `fileno` is readable."""

from collections.abc import Callable
from typing import Any

import zmq

from oarlock.rendezvous import protocol
from oarlock.rendezvous.protocol import RankExit
from oarlock.rendezvous.store.relay import Relay
from oarlock.rendezvous.store.state import Reply, Request, State


class Server:
    def __init__(self, address: str, make_state: Callable[[Reply], State | Relay]) -> None:
        self._state = make_state(self._reply)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.MAXMSGSIZE, protocol.MAX_MESSAGE)
        self._socket.setsockopt(zmq.BACKLOG, 4096)
        self._socket.bind(address)

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_member(self, rank: int) -> bool:
        return rank in self._state.members.values()

    def serve(self) -> None:
        # ZeroMQ's descriptor signals an edge, so everything must be read now.
        while int(self._socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
            client, *_, message = self._socket.recv_multipart()
            try:
                id, operation, *arguments = protocol.decode(message, at_least=2)
            except ValueError as error:
                self._reply(Request(client, 0), protocol.REFUSED, str(error))
            else:
                self._state.handle(Request(client, id), operation, arguments)

    def depart(self, departure: RankExit) -> None:
        self.serve()  # what it said before it left still counts
        self._state.depart(departure)
        self.serve()  # sending can swallow the edge

    def pass_on(self, client: bytes, id: int, status: str, value: Any) -> None:
        """The hub's reply to a request that was relayed."""
        if not self._socket.closed:
            self._reply(Request(client, id), status, value)
            self.serve()

    def close(self) -> None:
        self._socket.close()
        self._context.term()

    def _reply(self, request: Request, status: str, value: Any) -> None:
        self._socket.send_multipart([request.client, protocol.encode(request.id, status, value)])
