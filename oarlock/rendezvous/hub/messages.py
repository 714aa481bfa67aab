"""The messages between an agent and the hub.

A round is the choice of hosts for one attempt, and lasts as long as that attempt. The hub does not
read what agents tell each other, so those parts are the launcher's messages, encoded as bytes.
"""

from typing import Literal, NamedTuple

from oarlock.rendezvous.store.messages import Exits, Outdated, RankExit, Relayed

Endpoints = list[tuple[str, int]]  # Each is an address and a port.


class JobSettings(NamedTuple):
    """What all of a job's agents must agree on."""

    least: int  # The job needs at least this many hosts.
    most: int
    options: dict[str, str | int | float | None]  # Each key is what an error calls the option.
    last_call: float | None = None  # An elastic job with room waits this long for more hosts.


class HostInfo(NamedTuple):
    """How an agent describes its host."""

    name: str
    node_rank: int | None  # This is the one that it asks for, if any.
    ranks: Endpoints
    servers: Endpoints
    store_ports: tuple[int, int, int]  # The frameworks' stores use these, if it gets rank 0.
    has_hub: bool
    hub_address: str  # This is as the host sees it, or empty if its user chose its own address.
    accepts_any_place: bool = False  # If its node rank is taken, another will do.
    gloo_port: int = 0  # Paddle's trainers meet at this port, if it gets server 0.

    @property
    def is_remote_launcher(self) -> bool:
        return not self.ranks and not self.servers

    @property
    def address(self) -> str:
        return next((address for address, _ in self.ranks + self.servers), "")


class RoundHosts(NamedTuple):
    """What every agent learns about the hosts of a round. The lists are by position."""

    names: list[str]
    addresses: list[str]
    rank_counts: list[int]
    # Only Paddle's variable needs these. If they would not fit into that, the list is empty.
    ranks: list[Endpoints]
    servers: dict[int, Endpoints]  # Hosts without servers are left out.
    store_ports: tuple[int, int, int]
    gloo_port: int


# An agent sends these.


class JoinJob(NamedTuple):
    """Ask for a place in the next round."""

    job_id: str
    settings: JobSettings
    host: HostInfo


class WhoIsHere(NamedTuple):
    """Ask for the Attendance, to tell the user what the job is waiting for."""


class StoreRequests(NamedTuple):
    """What a host's ranks ask of the round's store, and which of them have gone, in order."""

    items: list[Relayed | RankExit]


class Forward(NamedTuple):
    """Pass a message on to the agent at a position in the round, to the leader, or to all."""

    to: int | Literal["leader", "all"]
    message: bytes


class Stopping(NamedTuple):
    """This host was told to stop. Unless the job is elastic, that ends the job."""

    signal: int
    ends_job: bool


class Finished(NamedTuple):
    """All of this host's ranks have succeeded, so its loss would no longer fail the round."""


class Leave(NamedTuple):
    how: str  # This completes a sentence that begins with the host's name.


# An agent sends these, and the hub passes them on to the others.


class EndRound(NamedTuple):
    """The leader's decision, which ends the round."""

    decision: bytes
    restarts_used: int
    exit_code: int | None  # This is the job's, or None if another round follows.


class Abort(NamedTuple):
    """The hub's own host gives up on the job, so agents that still wait fail for the same cause."""

    failure: bytes


# The hub sends these.


class Refused(NamedTuple):
    reason: str


class Busy(NamedTuple):
    """The hub still serves a job that is ending. The agent should try again shortly."""


class Attendance(NamedTuple):
    hosts: int
    missing: list[int]  # These are the first few node ranks that nobody has taken.
    is_spare: bool  # A round is running without the agent that asked.


class HostList(NamedTuple):
    """Comes before RoundStarted, unless the agent has the same list from the round before."""

    packed: bytes  # This is a RoundHosts, encoded and compressed once for all agents.


class RoundStarted(NamedTuple):
    instance: str  # This tells the job apart from any other with the same id.
    job_id: str
    number: int
    restarts_used: int
    position: int  # This is the receiving agent's place among the hosts.
    ranks: Endpoints  # These are its own ranks', as the other hosts reach them.


class StoreReply(NamedTuple):
    """One answer to one or more of a host's requests, each named by its client and id."""

    requests: list[tuple[bytes, int]]
    answer: bytes  # This is an Answer, encoded once for all hosts.


class Forwarded(NamedTuple):
    sender: int
    message: bytes


class HostStopping(NamedTuple):
    name: str
    signal: int
    ends_job: bool


class HostsWaiting(NamedTuple):
    """Tell the leader that more hosts could join an elastic job if it began a new round."""

    number: int


class HostLost(NamedTuple):
    position: int
    how: str
    had_finished: bool


class News(NamedTuple):
    """What all agents must hear. The leader is told of each loss earlier too."""

    losses: list[HostLost]
    outdated: Outdated | None = None  # A generation has ended, and the store's exits begin anew.
    exits: list[Exits] = []  # noqa: RUF012


class JobOver(NamedTuple):
    """The job has ended while the receiving agent was waiting for a place in it."""

    exit_code: int


ToHub = (
    JoinJob | WhoIsHere | StoreRequests | Forward | Stopping | Finished | Leave | EndRound | Abort
)

FromHub = (
    Refused
    | Busy
    | Attendance
    | HostList
    | RoundStarted
    | StoreReply
    | Forwarded
    | HostStopping
    | HostsWaiting
    | News
    | JobOver
    | EndRound
    | Abort
)
