"""The messages between the agents of one attempt, which the hub forwards without reading them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from oarlock.launcher.events import Event
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.failure.policy import Decision
from oarlock.launcher.requests import Request


class NewEvidence(NamedTuple):
    """To the leader: what is now known of some ranks."""

    ranks: Sequence[Evidence]
    sent_at: float  # Hosts' clocks differ. With this, the leader can move times to its own.


class RanksEnded(NamedTuple):
    """To the leader: this host's ranks are gone. This is their last evidence."""

    ranks: Sequence[Evidence]
    sent_at: float
    failure: Failure | None  # No rank is at fault for this, as when the program cannot run.


class Halt(NamedTuple):
    """From the leader: the attempt has failed, so stop the ranks."""

    decision: Decision


class Regroup(NamedTuple):
    """From the leader: stop the ranks, so that the job can go on with other hosts."""

    reason: str


class Ask(NamedTuple):
    """A request for the receiving agent. With an id, it is answered by an Answer."""

    id: int | None
    request: Request


class Answer(NamedTuple):
    id: int
    value: Any


class Events(NamedTuple):
    """To the remote launcher, from an agent that it has started."""

    events: list[Event]
    sent_at: float  # With this, the launcher can move the events' times to its own clock.
    wants_receipt: bool  # The launcher is to answer with the request SendMoreOutput.


PeerMessage = NewEvidence | RanksEnded | Halt | Regroup | Ask | Answer | Events
