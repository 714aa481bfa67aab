"""An agent's link to the rest of a job on several hosts: it joins round after round at the hub."""

import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from oarlock import linux
from oarlock.env import addresses
from oarlock.env.ports import Ports
from oarlock.env.spec import Spec
from oarlock.errors import SettingError
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster import registration
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.cluster.hub_connection import HubConnection, Master
from oarlock.launcher.cluster.messages import Ask, PeerMessage
from oarlock.launcher.cluster.remote_agents import RemoteAgents
from oarlock.launcher.cluster.remote_peers import RemotePeers
from oarlock.launcher.events import EventStream
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.requests import Request, RequestRouter, StopRequest
from oarlock.rendezvous import protocol
from oarlock.rendezvous.hub import messages, roster
from oarlock.rendezvous.hub.messages import FromHub, HostInfo, JobSettings
from oarlock.rendezvous.hub.round import batching_pause
from oarlock.rendezvous.hub.state import MISSING_LISTED
from oarlock.rendezvous.keys import keys_from
from oarlock.rendezvous.store.messages import Answer
from oarlock.rendezvous.store.relay import Relay
from oarlock.rendezvous.store.server import StoreServer
from oarlock.rendezvous.store.state import Observer
from oarlock.text import counted, duration

# A waiting agent says what it is waiting for after these many seconds, and then ever so often.
_FIRST_NOTICE = 2.0
_LATER_NOTICES = 30.0

# A rank's request waits at most so many seconds for those of the host's other ranks. A rank that
# waits at a barrier is soon asked for, and must not seem to be missing then.
_LONGEST_HOLD = 0.25


class HubClient(ClusterClient):
    """Serves all three kinds of agent that a job on several hosts can have.

    A remote launcher gives it `agents`, with which it starts the other hosts' agents. That launcher
    hosts the hub and comes first in every round, which makes it the leader. Each agent that it has
    started sets `started_remotely`. An agent that the user has started on a host gives neither.
    """

    spans_hosts = True

    def __init__(
        self,
        loop: Loop,
        spec: Spec,
        ports: Ports,
        store: StoreServer,
        events: EventStream,
        requests: RequestRouter,
        stop: StopRequest,
        token: bytes,
        settings: JobSettings,
        agents: RemoteAgents | None = None,
        started_remotely: bool = False,
    ) -> None:
        super().__init__(loop, spec, ports, store, requests)
        assert spec.cluster
        self._cluster = spec.cluster
        self._events = events
        self._stop = stop
        self._token = token
        self._settings = settings
        self._agents = agents
        self._started_remotely = started_remotely
        hosting = None
        if not started_remotely and spec.cluster.may_host:
            hosting = settings
            linux.allow_descriptors(4 * spec.cluster.most + 10 * spec.host.size + 256)
        keys = keys_from(token)
        self._connection = HubConnection(loop, spec.cluster, keys, hosting, events.say, self)
        self._host: HostInfo | None = None
        # These three belong to the latest round.
        self._hosts: messages.RoundHosts | None = None
        self._peers: RemotePeers | None = None
        self._relay: Relay | None = None
        self._attendance: messages.Attendance | None = None
        self._is_newcomer = False
        self._job_is_over = False
        self._handlers: dict[type, Callable[[Any], None]] = {
            messages.Refused: self._on_refused,
            messages.Busy: self._on_busy,
            messages.Attendance: self._on_attendance,
            messages.HostList: self._on_host_list,
            messages.RoundStarted: self._on_round_started,
            messages.StoreReply: self._on_store_reply,
            messages.HostStopping: self._on_host_stopping,
            messages.JobOver: self._on_job_over,
            messages.Abort: self._on_abort,
            messages.News: self._on_news,
            # The hub sends these only during a round.
            messages.Forwarded: lambda message: self._round().on_forwarded(message),
            messages.HostsWaiting: lambda message: self._round().on_hosts_waiting(message),
            messages.EndRound: lambda message: self._round().on_round_ended(message),
        }

    def next_round(self, restarts_used: int) -> RemotePeers | None:
        """`restarts_used` is ignored: the hub sends the leader's count, which a newcomer lacks."""
        previous = self._peers
        if previous is None:
            self._connection.find_master()
            if self._wait(lambda: self._connection.master):
                self._connect()
        elif not self.failure:
            self._ask_to_join()
        self._wait(lambda: self._peers is not previous or self._job_is_over)
        if self._peers is previous:
            return None
        return self._peers

    def open_store(self, observer: Observer) -> None:
        assert self._relay
        self._relay.observer = observer
        self._store.state = self._relay

    def announce_stop(self, number: int) -> None:
        if number == signal.SIGKILL:
            self._leave("has lost its launcher")
        elif not self._stop.signal:
            self._connection.send(messages.Stopping(number, self._leaving_ends_job))
            if self._peers and not self._leaving_ends_job:
                self._peers.on_host_leaving(self._spec.host.name)

    def pass_to_started_agents(self, request: Request) -> None:
        if self._agents and self._peers:
            self._peers.tell("all", Ask(None, request))

    def withdraw(self, failure: Failure) -> None:
        if self._is_newcomer and not self._leaving_ends_job:
            self._leave(f"has left ({failure.summary})")

    def send_to_leader(self, message: PeerMessage) -> None:
        """Send a message to the current round's leader, if there is a round."""
        if self._peers:
            self._peers.tell("leader", message)

    def close(self) -> None:
        if self._agents:
            self._agents.finish()
        if self._connection.hub and self.failure:
            self._connection.send(messages.Abort(protocol.encode(self.failure)))
        self._connection.close(is_hurried=lambda: self._stop.kill)

    # The connection calls the next four methods.

    def on_connecting(self, master: Master) -> None:
        has_hub = self._connection.hub is not None
        self.hub_address = master.address
        self.hub_port = self._connection.port
        try:
            self._host = registration.describe_host(self._spec, self._ports, master, has_hub)
        except SettingError as error:
            self.failure = Failure("join", str(error), 2)
        else:
            self._ask_to_join()

    def on_message(self, message: FromHub) -> None:
        self._handlers[type(message)](message)

    def on_connection_lost(self) -> None:
        if self._peers is None and not self._started_remotely:
            self._connection.reconnect()
            return
        who = f"the master at {self._connection.place}"
        how = "has died, or this host is cut off from it"
        if self._peers and not self._peers.final_decision:
            self._peers.on_hub_lost(who, how)
        self._fail(Failure("host-lost", f"{who} {how}", 1), "")

    def on_cannot_host(self, error: SettingError) -> None:
        self.failure = Failure("join", str(error), 2)

    @property
    def _leaving_ends_job(self) -> bool:
        if self._stop.is_for_job:
            return True
        return self._connection.hub is not None or not self._cluster.is_elastic

    def _round(self) -> RemotePeers:
        assert self._peers
        return self._peers

    def _connect(self) -> None:
        self._connection.connect()
        hub = self._connection.hub
        if self._agents and hub and not self.failure:
            self._agents.start_all(self._token, self._settings, hub.port, self._note_failure)

    def _note_failure(self, failure: Failure) -> None:
        self.failure = self.failure or failure

    def _ask_to_join(self) -> None:
        assert self._host
        self._connection.send(messages.JoinJob(self._spec.job_id, self._settings, self._host))

    def _leave(self, how: str) -> None:
        self._connection.disconnect(how)
        if self._peers and not self._peers.final_decision:
            self._peers.on_hub_lost(self._spec.host.name, how)

    def _fail(self, failure: Failure, how_we_left: str) -> None:
        self._note_failure(failure)
        self._leave(how_we_left)

    def _wait(self, done: Callable[[], object]) -> bool:
        """Wait for `done`, saying now and then for what. Return False on a failure or a signal."""

        def is_over() -> bool:
            return bool(done() or self.failure or self._stop.signal)

        clock = self._loop.clock
        limit = self._spec.join_timeout
        began = clock.now()
        pause = _FIRST_NOTICE
        while not self._loop.run_until(is_over, min(pause, limit - clock.since(began))):
            pause = _LATER_NOTICES
            attendance = self._ask_who_is_here(is_over)
            if is_over():
                break
            if attendance and attendance.is_spare:  # A spare host waits as long as the job runs.
                began = clock.now()
            awaited = self._describe_awaited(attendance)
            if clock.since(began) >= limit:
                summary = f"waited {duration(limit)} (--join-timeout) for {awaited}"
                self.failure = Failure("join", summary, 124)
            elif attendance:
                self._events.announce(f"waiting for {awaited}")
            else:
                self._events.say(f"waiting for {awaited}")
        return bool(done())

    def _ask_who_is_here(self, is_over: Callable[[], bool]) -> messages.Attendance | None:
        self._attendance = None
        if self._connection.is_up:
            self._connection.send(messages.WhoIsHere())
            self._loop.run_until(lambda: is_over() or self._attendance, _FIRST_NOTICE)
        return self._attendance

    def _describe_awaited(self, attendance: messages.Attendance | None) -> str:
        """Complete the sentence "waiting for ..."."""
        place = self._connection.place
        problem = self._connection.lookup_problem
        if attendance is None and self._started_remotely:
            return f"the launcher at {place}{problem}; does it need another --master?"
        if attendance is None:
            return f"the master at {place}, which node 0 should open{problem}"
        if attendance.is_spare:
            return "a place in the job, which is running"
        cluster = self._cluster
        names = [f"node {node_rank}" for node_rank in attendance.missing]
        if cluster.hosts:
            names = [cluster.hosts[node_rank].label for node_rank in attendance.missing]
        if len(names) == MISSING_LISTED:
            names.append("...")
        who = ", ".join(names) or counted(max(1, cluster.least - attendance.hosts), "more host")
        needed = str(cluster.most)
        if cluster.is_elastic:
            needed = f"{cluster.least} to {cluster.most}"
        awaited = f"{who} ({attendance.hosts} of {needed} hosts are here)"
        if self._connection.hub and not self._agents and addresses.is_loopback(cluster.master):
            awaited += f"; no other machine can reach {place}"
        return awaited

    def _on_refused(self, refused: messages.Refused) -> None:
        name = self._spec.host.name
        summary = f"{name} cannot join the job at {self._connection.place}: {refused.reason}"
        self._fail(Failure("join", summary, 2), "was refused")

    def _on_busy(self, _: messages.Busy) -> None:
        self._connection.reconnect()

    def _on_attendance(self, attendance: messages.Attendance) -> None:
        self._attendance = attendance

    def _on_host_list(self, host_list: messages.HostList) -> None:
        self._hosts = roster.unpack(host_list.packed)

    def _on_round_started(self, started: messages.RoundStarted) -> None:
        assert self._hosts
        try:
            round = registration.read_round(self._spec, self._hosts, started)
        except SettingError as error:
            self._on_refused(messages.Refused(str(error)))
            return
        self._is_newcomer = round.number > 0 and self._peers is None
        send = self._connection.send
        self._peers = RemotePeers(round, self._loop, self._requests, self._events, send)
        # News of the store may come before the attempt opens it, so the relay is made now.
        hold = min(batching_pause(len(round.hosts)), _LONGEST_HOLD)
        self._relay = Relay(
            self._peers.own_ranks,
            self._store.respond,
            lambda items: send(messages.StoreRequests(items)),
            partial(self._loop.after, hold),
        )
        self.instance = started.instance
        if self._agents:
            self._agents.note_job_has_begun()

    def _on_store_reply(self, reply: messages.StoreReply) -> None:
        if isinstance(self._store.state, Relay):  # Otherwise the ranks that asked have gone.
            self._store.state.deliver(reply.requests, protocol.decode(reply.answer, Answer))
            self._store.serve()

    def _on_host_stopping(self, stopping: messages.HostStopping) -> None:
        if stopping.ends_job and not self._stop.signal:
            self._stop.signal = stopping.signal
            name = signal.Signals(stopping.signal).name
            self._events.announce(f"stopping, as {stopping.name} got {name}")
        elif self._peers and not stopping.ends_job:
            self._peers.on_host_leaving(stopping.name, stopping.signal)

    def _on_news(self, news: messages.News) -> None:
        peers = self._round()
        for lost in news.losses:
            if peers.on_host_lost(lost) and self._agents:
                self._agents.drop(peers.round.hosts[lost.position].name)
        assert self._relay
        self._relay.on_news(news.outdated, news.exits)
        self._store.serve()

    def _on_job_over(self, over: messages.JobOver) -> None:
        self._job_is_over = True
        self.exit_code = over.exit_code
        self._leave("has left")
        self._events.announce(f"the job has ended without this host, with code {over.exit_code}")

    def _on_abort(self, abort: messages.Abort) -> None:
        self._fail(protocol.decode(abort.failure, Failure), "has left")
