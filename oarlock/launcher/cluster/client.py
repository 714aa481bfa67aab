"""An agent's connection to its job's hub, which it may host itself."""

import errno
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from oarlock import linux
from oarlock.env import addresses
from oarlock.env.values import LOOPBACK, join_endpoint
from oarlock.launcher.cluster.peers import Handlers, Loss, Peers
from oarlock.launcher.cluster.registration import round_of, seat_of
from oarlock.launcher.context import Context
from oarlock.launcher.failure.outcome import Decision, Failure
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub.roster import JobSettings
from oarlock.rendezvous.hub.server import Hub
from oarlock.rendezvous.keys import SAME_TOKEN, keys_from
from oarlock.rendezvous.sockets import Link, is_readable
from oarlock.text import counted, duration

_FIRST_WORD, _LATER_WORDS = 2.0, 30.0  # seconds until a waiting agent says for whom
_ANSWER_WITHIN = 4.0  # or what has the port is no hub
_PAUSE = 0.3
_FAREWELL = 3.0  # for the others to hear the verdict, before its sender or their hub goes


class ClusterClient:
    def __init__(
        self, context: Context, handlers: Handlers, token: bytes, terms: JobSettings
    ) -> None:
        assert context.spec.cluster
        self.hub: Hub | None = None
        self.peers: Peers | None = None
        self.failure: Failure | None = None  # why there will be no next round
        self.over: int | None = None  # the exit code of a job that has ended without this host
        self.instance = ""
        self._context, self._handlers, self._terms = context, handlers, terms
        self._spec, self._cluster, self._loop = context.spec, context.spec.cluster, context.loop
        self._keys = keys_from(token)
        self._link: Link | None = None
        self._place = join_endpoint(self._cluster.master, self._cluster.port)
        self._trouble = ""  # with the master's name or the route to it
        self._presence: list[Any] = []
        self._found: tuple[str, str, str] | None = None  # its address, the route, where to listen
        self._tries = 0
        self._closed = False

    @property
    def leaving_ends_job(self) -> bool:
        return bool(self.hub) or not self._cluster.is_elastic

    def open(self) -> None:
        """Returns once it has begun to connect, or has a `failure`, or is told to stop."""
        threading.Thread(target=self._find_master, daemon=True).start()
        if self._wait(lambda: self._found):
            self._connect()

    def next_round(self) -> Peers | None:
        earlier = self.peers
        if self._found and not self.failure:
            if earlier:
                self._ask_to_join()
            self._wait(lambda: self.peers is not earlier or self.over is not None)
        return None if self.peers is earlier else self.peers

    def send(self, *message: Any) -> None:
        if self._link and self._link.state in ("connecting", "up"):
            self._link.socket.send(protocol.encode_fields(*message))
            if is_readable(self._link.socket):  # sending can swallow the descriptor's edge
                self._loop.soon(self._receive)

    def leave(self, how: str) -> None:
        if link := self._link:
            self.send("leave", how)
            self._link = None
            for socket in link.sockets:
                self._loop.unwatch(socket.fileno())
            link.close(linger=_FAREWELL if link.check() == "up" else 0)
            if self.peers and not self.peers.verdict:
                self.peers.lose_hub(Loss(self._spec.host.name, how, [], time.monotonic()))

    def close(self) -> None:
        if self.hub and self.failure:  # so that those who wait have the same cause
            self.send("give_up", vars(self.failure))
        self.leave("has left")
        self._closed = True
        if hub := self.hub:
            if not self._context.orders.kill:
                self._loop.run_until(lambda: hub.is_empty, _FAREWELL)
            hub.serve()
            for descriptor in hub.descriptors:
                self._loop.unwatch(descriptor)
            hub.close()

    def _find_master(self) -> None:
        """In a thread, as a resolver can stall. A pod's name may take a while to appear."""
        while not self._found:
            try:
                name = self._cluster.master
                master = addresses.resolve(name or LOOPBACK)
                listening = addresses.to_listen_on(name) if name else addresses.everywhere()
                self._found = master, addresses.route_to(master), listening
            except OSError as error:
                self._trouble = f" ({error.strerror})"
                time.sleep(0.5)
        self._trouble = ""
        self._loop.soon(lambda: None)

    def _connect(self, suspicious: bool = False) -> None:
        assert self._found
        (master, route, listening), cluster = self._found, self._cluster
        may_host = not (cluster.node or self._context.posted)
        if self._closed:
            return
        try:
            seat = seat_of(self._spec, self._context.ports, master, route)
            port = self._host_hub(listening, suspicious) if may_host else cluster.port
        except ValueError as error:
            self.failure = Failure("join", str(error), 2)
            return
        self._seat = seat._replace(has_hub=bool(self.hub))
        self._place = join_endpoint(cluster.master or master, port)
        address = f"tcp://{join_endpoint(master, port)}"
        self._link = Link(
            address, self._keys, protocol.MAX_MESSAGE, heartbeats=True, may_linger=True
        )
        for socket in self._link.sockets:
            self._loop.watch(socket.fileno(), self._receive)
        self._ask_to_join()
        self._receive()

    def _ask_to_join(self) -> None:
        self.send("join", self._spec.job_id, self._terms, self._seat)

    def _start_over(self, suspicious: bool = False) -> None:
        """What answered was an earlier job's hub, on its way out."""
        self.leave("has left")
        self._tries += 1
        self._loop.after(_PAUSE, partial(self._connect, suspicious))

    def _check_port(self, tries: int) -> None:
        if tries == self._tries and self._link and self._link.check() == "connecting":
            self._start_over(suspicious=True)

    def _host_hub(self, own: str, suspicious: bool) -> int:
        """If the address is this host's and no other hub is there yet. Returns the port."""
        cluster, loop = self._cluster, self._loop
        address = f"tcp://{join_endpoint(own, cluster.port)}"
        linux.allow_descriptors(4 * cluster.most + 10 * self._spec.host.size + 256)
        try:
            self.hub = Hub(address, self._keys, loop.after, self._context.console.say, self._terms)
        except OSError as error:
            if error.errno == errno.EADDRINUSE and not (cluster.starter or suspicious):
                loop.after(_ANSWER_WITHIN, partial(self._check_port, self._tries))
            elif cluster.starter or error.errno not in (errno.EADDRNOTAVAIL, errno.ENODEV):
                raise ValueError(
                    f"cannot listen on {self._place} ({error.strerror}); "
                    "give --master an address of this host, and a free port"
                ) from None
            return cluster.port
        for descriptor in self.hub.descriptors:
            loop.watch(descriptor, self.hub.serve)
        self.hub.serve()
        return int(self.hub.address.rpartition(":")[2])

    def _wait(self, done: Callable[[], object]) -> bool:
        def over() -> object:
            return done() or self.failure or self._context.orders.stop

        limit, began, pause = self._spec.join_timeout, time.monotonic(), _FIRST_WORD
        while not self._loop.run_until(over, min(pause, limit - self._loop.clock.since(began))):
            self._presence, pause = [], _LATER_WORDS
            if self._link and self._link.state == "up":
                self.send("who")
                self._loop.run_until(lambda: over() or self._presence, _FIRST_WORD)
            if over():
                break
            if self._presence and self._presence[2]:  # it stands by, for as long as the job runs
                began = time.monotonic()
            if self._loop.clock.since(began) >= limit:
                summary = f"waited {duration(limit)} (--join-timeout) for {self._awaited()}"
                self.failure = Failure("join", summary, 124)
            elif not (self._context.posted and self._presence):  # the front says that
                self._context.console.say(f"waiting for {self._awaited()}")
        return bool(done())

    def _awaited(self) -> str:
        cluster = self._cluster
        if not self._presence and self._context.posted:
            return f"the front at {self._place}{self._trouble}; does it need another --master?"
        if not self._presence:
            return f"the master at {self._place}, which node 0 should open{self._trouble}"
        present, missing, spare = self._presence
        if spare:
            return "a place in the job, which is running"
        names = [cluster.hosts[n].label if cluster.hosts else f"node {n}" for n in missing]
        who = ", ".join(names) or counted(max(1, cluster.least - present), "more host")
        needed = f"{cluster.least} to {cluster.most}" if cluster.is_elastic else cluster.most
        return f"{who}{', ...' * (len(names) == 20)} ({present} of {needed} hosts are here)"

    def _receive(self) -> None:
        if not (link := self._link):
            return
        state = link.check()  # first, so that its last messages are read before it counts as lost
        while self._link and is_readable(link.socket):
            if message := link.socket.recv():
                try:
                    word, *fields = protocol.decode_fields(message)
                except ValueError as error:
                    word, fields = "refused", [str(error)]
                self._handle(word, fields)
        if state == "refused":
            self._refuse(f"the token differs, or that is another program's port; {SAME_TOKEN}")
        elif state == "lost" and self._link and not (self.peers or self._context.posted):
            self._start_over()
        elif state == "lost" and self._link:
            how = "has died, or this host is cut off from it"
            if self.peers and not self.peers.verdict:
                self.peers.lose_hub(Loss(f"the master at {self._place}", how, [], time.monotonic()))
            self.failure = self.failure or Failure(
                "host-lost", f"the master at {self._place} {how}", 1
            )
            self.leave("")

    def _handle(self, word: str, fields: list[Any]) -> None:
        peers = self.peers
        if word == "refused":
            self._refuse(*fields)
        elif word == "present":
            self._presence = fields
        elif word == "over":
            self.over = fields[0]
            self.leave("has left")
            self._context.announce(f"the job has ended without this host, with code {self.over}")
        elif word == "busy":
            self._start_over()
        elif word == "given_up":
            self.failure = self.failure or Failure(**fields[0])
            self.leave("has left")
        elif word == "round":
            self._begin(*fields)
        elif word in ("stopping", "growing"):
            self._handlers[word](*fields)
        elif peers and word == "reply":
            peers.on_reply(*fields)
        elif peers and word == "told":
            peers.hear(*fields)
        elif peers and word == "lost":
            peers.lose(*fields)
            self._handlers["lost"](peers.round.members[fields[0]].name)
        elif peers and word == "verdict":
            peers.verdict = Decision.from_plain(fields[0])

    def _refuse(self, reason: str) -> None:
        summary = f"{self._spec.host.name} cannot join the job at {self._place}: {reason}"
        self.failure = self.failure or Failure("join", summary, 2)
        self.leave("was refused")

    def _begin(self, instance: str, *fields: Any) -> None:
        try:
            round = round_of(self._spec, *fields)
        except ValueError as error:
            self._refuse(str(error))
        else:
            # Where the job can do without this host, a bad start need not end it.
            is_newcomer = round.number and not self.peers and not self.leaving_ends_job
            self.peers = Peers(round, self._loop, self._handlers, self.send)
            self.peers.withdraw = self.leave if is_newcomer else None
            self.instance = instance
