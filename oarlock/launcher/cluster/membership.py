"""An agent's connection to its job's hub, which it may host itself."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from oarlock import linux
from oarlock.env import addresses
from oarlock.env.ports import Ports
from oarlock.env.roles import Roles
from oarlock.env.spec import Spec
from oarlock.env.values import LOOPBACK, join_endpoint
from oarlock.launcher.cluster.peers import Handlers, Loss, Peers, Round
from oarlock.launcher.context import Context
from oarlock.launcher.outcome import Failure, Verdict
from oarlock.rendezvous import protocol, roster
from oarlock.rendezvous.hub import Hub
from oarlock.rendezvous.keys import SAME_TOKEN, keys_from
from oarlock.rendezvous.links import Link, is_readable
from oarlock.rendezvous.roster import Seat, Terms
from oarlock.text import counted, duration

_FIRST_WORD, _LATER_WORDS = 2.0, 30.0  # seconds until a waiting agent says for whom
_FAREWELL = 3.0  # for the others to hear the verdict, before their hub goes


def terms_of(spec: Spec) -> Terms:
    """Hosts may differ in their ranks, devices, paths and arguments."""
    assert spec.cluster
    least, most = spec.cluster.least, spec.cluster.most
    named = "job_id" in spec.sources or spec.cluster.job_id
    words = [word for word in spec.command[:3] if word != "-m"]
    program = words[1] if words[1:] and "python" in os.path.basename(words[0]) else words[0]
    settings = {
        "--job-id": spec.job_id if named else None,
        "--nnodes": f"{least}:{most}" if least < most else least,
        "the script (which may differ under one --job-id)": None
        if named
        else os.path.basename(program),
        "--max-restarts": spec.max_restarts,
        "--timeout": spec.timeout,
        "--stall-timeout": spec.stall_timeout,
        "--exit-timeout": spec.exit_timeout,
    }
    return Terms(least, most, settings)


class Membership:
    def __init__(self, context: Context, handlers: Handlers, token: bytes, terms: Terms) -> None:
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

    @property
    def leaving_ends_job(self) -> bool:
        return bool(self.hub) or not self._cluster.is_elastic

    def open(self) -> None:
        """Returns once it has begun to connect, or has a `failure`, or is told to stop."""
        found: list[tuple[str, str, str]] = []
        threading.Thread(target=self._find_master, args=(found,), daemon=True).start()
        if self._wait(lambda: found):
            try:
                self._connect(*found[0])
            except ValueError as error:
                self.failure = Failure("join", str(error), 2)

    def next_round(self) -> Peers | None:
        earlier = self.peers
        if self._link and not self.failure:
            self.send("join", self._spec.job_id, self._terms, self._seat)
            self._wait(lambda: self.peers is not earlier or self.over is not None)
        return None if self.peers is earlier else self.peers

    def send(self, *message: Any) -> None:
        if self._link and self._link.state in ("connecting", "up"):
            self._link.socket.send(protocol.encode(*message))
            if is_readable(self._link.socket):  # sending can swallow the descriptor's edge
                self._loop.soon(self._receive)

    def leave(self, how: str) -> None:
        if link := self._link:
            self.send("leave", how)
            self._link = None
            for socket in link.sockets:
                self._loop.unwatch(socket.fileno())
            link.close(linger=1 if link.state == "up" else 0)
            if self.peers and not self.peers.verdict:
                self.peers.lose_hub(Loss(self._spec.host.name, how, [], time.monotonic()))

    def close(self) -> None:
        self.leave("has left")
        if hub := self.hub:
            if self.peers and not self._context.orders.kill:
                self._loop.run_until(lambda: hub.is_empty, _FAREWELL)
            hub.serve()
            for descriptor in hub.descriptors:
                self._loop.unwatch(descriptor)
            hub.close()

    def _find_master(self, found: list[tuple[str, str, str]]) -> None:
        """In a thread, as a resolver can stall. A pod's name may take a while to appear."""
        while not found:
            try:
                name = self._cluster.master
                master = addresses.resolve(name or LOOPBACK)
                listening = addresses.to_listen_on(name) if name else addresses.everywhere()
                found.append((master, addresses.route_to(master), listening))
            except OSError as error:
                self._trouble = f" ({error.strerror})"
                time.sleep(0.5)
        self._trouble = ""
        self._loop.soon(lambda: None)

    def _connect(self, master: str, route: str, listening: str) -> None:
        spec, cluster, port = self._spec, self._cluster, self._cluster.port
        own = self._own_address()
        if not cluster.node and not self._context.posted:
            port = self._host_hub(listening)
        self._place = join_endpoint(cluster.master or master, port)
        ports = iter(self._context.ports.endpoints)
        listed = [] if spec.is_front else spec.host.endpoints
        endpoints = [
            (own or route if a == spec.host.address else a, next(ports)) for a, _ in listed
        ]
        self._seat = Seat(
            spec.host.name,
            cluster.node,
            endpoints[: spec.host.nprocs],
            endpoints[spec.host.nprocs :],
            self._context.ports[:3],
            bool(self.hub),
            "" if own else master,
        )
        address = f"tcp://{join_endpoint(master, port)}"
        self._link = Link(address, self._keys, protocol.MAX_MESSAGE, heartbeats=True)
        for socket in self._link.sockets:
            self._loop.watch(socket.fileno(), self._receive)
        self._receive()

    def _own_address(self) -> str:
        """Empty unless the user has chosen it."""
        spec = self._spec
        if "address" in spec.sources or self._cluster.own_address:
            return spec.host.address
        if not spec.interface or spec.is_front:
            return ""
        if not (known := addresses.interfaces()).get(spec.interface):
            choices = ", ".join(f"{name} ({found[0]})" for name, found in known.items() if found)
            raise ValueError(f"{spec.sources['interface']}: {spec.host.name} has only {choices}")
        return known[spec.interface][0]

    def _host_hub(self, own: str) -> int:
        """If the address is this host's and nobody listens there yet. Returns the port."""
        cluster, loop = self._cluster, self._loop
        address = f"tcp://{join_endpoint(own, cluster.port)}"
        linux.allow_descriptors(4 * cluster.most + 10 * self._spec.host.size + 256)
        try:
            self.hub = Hub(address, self._keys, loop.after, self._context.console.say, self._terms)
        except OSError as error:
            if cluster.engine or error.errno not in (
                errno.EADDRINUSE,
                errno.EADDRNOTAVAIL,
                errno.ENODEV,
            ):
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
            return f"the front at {self._place}{self._trouble}; give it a --master that this host reaches"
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
                    word, *fields = protocol.decode(message)
                except ValueError as error:
                    word, fields = "refused", [str(error)]
                self._handle(word, fields)
        if state == "refused":
            self._refuse(f"the token differs, or that is another program's port; {SAME_TOKEN}")
        elif state == "lost" and self._link:
            how = "has died, or this host is cut off from it"
            if self.peers and not self.peers.verdict:
                self.peers.lose_hub(Loss(f"the master at {self._place}", how, [], time.monotonic()))
            self.failure = Failure("host-lost", f"the master at {self._place} {how}", 1)
            self.leave("")

    def _handle(self, word: str, fields: list[Any]) -> None:
        peers = self.peers
        if word == "refused":
            self._refuse(*fields)
        elif word == "present":
            self._presence = fields
        elif word == "over":
            self.over = fields[0]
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
            peers.verdict = Verdict.from_plain(fields[0])

    def _refuse(self, reason: str) -> None:
        summary = f"{self._spec.host.name} cannot join the job at {self._place}: {reason}"
        self.failure = self.failure or Failure("join", summary, 2)
        self.leave("was refused")

    def _begin(
        self, position: int, number: int, restarts: int, job_id: str, instance: str, packed: bytes
    ) -> None:
        (rows, stores), own, self.instance = roster.unpack(packed), self._spec.host, instance
        members = [
            own._replace(
                name=name,
                address=[*ranks, *servers, ("", 0)][0][0],
                nprocs=len(ranks),
                roles=Roles(len(servers), tuple(map(tuple, ranks)), tuple(map(tuple, servers))),
            )
            for name, ranks, servers in rows
        ]
        if not any(member.nprocs for member in members):
            self._refuse("none of its hosts has a trainer")
            return
        with contextlib.suppress(OSError):
            interface = addresses.interface_of(members[position].address)
            members[position] = members[position]._replace(interface=interface)
        master = next(member.address for member in members if member.nprocs)
        spec = self._spec._replace(job_id=job_id, host=members[position], master_addr=master)
        endpoints = tuple(port for _, ranks, servers in rows for _, port in [*ranks, *servers])
        ports = Ports(stores[0], stores[1], stores[2], endpoints)
        round = Round(number, restarts, spec, members, ports, position)
        self.peers = Peers(round, self._loop, self._handlers, self.send)
