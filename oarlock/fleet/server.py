"""A parameter server's sockets and its loop. What it does with a request is in service.py."""

import socket
import sys
from collections.abc import Sequence
from typing import Any

import zmq

from oarlock import interrupts, linux
from oarlock.env.values import join_endpoint
from oarlock.errors import Error
from oarlock.fleet import messages
from oarlock.fleet.checkpoint import Loaded
from oarlock.fleet.config import TrainingConfig
from oarlock.fleet.network import Network
from oarlock.fleet.service import Service
from oarlock.rendezvous import protocol, serving
from oarlock.rendezvous.links import Listener
from oarlock.rendezvous.sockets import bind_unix, poll_timeout
from oarlock.rendezvous.store.messages import Requester

# ZeroMQ queues this many requests from one connection. A healthy trainer has two open at most.
_QUEUED_REQUESTS = 4
_LINGER = 5.0  # A server that ends gives its last replies this many seconds to leave.


class Server:
    """Listens as soon as it is made, and answers trainers once `run` is called."""

    def __init__(self, config: TrainingConfig, loaded: Loaded) -> None:
        linux.allow_descriptors(config.role_info.workers + 256)
        self._network = Network(config.role_info)
        self._service = Service(config, loaded, self._respond)
        self._listener = Listener(messages.MAX_FRAME)
        self._listener.socket.rcvhwm = _QUEUED_REQUESTS
        self._listen(loaded.shard.server)

    def run(self) -> None:
        """Serve until the last trainer has left."""
        poller = zmq.Poller()
        for each in self._listener.sockets:
            poller.register(each, zmq.POLLIN)
        agent_socket = None
        if self._network.exit_feed is not None:
            agent_socket = self._network.exit_feed.socket.socket
            poller.register(agent_socket, zmq.POLLIN)
        # The agent also reports the exits of trainers that never connected.
        gone = set(self._network.exits())
        until_probe = None
        try:
            while True:
                with interrupts.deferred:
                    self._serve()  # What a trainer sent before it went still counts.
                    for trainer in self._service.present & gone:
                        self._service.leave(trainer)
                        if agent_socket is None:
                            print(f"oarlock: warning: trainer {trainer} has died", file=sys.stderr)
                if not self._service.present:
                    return
                ready = dict(poller.poll(poll_timeout(until_probe)))
                if agent_socket in ready:
                    gone.update(self._network.exits())
                if self._listener.monitor in ready or until_probe is not None:
                    gone.update(self._disconnected_trainers())
                    until_probe = self._listener.until_probe()
        finally:
            self._listener.close(_LINGER)

    def _listen(self, server: int) -> None:
        host, port = self._network.host_and_port(server)
        if server in self._network.unix_addresses:
            bind_unix(self._listener.socket, self._network.unix_addresses[server])
        try:
            *_, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            endpoint = join_endpoint(str(socket_address[0]), port)
            self._listener.listen(f"tcp://{endpoint}", self._network.keys)
        except OSError as error:
            self._listener.close()
            raise Error(
                f"server {server} cannot listen on {join_endpoint(host, port)} "
                f"({error.strerror}); give it a free port on an address of its host"
            ) from None

    def _disconnected_trainers(self) -> set[int]:
        trainers = self._service.trainers_by_client
        return {trainers[client] for client in self._listener.absent(trainers)}

    def _serve(self) -> None:
        # Without a limit, busy trainers could keep the loop from noticing that others have gone.
        limit = _QUEUED_REQUESTS * (1 + len(self._service.trainers_by_client))
        serving.serve(self._listener.socket, messages.Request, self._handle, self._refuse, limit)

    def _handle(self, client: bytes, request: messages.Request, frames: Sequence[Any]) -> None:
        self._service.handle(Requester(client, request.id), request.operation, frames)

    def _refuse(self, client: bytes, reason: str) -> None:
        self._respond(Requester(client, 0), messages.Refused(reason), ())

    def _respond(
        self, requester: Requester, answer: messages.Answer, arrays: Sequence[Any]
    ) -> None:
        header = protocol.encode(messages.Reply(requester.id, answer))
        self._listener.send(requester.client, [header, *arrays])
