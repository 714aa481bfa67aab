"""The hub's client in a remote launcher: an agent that has no ranks, and starts the other agents.

`oarlock launch --hosts a,b` is one, and so is a launch inside a SLURM allocation. It hosts the hub
and comes first in every round, which makes it the leader.
"""

from typing import Any

from oarlock.launcher.cluster.hub_client import HubClient
from oarlock.launcher.cluster.messages import Ask
from oarlock.launcher.cluster.remote_agents import RemoteAgents
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.requests import Request
from oarlock.rendezvous.hub import messages


class RemoteLauncherClient(HubClient):
    """It takes the `agents` to start, followed by the arguments of a HubClient."""

    def __init__(self, agents: RemoteAgents, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._agents = agents

    def pass_to_started_agents(self, request: Request) -> None:
        if self._peers:
            self._peers.tell("all", Ask(None, request))

    def close(self) -> None:
        self._agents.finish()
        super().close()

    def _connect(self) -> None:
        super()._connect()
        hub = self._connection.hub
        if hub and not self.failure:
            self._agents.start_all(self._token, self._settings, hub.port, self._on_cannot_start)

    def _on_cannot_start(self, failure: Failure) -> None:
        self.failure = self.failure or failure

    def _on_round_started(self, started: messages.RoundStarted) -> None:
        super()._on_round_started(started)
        if self._peers:
            self._agents.note_job_has_begun()

    def _on_host_lost(self, lost: messages.HostLost) -> None:
        super()._on_host_lost(lost)
        self._agents.drop(self._round().round.hosts[lost.position].name)
