"""The hub's rules. There are no sockets here, and the time comes from the caller.

The hub chooses the agents for one round after another, holds each round's store for their ranks,
passes their messages on, and says when one of them is lost. It judges nothing: what a round's
failure means is decided by its leader, which is the first of its agents that is still there.
"""

import os
from collections.abc import Callable, Collection
from typing import Any

from oarlock.env.values import MAX_HOSTS
from oarlock.rendezvous.hub import messages
from oarlock.rendezvous.hub.messages import JobSettings, ToHub
from oarlock.rendezvous.hub.roster import Roster, pack
from oarlock.rendezvous.hub.round import HubRound, Send
from oarlock.rendezvous.protocol import Refusal

# After a host arrives, an elastic job that has room waits this many seconds for more to come.
WAIT_FOR_MORE = 5.0
MISSING_LISTED = 20


class _Job:
    """One job at the hub. Each handler takes the connection of the agent that sent the message."""

    def __init__(self, settings: JobSettings, send: Send, now: Callable[[], float]) -> None:
        self.roster = Roster(settings)
        self._send = send
        self._now = now
        self._job_id = ""
        self._instance = os.urandom(8).hex()
        self._round: HubRound | None = None
        self._rounds_begun = 0
        self._restarts_used = 0
        self._has_taken_part: set[bytes] = set()
        self._host_list = b""  # This is the latest round's.
        self._has_host_list: set[bytes] = set()
        self._last_arrival: float | None = None
        self._stops_passed_on: set[bool] = set()  # This holds the `ends_job` of each.
        self._ending: messages.JobOver | messages.Abort | None = None
        self.handlers: dict[type, Callable[[bytes, Any], None]] = {
            messages.JoinJob: self._join,
            messages.WhoIsHere: self._who_is_here,
            messages.StoreRequests: self._store_requests,
            messages.Forward: self._forward,
            messages.Stopping: self._stopping,
            messages.Finished: self._finished,
            messages.Leave: self._leave,
            messages.EndRound: self._end_round,
            messages.Abort: self._abort,
        }

    def send_news_if_due(self) -> float | None:
        if self._round is None:
            return None
        return self._round.send_news_if_due(self._now())

    def consider_next_round(self) -> float | None:
        roster = self.roster
        if not roster.waiting or self._ending:
            return None
        if roster.host_count < roster.settings.most and self._last_arrival is not None:
            left = self._last_arrival + (roster.settings.last_call or WAIT_FOR_MORE) - self._now()
            if left > 0:
                return left
        if self._round:
            has_room = roster.host_count - len(roster.waiting) < roster.settings.most
            if has_room and not self._round.told_of_newcomers:
                self._round.told_of_newcomers = True
                self._send([self._round.leader], messages.HostsWaiting(len(roster.waiting)))
        elif roster.host_count >= roster.settings.least and len(roster.waiting) == len(
            roster.agents
        ):
            self._begin_round()
        return None

    def _begin_round(self) -> None:
        agents = self.roster.assign_node_ranks(is_first_round=self._rounds_begun == 0)
        if not agents:
            return
        hosts = self.roster.as_others_reach(agents)
        self._round = HubRound(hosts, self._job_id, self._send)
        self._has_taken_part.update(agents)
        self._stops_passed_on.clear()
        self._last_arrival = None
        self._send_host_list(agents, pack(list(hosts.values())))
        for position, agent in enumerate(agents):
            started = messages.RoundStarted(
                self._instance,
                self._job_id,
                self._rounds_begun,
                self._restarts_used,
                position,
                hosts[agent].ranks,
            )
            self._send([agent], started)
        self._rounds_begun += 1

    def _send_host_list(self, agents: list[bytes], packed: bytes) -> None:
        if packed != self._host_list:
            self._has_host_list.clear()
        lacking = [agent for agent in agents if agent not in self._has_host_list]
        self._send(lacking, messages.HostList(packed))
        self._host_list = packed
        self._has_host_list = set(agents)

    def _round_of(self, agent: bytes) -> HubRound | None:
        """Return the round that an agent is in. What it sent in an earlier round may still come."""
        if self._round and agent in self._round.positions:
            return self._round
        return None

    def _join(self, agent: bytes, join: messages.JoinJob) -> None:
        is_new = agent not in self.roster.agents
        if self._ending and is_new:  # The agent may belong to the next job.
            self._send([agent], messages.Busy())
        elif self._ending:
            self._send([agent], self._ending)
        else:
            self.roster.admit(agent, join.settings, join.host)
            self._job_id = self._job_id or join.job_id
            if is_new:
                self._last_arrival = self._now()

    def _who_is_here(self, agent: bytes, _: messages.WhoIsHere) -> None:
        is_spare = self._round is not None and agent not in self._round.positions
        missing = self.roster.missing_node_ranks(MISSING_LISTED)
        self._send([agent], messages.Attendance(self.roster.host_count, missing, is_spare))

    def _store_requests(self, agent: bytes, requests: messages.StoreRequests) -> None:
        if round := self._round_of(agent):
            round.serve_store(agent, requests.items)

    def _forward(self, agent: bytes, forward: messages.Forward) -> None:
        round = self._round_of(agent)
        if round is None:
            return
        if forward.to == "all":
            recipients = round.others(agent)
        elif forward.to == "leader":
            recipients = [round.leader]
        elif 0 <= forward.to < len(round.agents):
            recipients = [round.agents[forward.to]]
        else:
            raise Refusal(f"the round has no agent {forward.to}")
        self._send(recipients, messages.Forwarded(round.positions[agent], forward.message))

    def _stopping(self, agent: bytes, stopping: messages.Stopping) -> None:
        host = self.roster.agents[agent]
        if agent not in self._has_taken_part and not host.has_hub:
            return  # A host that is only waiting for a place cannot stop the job.
        if stopping.ends_job in self._stops_passed_on:
            return  # A scheduler signals all hosts, and each would otherwise tell all others.
        self._stops_passed_on.add(stopping.ends_job)
        recipients = []
        if stopping.ends_job:
            recipients = [other for other in self.roster.agents if other != agent]
        elif self._round:
            recipients = self._round.others(agent)
        self._send(recipients, messages.HostStopping(host.name, stopping.signal, stopping.ends_job))

    def _finished(self, agent: bytes, _: messages.Finished) -> None:
        if round := self._round_of(agent):
            round.finished.add(agent)

    def _leave(self, agent: bytes, leave: messages.Leave) -> None:
        self.roster.remove(agent)
        self._has_host_list.discard(agent)
        self._has_taken_part.discard(agent)
        round = self._round_of(agent)
        if round is None:
            return
        round.lose(agent, leave.how)
        if not round.positions:
            self._round = None

    def _end_round(self, agent: bytes, end: messages.EndRound) -> None:
        round = self._round_of(agent)
        if round is None:
            return
        self._send(round.others(agent), end)
        self._round = None
        self._restarts_used = end.restarts_used
        if end.exit_code is not None:
            self._ending = messages.JobOver(end.exit_code)
            self._send(self.roster.waiting, self._ending)

    def _abort(self, agent: bytes, abort: messages.Abort) -> None:
        self._ending = abort
        self._send(self.roster.waiting - {agent}, abort)


class HubState:
    """With `settings` the hub serves that one job. Without, it serves any job, one at a time."""

    def __init__(
        self, send: Send, now: Callable[[], float], settings: JobSettings | None = None
    ) -> None:
        self._send = send
        self._now = now
        self._serves_any_job = settings is None
        self._job: _Job | None = None
        if settings is not None:
            self._job = _Job(settings, send, now)

    @property
    def agents(self) -> Collection[bytes]:
        if self._job is None:
            return []
        return self._job.roster.agents.keys()

    def handle(self, agent: bytes, message: ToHub) -> None:
        """Act on an agent's message. Raises Refusal if the agent must be turned away."""
        if isinstance(message, messages.JoinJob):
            _check_size(message)
            if self._job is None:
                self._job = _Job(message.settings, self._send, self._now)
        elif self._job is None or agent not in self._job.roster.agents:
            return  # The agent was refused or has left, and this was already on its way.
        self._job.handlers[type(message)](agent, message)
        if self._serves_any_job and not self._job.roster.agents:
            self._job = None

    def consider_next_round(self) -> float | None:
        """Begin a round if one is due. Call this after each batch of messages.

        If the hub is waiting for more hosts, return after how many seconds to call it again.
        """
        if self._job is None:
            return None
        return self._job.consider_next_round()

    def send_news_if_due(self) -> float | None:
        """Tell the agents of lost hosts and ranks. Call this as `consider_next_round` is called."""
        if self._job is None:
            return None
        return self._job.send_news_if_due()


def _check_size(join: messages.JoinJob) -> None:
    least, most = join.settings.least, join.settings.most
    if not 1 <= least <= most <= MAX_HOSTS or not 0 <= (join.host.node_rank or 0) < most:
        raise Refusal(f"a job has from 1 to {MAX_HOSTS} hosts")
