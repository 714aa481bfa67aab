"""An agent's socket to its job's hub. The agent on the master's address hosts that hub itself."""

import errno
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from oarlock import linux
from oarlock.env import addresses
from oarlock.env.cluster import Cluster
from oarlock.env.values import LOOPBACK, join_endpoint
from oarlock.errors import MachineError, SettingError
from oarlock.launcher.base.loop import Loop
from oarlock.rendezvous import liveness, protocol
from oarlock.rendezvous.hub import messages
from oarlock.rendezvous.hub.messages import FromHub, JobSettings, ToHub
from oarlock.rendezvous.hub.server import Hub
from oarlock.rendezvous.keys import SAME_TOKEN, Keys
from oarlock.rendezvous.links import Link
from oarlock.rendezvous.sockets import in_pieces, is_readable, send_frames

# All of these are in seconds.
_ANSWER_WITHIN = 4.0  # If whatever holds the master's port takes longer, it is no hub.
_RETRY_AFTER = 0.3
_LAST_MESSAGES = 3.0  # The others get at least this long to hear the decision before we go.


class Master(NamedTuple):
    address: str
    route: str  # This is the address of this host on the way to the master.
    listen_on: str  # The hub listens here, if this host turns out to be the master.


class Owner(Protocol):
    """What a HubConnection tells the client that uses it."""

    def on_connecting(self, master: Master) -> None:
        """A new socket has been made. What is sent now is delivered once the hub is up."""

    def on_message(self, message: FromHub) -> None: ...

    def on_connection_lost(self) -> None: ...

    def on_cannot_host(self, error: SettingError) -> None: ...


class HubConnection:
    """With `hosting`, the agent tries to host a hub for a job with those settings."""

    def __init__(
        self,
        loop: Loop,
        cluster: Cluster,
        keys: Keys,
        hosting: JobSettings | None,
        say: Callable[[str], None],
        owner: Owner,
    ) -> None:
        if not cluster.master:
            _require_loopback()
        self.hub: Hub | None = None
        self.master: Master | None = None
        self.port = cluster.port
        self.place = join_endpoint(cluster.master, cluster.port)  # Messages call the hub this.
        self.lookup_problem = ""  # This says why the master cannot be found so far.
        self._loop = loop
        self._cluster = cluster
        self._keys = keys
        self._hosting = hosting
        self._say = say
        self._owner = owner
        self._link: Link | None = None
        self._is_closed = False

    @property
    def is_up(self) -> bool:
        return self._link is not None and self._link.state == "up"

    def find_master(self) -> None:
        """Begin to look up `master`. That is done in a thread, because a resolver can stall."""
        threading.Thread(target=self._look_up_master, daemon=True).start()

    def connect(self, may_share_port: bool = True) -> None:
        """Connect to the master, which must have been found."""
        assert self.master
        if self._is_closed:
            return
        port_is_taken = False
        if self._hosting is not None:
            try:
                port_is_taken = self._try_to_host(self.master.listen_on, may_share_port)
            except SettingError as error:
                self._owner.on_cannot_host(error)
                return
        if self.hub:
            self.port = self.hub.port
        self.place = join_endpoint(self._cluster.master or self.master.address, self.port)
        address = f"tcp://{join_endpoint(self.master.address, self.port)}"
        link = Link(address, self._keys, protocol.MAX_MESSAGE, heartbeats=True, may_linger=True)
        self._link = link
        for socket in link.sockets:
            self._loop.watch(socket.fileno(), self._receive)
        if port_is_taken:
            self._loop.after(_ANSWER_WITHIN, partial(self._check_port, link))
        self._owner.on_connecting(self.master)
        self._keep_checking(link)

    def reconnect(self, may_share_port: bool = True) -> None:
        """Start over, as when what answered was an earlier job's hub on its way out."""
        self.disconnect("has left")
        self._loop.after(_RETRY_AFTER, partial(self.connect, may_share_port))

    def send(self, message: ToHub) -> None:
        if self._link is None or self._link.state not in ("connecting", "up"):
            return
        send_frames(self._link.socket, in_pieces(protocol.encode(message)), copy=False)
        if is_readable(self._link.socket):  # Sending can swallow the descriptor's signal.
            self._loop.soon(self._receive)

    def disconnect(self, how: str, linger: float = _LAST_MESSAGES) -> None:
        """Leave the hub. `how` completes a sentence that begins with this host's name."""
        link = self._link
        if link is None:
            return
        self.send(messages.Leave(how))
        self._link = None
        for socket in link.sockets:
            self._loop.unwatch(socket.fileno())
        if link.check() == "up":
            link.close(linger)
        else:
            link.close()

    def close(self, is_hurried: Callable[[], bool]) -> None:
        """Leave, once the others have the last messages. On a slow link that can take long."""
        link = self._link
        if link and not is_hurried():
            while link.has_unsent and link.check() == "up" and not is_hurried():
                self._loop.turn(liveness.CHECK_INTERVAL)
            self.disconnect("has left", linger=liveness.SILENCE_LIMIT)
        else:
            self.disconnect("has left")
        self._is_closed = True
        hub = self.hub
        if hub is None:
            return
        while not self._loop.run_until(lambda: hub.is_empty or is_hurried(), _LAST_MESSAGES):
            if not hub.is_sending:
                break
        hub.serve()
        for descriptor in hub.descriptors:
            self._loop.unwatch(descriptor)
        hub.close()

    def _look_up_master(self) -> None:
        name = self._cluster.master
        while self.master is None:  # A pod's name may take a while to appear.
            try:
                address = addresses.resolve(name or LOOPBACK)
                # With is_host, the name may be a service's or a NAT's, which leads to this host.
                if name and (addresses.is_local(name) or not self._cluster.is_host):
                    listen_on = addresses.to_listen_on(name)
                else:
                    listen_on = addresses.everywhere()
                self.master = Master(address, addresses.route_to(address), listen_on)
            except OSError as error:
                self.lookup_problem = f" ({error.strerror})"
                time.sleep(0.5)
        self.lookup_problem = ""
        self._loop.soon(lambda: None)  # This wakes whoever waits for `master`.

    def _try_to_host(self, listen_on: str, may_share_port: bool) -> bool:
        """Host the hub if the master's address is this host's. Return True if its port is taken.

        Several agents may share a host, so what holds the port may well be this job's hub. A
        remote launcher must host the hub itself, so for it any failure raises SettingError.
        """
        address = f"tcp://{join_endpoint(listen_on, self._cluster.port)}"
        linux.allow_descriptors(4 * self._cluster.most + 256)
        try:
            self.hub = Hub(address, self._keys, self._loop.after, self._say, self._hosting)
        except OSError as error:
            must_host = bool(self._cluster.starter)
            if not must_host and error.errno == errno.EADDRINUSE and may_share_port:
                return True
            if not must_host and error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV):
                return False  # The address is another host's.
            raise SettingError(
                f"cannot listen on {self.place} ({error.strerror})",
                "give --master an address of this host, and a free port",
            ) from None
        for descriptor in self.hub.descriptors:
            self._loop.watch(descriptor, self.hub.serve)
        self.hub.serve()
        return False

    def _keep_checking(self, link: Link) -> None:
        """Silence has no event, so the link must be asked."""
        if link is self._link:
            self._receive()
            self._loop.after(liveness.CHECK_INTERVAL + 0.001, partial(self._keep_checking, link))

    def _check_port(self, link: Link) -> None:
        if link is self._link and link.check() == "connecting":
            self.reconnect(may_share_port=False)

    def _receive(self) -> None:
        link = self._link
        if link is None:
            return
        # The state is taken first, so that a lost hub's last messages are still read.
        state = link.check()
        while link is self._link and is_readable(link.socket):
            data = b"".join(link.socket.recv_multipart())
            if data:  # With an empty message, the hub only checks that we are still here.
                self._owner.on_message(_decode(data))
        if link is not self._link:
            return
        if state == "refused":
            reason = f"the token differs, or that is another program's port; {SAME_TOKEN}"
            self._owner.on_message(messages.Refused(reason))
        elif state == "lost":
            self._owner.on_connection_lost()


def _require_loopback() -> None:
    """Refuse to wait for a hub of our own that we could never reach."""
    try:
        addresses.route_to(LOOPBACK)
    except OSError as error:
        if error.errno not in (errno.ENETUNREACH, errno.EADDRNOTAVAIL):
            raise
        raise MachineError("the loopback interface is down", "run: ip link set lo up") from None


def _decode(data: bytes) -> FromHub:
    try:
        message: FromHub = protocol.decode(data, FromHub)
    except protocol.Refusal as refusal:  # The hub runs another release, for example.
        return messages.Refused(str(refusal))
    return message
