"""The messages between an agent and the hub.

A round is the choice of hosts for one attempt, and lasts as long as that attempt. The hub does not
read what agents tell each other, so those parts are the launcher's messages, encoded as bytes.
"""

from typing import Literal, NamedTuple

from oarlock.rendezvous.store.messages import Answer, Operation, RankExit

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


class RoundHost(NamedTuple):
    """What every agent learns about each host of a round."""

    name: str
    ranks: Endpoints
    servers: Endpoints


class RoundHosts(NamedTuple):
    hosts: list[RoundHost]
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


class StoreRequest(NamedTuple):
    """A rank's request to the round's store."""

    client: bytes
    id: int
    operation: Operation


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


class RoundStarted(NamedTuple):
    instance: str  # This tells the job apart from any other with the same id.
    job_id: str
    number: int
    restarts_used: int
    position: int  # This is the receiving agent's place among the hosts.
    hosts: bytes  # This is a RoundHosts, encoded and compressed once for all agents.


class StoreReply(NamedTuple):
    """One answer to one or more of a host's StoreRequests, each named by its client and id."""

    requests: list[tuple[bytes, int]]
    answer: Answer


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


class JobOver(NamedTuple):
    """The job has ended while the receiving agent was waiting for a place in it."""

    exit_code: int


ToHub = (
    JoinJob
    | WhoIsHere
    | StoreRequest
    | RankExit
    | Forward
    | Stopping
    | Finished
    | Leave
    | EndRound
    | Abort
)

FromHub = (
    Refused
    | Busy
    | Attendance
    | RoundStarted
    | StoreReply
    | Forwarded
    | HostStopping
    | HostsWaiting
    | HostLost
    | JobOver
    | EndRound
    | Abort
)
