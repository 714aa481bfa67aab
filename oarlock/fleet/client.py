"""A trainer's connections: one request to several servers at once, and the wait for all."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import zmq

from oarlock import linux
from oarlock.env.rank_id import RankId
from oarlock.env.values import join_endpoint
from oarlock.errors import Error
from oarlock.fleet.roles import RoleInfo
from oarlock.fleet.wire import MAX_MESSAGE, Network
from oarlock.rendezvous import protocol
from oarlock.rendezvous.keys import SAME_TOKEN
from oarlock.rendezvous.sockets import Link, is_readable
from oarlock.rendezvous.store.messages import RankExit
from oarlock.rendezvous.store.wait import DEFAULT_TIMEOUT, Wait

_NEWS = 300  # milliseconds for the agent to say how a server ended, or a server who is late


class Message(NamedTuple):
    value: Any = ()  # of a request, its arguments
    frames: Sequence[Any] = ()


class Client:
    def __init__(self, seat: RoleInfo) -> None:
        self.servers = range(len(seat.server_endpoints))
        linux.allow_descriptors(8 * len(self.servers) + 256)
        self._endpoints = seat.server_endpoints
        self._network = network = Network(seat)
        self._links = [
            Link(network.local[n], None, MAX_MESSAGE)
            if n in network.local
            else Link(f"tcp://{join_endpoint(*network.place(n))}", network.keys, MAX_MESSAGE)
            for n in self.servers
        ]
        self._poller = zmq.Poller()
        for link in self._links:
            for socket in link.sockets:
                self._poller.register(socket, zmq.POLLIN)
        self._ids = itertools.count(1, 2)  # the next number asks who holds that request up
        self._lock = threading.Lock()
        self.timeout = DEFAULT_TIMEOUT
        self.closed = False
        self.copies = False  # once Python is exiting, pyzmq cannot borrow an array

    def ask_all(self, call: str, operation: str, *arguments: Any) -> dict[int, Message]:
        return self.ask(call, operation, dict.fromkeys(self.servers, Message(arguments)))

    def ask(self, call: str, operation: str, requests: Mapping[int, Message]) -> dict[int, Message]:
        """By server. `call` is what errors and `oarlock ps` call it."""
        with self._lock:
            if self.closed:
                raise Error(f"{call} needs the servers, and this trainer has left them")
            id, feed = next(self._ids), self._network.exit_feed
            for server, (arguments, frames) in requests.items():
                header = protocol.encode_fields(id, operation, *arguments)
                self._links[server].socket.send_multipart([header, *frames], copy=self.copies)
            wait = Wait(feed.socket if feed else None, call, self.timeout)
            try:
                replies = self._collect(id, set(requests), wait)
            finally:
                wait.done()
        for server, (status, (value, _)) in sorted(replies.items()):
            if status != protocol.OK:
                raise Error(f"server {server} refused {call}: {value}")
        return {server: reply for server, (_, reply) in sorted(replies.items())}

    def close(self) -> None:
        self.closed = True
        for link in self._links:
            link.close()

    def _collect(self, id: int, awaited: set[int], wait: Wait) -> dict[int, tuple[str, Message]]:
        replies: dict[int, tuple[str, Message]] = {}
        absent: list[int] = []  # the trainers that the servers wait for
        asked = False
        while True:
            ready = dict(self._poller.poll(round(wait.until_check() * 1000)))
            for server, link in enumerate(self._links):
                if link.monitor in ready:
                    link.check()
                while link.socket in ready and is_readable(link.socket):
                    header, *frames = link.socket.recv_multipart(copy=False)
                    if not len(header):
                        continue
                    answered, status, value = protocol.decode_fields(header.bytes)
                    if answered in (id, 0):
                        replies[server] = status, Message(value, frames)
                        awaited.discard(server)
                    elif answered == id + 1 and status == protocol.OK:
                        absent = absent or value
            if not awaited:
                return replies
            self._check_alive(awaited, wait)
            if wait.until_check():
                continue
            if not asked:  # a quick look first, to name a slow trainer and not its server
                connected = [n for n in awaited if self._links[n].state == "up"]
                for server in connected:
                    self._links[server].socket.send(protocol.encode_fields(id + 1, "missing"))
                asked = True
                if connected and self._poller.poll(_NEWS):
                    continue
            wait.check(absent or [RankId("server", server).number for server in sorted(awaited)])
            absent, asked = [], False

    def _check_alive(self, awaited: set[int], wait: Wait) -> None:
        feed = self._network.exit_feed
        for server in sorted(awaited):
            link, place = self._links[server], self._endpoints[server]
            if link.state == "refused":
                raise Error(
                    f"whatever is at {place} does not accept this job's token; "
                    f"if it is server {server}, {SAME_TOKEN}"
                )
            if link.state != "lost" and (link.state == "up" or wait.until_check()):
                continue
            rank = RankId("server", server).number
            if feed and link.state == "lost" and rank not in self._network.exits():
                feed.socket.socket.poll(_NEWS)
            exit = self._network.exits().get(rank)
            if (exit or link.state == "lost") and not link.socket.poll(0):
                how = f"at {place} has died, or cannot be reached"
                raise wait.lost([exit or RankExit(rank, None, how)])
