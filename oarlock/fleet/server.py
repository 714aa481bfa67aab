"""A server's sockets and its loop."""

import socket
import sys
from collections.abc import Sequence
from typing import Any

import zmq

from oarlock import linux
from oarlock.env.values import join_endpoint
from oarlock.errors import Error
from oarlock.fleet.checkpoint import Loaded
from oarlock.fleet.service import Service
from oarlock.fleet.wire import MAX_HEADER, MAX_MESSAGE, Network, TrainingConfig
from oarlock.rendezvous import protocol
from oarlock.rendezvous.sockets import Listener, is_readable
from oarlock.rendezvous.store.messages import Requester as Request

_QUEUED = 4  # requests from one connection; a trainer that is well has two at most
_LAST_REPLIES = 5.0  # seconds


class Server:
    def __init__(self, terms: TrainingConfig, loaded: Loaded) -> None:
        shard = loaded.shard
        linux.allow_descriptors(terms.seat.workers + 256)
        self._network = Network(terms.seat)
        self._service = Service(terms, loaded, self._reply)
        self._listener = Listener(MAX_MESSAGE)
        self._listener.socket.rcvhwm = _QUEUED
        host, port = self._network.place(shard.server)
        try:
            if path := self._network.local.get(shard.server):
                self._listener.listen(path)
            address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
            self._listener.listen(f"tcp://{join_endpoint(address, port)}", self._network.keys)
        except OSError as error:
            self._listener.close()
            raise Error(
                f"server {shard.server} cannot listen on {join_endpoint(host, port)} "
                f"({error.strerror}); give it a free port on an address of its host"
            ) from None

    def run(self) -> None:
        """Until the last trainer has left."""
        listener, service, feed = self._listener, self._service, self._network.exit_feed
        poller = zmq.Poller()
        for each in *listener.sockets, *([feed.socket.socket] if feed else []):
            poller.register(each, zmq.POLLIN)
        ready: dict[Any, int] = {feed.socket.socket: zmq.POLLIN} if feed else {}
        try:
            while True:
                gone = [service.trainers[key] for key in listener.absent(list(service.trainers))]
                if feed and feed.socket.socket in ready:  # it also knows of those that never came
                    gone += self._network.exits()
                self._serve()
                for trainer in service.present.intersection(gone):
                    service.leave(trainer)
                    if not feed:
                        print(f"oarlock: warning: trainer {trainer} has died", file=sys.stderr)
                if not service.present:
                    return
                delay = listener.until_roll_call()
                ready = dict(poller.poll(None if delay is None else round(delay * 1000) + 1))
        finally:
            listener.close(_LAST_REPLIES)

    def _serve(self) -> None:
        # Not until it is empty, or busy trainers would hide the news of others.
        for _ in range(_QUEUED * (1 + len(self._service.trainers))):
            if not is_readable(self._listener.socket):
                return
            client, header, *frames = self._listener.socket.recv_multipart(copy=False)
            try:
                if len(header) > MAX_HEADER:
                    raise ValueError("the request's header is too large")
                id, operation, *arguments = protocol.decode_fields(header.bytes, at_least=2)
            except ValueError as error:
                self._reply(Request(client.bytes, 0), protocol.REFUSED, str(error), ())
            else:
                self._service.handle(Request(client.bytes, id), operation, arguments, frames)

    def _reply(self, request: Request, status: str, value: Any, arrays: Sequence[Any]) -> None:
        self._listener.send(
            request.client, [protocol.encode_fields(request.id, status, value), *arrays]
        )
