"""An agent's link to the rest of its job, in its simplest form: for a job on this host alone.

The agent uses only these methods, so it runs the same code however many hosts there are.
HubClient, in hub_client.py, is the form for several hosts.
"""

from oarlock.env.ports import Ports
from oarlock.env.spec import Spec
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.peers import Peers
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.requests import Request, RequestRouter
from oarlock.launcher.round import Round
from oarlock.rendezvous.store.server import StoreServer
from oarlock.rendezvous.store.state import Observer, StoreState


class ClusterClient:
    spans_hosts = False
    # The hub's address as this host reaches it, and its port. They are known from the first round.
    hub_address = ""
    hub_port = 0

    def __init__(
        self, loop: Loop, spec: Spec, ports: Ports, store: StoreServer, requests: RequestRouter
    ) -> None:
        self.instance = store.address  # This tells the job apart from any other with the same id.
        self.failure: Failure | None = None  # This says why there is no next round.
        self.exit_code = 0  # This is the job's, if it ended while this host waited for a place.
        self._loop = loop
        self._spec = spec
        self._ports = ports
        self._store = store
        self._requests = requests

    def next_round(self, restarts_used: int) -> Peers | None:
        """Return the next attempt's hosts once they have met, or None if they never will."""
        number = restarts_used  # On one host, nothing but a restart begins a new attempt.
        round = Round(number, restarts_used, self._spec, [self._spec.host], self._ports)
        return Peers(round, self._loop, self._requests)

    def open_store(self, observer: Observer) -> None:
        """Give the ranks of the current round an empty store."""
        size = self._spec.host.nprocs
        self._store.state = StoreState(size, self._spec.job_id, self._store.respond, observer)

    def announce_stop(self, number: int) -> None:
        """Tell the other hosts that this one was told to stop. Call it before noting the signal."""

    def pass_to_started_agents(self, request: Request) -> None:
        """Send a request to every agent that this one has started on another host."""

    def withdraw(self, failure: Failure) -> None:
        """Leave the job because this host cannot start its ranks, if it can go on without us."""

    def close(self) -> None:
        """Leave the job once it is over."""
