"""A trainer's connections to the servers. It asks several at once, and waits for all of them."""

import errno
import itertools
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import zmq

from oarlock import interrupts, linux
from oarlock.env import addresses
from oarlock.env.rank_id import RankId
from oarlock.env.values import join_endpoint
from oarlock.errors import Error
from oarlock.fleet import messages
from oarlock.fleet.network import Network
from oarlock.fleet.roles import RoleInfo
from oarlock.kernels.peers.members import LONGEST_OUTAGE
from oarlock.rendezvous import protocol
from oarlock.rendezvous.keys import SAME_TOKEN
from oarlock.rendezvous.links import Link
from oarlock.rendezvous.sockets import is_readable, send_frames
from oarlock.rendezvous.store.connection import ClientSocket
from oarlock.rendezvous.store.messages import RankExit
from oarlock.rendezvous.store.wait import DEFAULT_TIMEOUT, Wait

# The agent gets this long to say how a server ended, and a server to say which trainer is late.
_EXPLANATION_MS = 300


class Message(NamedTuple):
    """An operation or an answer from messages.py, and the arrays that travel with it."""

    body: Any
    frames: Sequence[Any] = ()


class _OpenRequest:
    """A request that some servers have yet to answer."""

    def __init__(self, id: int, question_id: int, servers: Iterable[int]) -> None:
        self.id = id
        self.question_id = question_id  # A FindMissing about this request carries this id.
        self.awaited = set(servers)
        self.answers: dict[int, Message] = {}
        self.late_trainers: list[int] = []  # A server has said that it waits for these.

    def add_reply(self, server: int, reply: messages.Reply, frames: Sequence[Any]) -> None:
        """Take in a reply. One to an earlier request, which was interrupted, is dropped."""
        if reply.id in (self.id, 0):
            self.answers[server] = Message(reply.answer, frames)
            self.awaited.discard(server)
        elif reply.id == self.question_id and isinstance(reply.answer, messages.Missing):
            self.late_trainers = self.late_trainers or reply.answer.trainers

    def ranks_at_fault(self) -> list[int]:
        """Return the late trainers if a server has named any, and otherwise the silent servers."""
        if self.late_trainers:
            return self.late_trainers
        return [RankId("server", server).number for server in sorted(self.awaited)]


class Client:
    """Holds one connection to each server. Threads take turns, one request at a time.

    A signal handler runs only between requests or in a long wait, where it may make its own.
    """

    def __init__(self, role_info: RoleInfo) -> None:
        self.servers = range(len(role_info.server_endpoints))
        self.timeout = DEFAULT_TIMEOUT
        self.closed = False
        self.copies_arrays = False  # Once Python is exiting, pyzmq cannot borrow an array.
        linux.allow_descriptors(8 * len(self.servers) + 256)
        self._endpoints = role_info.server_endpoints
        self._network = Network(role_info)
        self._agent: ClientSocket | None = None
        if self._network.exit_feed is not None:
            self._agent = self._network.exit_feed.socket
        self._links = [self._connect(server) for server in self.servers]
        self._no_route_since: dict[int, float] = {}
        self._poller = zmq.Poller()
        for link in self._links:
            for socket in link.sockets:
                self._poller.register(socket, zmq.POLLIN)
        self._ids = itertools.count(1)
        self._lock = interrupts.DeferringLock(patient=True)
        self._open_requests: list[_OpenRequest] = []  # All but the first are a signal handler's.
        self._frames_in_use: list[tuple[weakref.ref[Any], zmq.Frame]] = []

    def ask_all(self, call: str, operation: messages.Operation) -> dict[int, Message]:
        """Make the same request of every server."""
        return self.ask(call, dict.fromkeys(self.servers, Message(operation)))

    def ask(self, call: str, requests: Mapping[int, Message]) -> dict[int, Message]:
        """Send each server its request, and return the answers by server, in order.

        `call` is how errors and `oarlock ps` describe what the trainer is waiting in. Raises Error
        if a server refuses.
        """
        with self._lock:
            self._check_open(call)
            self._frames_in_use = [each for each in self._frames_in_use if each[0]() is not None]
            request = _OpenRequest(next(self._ids), next(self._ids), requests)
            for server, message in requests.items():
                self._send(server, request.id, message)
            wait = Wait(self._agent, call, self.timeout)
            self._open_requests.append(request)
            try:
                self._await_answers(call, request, wait)
            finally:
                self._open_requests.pop()
                wait.done()
        answers = dict(sorted(request.answers.items()))
        for server, answer in answers.items():
            if isinstance(answer.body, messages.Refused):
                raise Error(f"server {server} refused {call}: {answer.body.reason}")
        return answers

    @interrupts.defer
    def close(self) -> None:
        self.closed = True
        for link in self._links:
            link.close()

    def _check_open(self, call: str) -> None:
        if self.closed:
            raise Error(f"{call} needs the servers, and this trainer has left them")

    def _connect(self, server: int) -> Link:
        network = self._network
        if server in network.unix_addresses:
            return Link(network.unix_addresses[server], None, messages.MAX_FRAME)
        address = f"tcp://{join_endpoint(*network.host_and_port(server))}"
        return Link(address, network.keys, messages.MAX_FRAME)

    def _send(self, server: int, id: int, message: Message) -> None:
        header = protocol.encode(messages.Request(id, message.body))
        socket = self._links[server].socket
        send_frames(socket, [header, *message.frames], copy=self.copies_arrays)

    def _await_answers(self, call: str, request: _OpenRequest, wait: Wait) -> None:
        has_asked_who_is_late = False
        while True:
            self._receive(wait.until_delivery())
            if request.awaited:
                interrupts.deliver()
                self._check_open(call)
            if not request.awaited:
                return
            for server in sorted(request.awaited):
                self._check_alive(server, wait)
            if wait.until_check() > 0:
                continue
            # The servers are asked first, so that a slow trainer is named and not its server.
            if not has_asked_who_is_late:
                has_asked_who_is_late = True
                if self._ask_who_is_late(request):
                    continue
            wait.check(request.ranks_at_fault())
            request.late_trainers = []
            has_asked_who_is_late = False

    def _receive(self, timeout: float) -> None:
        """Wait until something arrives or a connection changes, and take in all that has."""
        ready = dict(self._poller.poll(round(timeout * 1000)))
        for server, link in enumerate(self._links):
            if link.monitor in ready:
                link.check()
            if link.socket not in ready:
                continue
            while is_readable(link.socket):
                header, *frames = link.socket.recv_multipart(copy=False)
                if not len(header):  # An empty message only tests whether the connection is open.
                    continue
                reply = protocol.decode(header.bytes, messages.Reply)
                arrays = [self._lend(frame) for frame in frames]
                for request in self._open_requests:
                    request.add_reply(server, reply, arrays)

    def _lend(self, frame: Any) -> Any:
        """Return a frame's bytes as an array, without a copy.

        A frame's destructor runs signal handlers and discards their exceptions. So the frame is
        kept until a later request finds the array gone, and frees it with signals deferred.
        """
        array = np.frombuffer(frame, np.uint8)
        self._frames_in_use.append((weakref.ref(array), frame))
        return array

    def _ask_who_is_late(self, request: _OpenRequest) -> bool:
        """Ask the silent servers whom they wait for. Return whether anything came back in time."""
        connected = [server for server in request.awaited if self._links[server].state == "up"]
        if not connected:
            return False
        for server in connected:
            self._send(server, request.question_id, Message(messages.FindMissing()))
        return bool(self._poller.poll(_EXPLANATION_MS))

    def _check_alive(self, server: int, wait: Wait) -> None:
        """Raise an error if a server can never answer."""
        link = self._links[server]
        endpoint = self._endpoints[server]
        if link.state == "up":
            return
        if link.state == "refused":
            raise Error(
                f"whatever is at {endpoint} does not accept this job's token; "
                f"if it is server {server}, {SAME_TOKEN}"
            )
        if link.state == "connecting" and wait.until_check() > 0:
            return
        rank = RankId("server", server).number
        exit = self._network.exits().get(rank)
        if exit is None and link.state == "lost":
            exit = self._explain_loss(rank, endpoint)
        if exit is None and self._is_out_of_reach(server):
            exit = RankExit(rank, None, "is on a host to which there is no route")
        # A server's last reply may still be unread, and then the request can finish after all.
        if exit is not None and not link.socket.poll(0):
            raise wait.lost([exit])

    def _is_out_of_reach(self, server: int) -> bool:
        """ZeroMQ would try to connect for ever, and leave no connection for the agent to see."""
        # Without an agent, this trainer may have been started before the network is up.
        if self._agent is None or server in self._network.unix_addresses:
            return False
        host, _ = self._network.host_and_port(server)
        try:
            addresses.route_to(addresses.resolve(host))
        except OSError as error:
            if error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH):
                now = time.monotonic()
                return now - self._no_route_since.setdefault(server, now) >= LONGEST_OUTAGE
        self._no_route_since.pop(server, None)
        return False

    def _explain_loss(self, rank: int, endpoint: str) -> RankExit:
        """Say how a server whose connection has closed ended, in the agent's words if it can."""
        if self._agent is not None:
            self._agent.socket.poll(_EXPLANATION_MS)
        unexplained = RankExit(rank, None, f"at {endpoint} has died, or cannot be reached")
        return self._network.exits().get(rank, unexplained)
