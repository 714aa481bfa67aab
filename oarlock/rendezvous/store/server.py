"""The socket on which the store answers its ranks."""

from collections.abc import Sequence
from typing import Any

import zmq

from oarlock.rendezvous import protocol, serving
from oarlock.rendezvous.sockets import bind_unix, new_context
from oarlock.rendezvous.store.messages import Answer, RankExit, Refused, Reply, Request, Requester
from oarlock.rendezvous.store.relay import Relay
from oarlock.rendezvous.store.state import StoreState


class StoreServer:
    """Its owner gives it a `state`, and calls `serve` whenever `fileno` is readable."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.state: StoreState | Relay | None = None
        self._context = new_context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.MAXMSGSIZE, protocol.MAX_MESSAGE)
        self._socket.setsockopt(zmq.BACKLOG, 4096)
        bind_unix(self._socket, address)

    def fileno(self) -> int:
        return self._socket.fileno()

    def serve(self) -> None:
        """Answer every request that has come.

        Sending can swallow the descriptor's signal, so also call this after anything else that
        makes the state respond.
        """
        serving.serve(self._socket, Request, self._handle, self._refuse)

    def respond(self, requesters: Sequence[Requester], answer: Answer) -> None:
        for requester in requesters:
            reply = protocol.encode(Reply(requester.id, answer))
            self._socket.send_multipart([requester.client, reply])

    def has_joined(self, rank: int) -> bool:
        return self.state is not None and rank in self.state.ranks_by_pid.values()

    def add_exit(self, exit: RankExit) -> None:
        self.serve()  # What the rank said before it left still counts.
        if self.state is not None:
            self.state.add_exit(exit)
        self.serve()

    def close_state(self) -> None:
        """Drop the state, and with it all that its ranks sent before they ended."""
        if isinstance(self.state, Relay):
            self.state.flush()
        self.state = None
        self.serve()

    def close(self) -> None:
        self._socket.close()
        self._context.term()

    def _handle(self, client: bytes, request: Request, frames: Sequence[Any]) -> None:
        requester = Requester(client, request.id)
        if self.state is None:
            self.respond([requester], Refused("the job's ranks have ended"))
        else:
            self.state.handle(requester, request.operation)

    def _refuse(self, client: bytes, reason: str) -> None:
        self.respond([Requester(client, 0)], Refused(reason))
