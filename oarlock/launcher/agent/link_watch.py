"""Notices that this host is cut off from another one of the job, although both reach the hub.

It needs nothing from the ranks, so it works for any library that uses TCP:

1. About once a second, the agent asks the kernel for the connections on which this host waits for
   an answer from another host of the job.
2. If one is a rank's and that host has fallen silent, the agent *probes* the link: it connects to a
   port of the other agent, again and again. TCP's own tries come ever more rarely, so on a full
   link, or after a short outage, they could all be lost.
3. If nothing at all comes from that host for five seconds, the agent tells the other one by way of
   the hub, and that tells the leader. So a host that has died is never taken for a cut link.
4. The leader warns. The agent goes on probing, and reports every five seconds until the cut is
   over. If it lasts too long, the leader fails the attempt.

A firewall may stop the probes and let the ranks through. So a probe can only show that a link
works. That it is cut must also show in TCP's own tries on a rank's connection.

A host probes only those for which its ranks have bytes waiting, so no work grows with all pairs.
"""

import contextlib
import ipaddress
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from oarlock.env.addresses import family_of
from oarlock.launcher.base import tree
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.failure import cuts
from oarlock.launcher.requests import LinkCut, OpenProbePort, ProbePort, RequestRouter
from oarlock.linux import tcp
from oarlock.text import duration

# These are in seconds.
_INTERVAL = 1.0
_PROBE_INTERVAL = 0.25
_SUSPECT_AFTER = 0.5
_REPORT_EVERY = 5.0
_FAIL_AFTER = 20.0  # --collective-timeout takes the place of this.
_ASK_AGAIN_AFTER = 10.0  # The other agent may not have begun its attempt when it was asked.

_FEWEST_PROBES = 8  # An agent that gets little CPU time still tries so often.
_MOST_SUSPECTS = 8  # Further silent hosts wait for their turn.
_PAUSE_PER_WORK = 50  # With very many connections, looking at them takes 2% of a core at most.
_FEWEST_TRIES = 2  # TCP's next try may be minutes away, so one that is lost shows nothing.
# A link may carry probes but not the ranks' packets, as when it drops the large ones. TCP has tried
# so often after about half a minute. It may yet succeed, so this brings only a warning.
_WARN_AFTER_TRIES = 7


@dataclass
class _Suspect:
    """A host that has fallen silent."""

    since: float  # This is when the first probe was sent.
    reports: int = 0  # The cut has been reported so often.
    probes: list[socket.socket] = field(default_factory=list)

    def close_probes(self) -> None:
        while self.probes:
            self.probes.pop().close()


class LinkWatch:
    """Each host goes by its position in the round."""

    def __init__(
        self,
        loop: Loop,
        peers: Peers,
        requests: RequestRouter,
        has_rank_exited: Callable[[], bool],
        say: Callable[[str], None],
    ) -> None:
        self._loop = loop
        self._peers = peers
        self._has_rank_exited = has_rank_exited
        self._say = say
        self._hosts = peers.round.hosts
        self._position = peers.round.position
        self._positions: dict[str, int] = {}  # by address
        for position, host in enumerate(self._hosts):
            if host.address != self._hosts[self._position].address:
                with contextlib.suppress(ValueError):  # A remote launcher has no address.
                    self._positions.setdefault(str(ipaddress.ip_address(host.address)), position)
        self._listener: socket.socket | None = None
        self._ports: dict[int, int] = {}  # to which the probes go
        self._asked_at: dict[int, float] = {}  # when an agent was last asked for its port
        self._suspects: dict[int, _Suspect] = {}
        self._warned_of: set[int] = set()
        self._cuts: set[tuple[int, int]] = set()  # The leader has the ends of all that last.
        # These are the inodes of the ranks' sockets, and of other programs' that were waiting.
        self._ours: set[int] = set()
        self._foreign: set[int] = set()
        self._is_closed = False
        requests.on_command(OpenProbePort, self._on_open_probe_port)
        requests.on_command(ProbePort, self._on_probe_port)
        requests.on_command(LinkCut, self._on_link_cut)
        if self._positions and self._hosts[self._position].size:
            loop.after(_INTERVAL, self._look)

    def close(self) -> None:
        self._is_closed = True
        for suspect in self._suspects.values():
            suspect.close_probes()
        if self._listener:
            self._loop.unwatch(self._listener.fileno())
            self._listener.close()

    def _look(self) -> None:
        if self._is_closed:
            return
        pause = _INTERVAL
        # The kernel may lack the means, or this process descriptors. The job then goes unwatched.
        with contextlib.suppress(OSError):
            now = self._loop.clock.now()
            began = time.thread_time()
            connections = tcp.connections()
            pause = max(pause, _PAUSE_PER_WORK * (time.thread_time() - began))
            self._judge(connections, now)
        if self._suspects:
            pause = _PROBE_INTERVAL
        self._loop.after(pause, self._look)

    def _judge(self, connections: list[tcp.TcpConnection], now: float) -> None:
        by_host = defaultdict(list)
        for connection in connections:
            if connection.address in self._positions:
                by_host[self._positions[connection.address]].append(connection)
        silences = {
            position: min(connection.info.silent_for for connection in to_host)
            for position, to_host in by_host.items()
        }

        def has_answered(position: int) -> bool:
            suspect = self._suspects[position]
            was_heard = position in silences and silences[position] < now - suspect.since
            return was_heard or any(map(_has_connected, suspect.probes))

        answered = set(filter(has_answered, self._suspects))
        for position in answered:
            self._clear(position)
        stalled = [
            connection
            for position, to_host in by_host.items()
            for connection in to_host
            if connection.info.awaits_answer
            and (silences[position] >= _SUSPECT_AFTER or _is_stuck(connection.info))
        ]
        awaited = set()
        failing = set()
        for connection in self._of_the_ranks(stalled):
            position = self._positions[connection.address]
            awaited.add(position)
            if _is_failing(connection.info):
                failing.add(position)
            if _is_stuck(connection.info):
                self._warn(position)
        # A library may be between two tries to connect, so a suspect stays one for the full time.
        for position in (awaited - answered) | self._suspects.keys():
            self._pursue(position, now, is_failing=position in failing)

    def _of_the_ranks(self, connections: list[tcp.TcpConnection]) -> list[tcp.TcpConnection]:
        """Leave out other programs' connections. One without an owner may be an exited rank's."""
        inodes = {connection.inode for connection in connections} - {0}
        if inodes - self._ours - self._foreign:
            self._ours = tcp.inodes_of(tree.descendants())
            self._foreign = inodes - self._ours
        found = [connection for connection in connections if connection.inode in self._ours]
        orphans = list(filter(_holds_last_bytes, connections))
        if orphans and self._has_rank_exited():
            found += orphans
        return found

    def _pursue(self, position: int, now: float, is_failing: bool) -> None:
        if position not in self._ports:
            if position not in self._asked_at or now > self._asked_at[position] + _ASK_AGAIN_AFTER:
                self._asked_at[position] = now
                self._peers.tell_host(position, OpenProbePort(self._position))
            return
        if position not in self._suspects:
            if len(self._suspects) == _MOST_SUSPECTS:
                return
            self._suspects[position] = _Suspect(now)
        suspect = self._suspects[position]
        silent_for = now - suspect.since
        is_due = silent_for >= _REPORT_EVERY * (suspect.reports + 1)
        if is_due and len(suspect.probes) >= _FEWEST_PROBES:
            if not is_failing:
                self._clear(position)
                return
            suspect.reports += 1
            suspect.close_probes()
            self._warned_of.add(position)  # The cut, and not the MTU, explains TCP's many tries.
            self._peers.tell_host(position, LinkCut(self._position, position, silent_for))
        address = self._hosts[position].address
        probe = _new_socket(address)
        suspect.probes.append(probe)
        probe.connect_ex((address, self._ports[position]))

    def _clear(self, position: int) -> None:
        """Stop suspecting a host, because it has answered or no rank is waiting for it any more."""
        suspect = self._suspects.pop(position)
        suspect.close_probes()
        if suspect.reports:
            self._peers.tell_host(position, LinkCut(self._position, position, None))

    def _warn(self, position: int) -> None:
        if position not in self._warned_of:
            self._warned_of.add(position)
            here, there = self._hosts[self._position].name, self._hosts[position].name
            self._say(
                f"warning: a rank's packets do not get from {here} to {there}; "
                "check the MTU and the firewalls between them"
            )

    def _on_open_probe_port(self, request: OpenProbePort) -> None:
        if self._is_closed:
            return
        with contextlib.suppress(OSError):
            self._listener = self._listener or self._listen()
            port = self._listener.getsockname()[1]
            self._peers.tell_host(request.asker, ProbePort(self._position, port))

    def _listen(self) -> socket.socket:
        """Open a port that closes each connection at once. Nothing is read from it or written."""
        address = self._hosts[self._position].address
        with _new_socket(address) as new:
            new.bind((address, 0))
            new.listen(socket.SOMAXCONN)
            listener = new.dup()

        def hang_up() -> None:
            with contextlib.suppress(OSError):
                listener.accept()[0].close()

        self._loop.watch(listener.fileno(), hang_up)
        return listener

    def _on_probe_port(self, answer: ProbePort) -> None:
        self._ports[answer.host] = answer.port
        if not self._is_closed:
            with contextlib.suppress(OSError):
                self._pursue(answer.host, self._loop.clock.now(), is_failing=False)

    def _on_link_cut(self, cut: LinkCut) -> None:
        peers = self._peers
        if not peers.is_leader:
            peers.tell_leader(cut)
            return
        if peers.is_shutting_down:
            return
        ends = cut.near_end, cut.far_end
        if cut.seconds is None:
            self._cuts.discard(ends)
            if peers.cut and not self._cuts:
                peers.cut = None
                self._say("the ranks are no longer held up by a cut link")
            return
        self._cuts.add(ends)
        failure = cuts.between(*(self._hosts[end].name for end in sorted(ends)))
        limit = peers.round.spec.collective_timeout or _FAIL_AFTER
        if cut.seconds >= limit:
            peers.job_failure = peers.job_failure or failure
        elif not peers.cut:  # A broken switch cuts many links at once, and one warning is enough.
            self._say(
                f"warning: {failure.summary}; the attempt fails if that lasts {duration(limit)} "
                "(--collective-timeout sets this)"
            )
        peers.cut = failure


def _new_socket(address: str) -> socket.socket:
    return socket.socket(family_of(address), socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


def _has_connected(probe: socket.socket) -> bool:
    try:
        probe.getpeername()
    except OSError:
        return False
    return True


def _holds_last_bytes(connection: tcp.TcpConnection) -> bool:
    return not connection.inode and connection.queued > 1


def _is_failing(info: tcp.TcpInfo) -> bool:
    # A library that tries to connect may begin anew before TCP has tried again.
    return info.state == tcp.SYN_SENT or max(info.retransmissions, info.probes) >= _FEWEST_TRIES


def _is_stuck(info: tcp.TcpInfo) -> bool:
    return info.retransmissions >= _WARN_AFTER_TRIES
