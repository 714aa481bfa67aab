"""The messages between a rank and the store, and the limits on them.

A rank sends a Request, and gets one Reply with the same id. A request that must wait, such as a
Get, is answered when it can be; the rank keeps the deadline, and may Cancel it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from oarlock.rendezvous.store.ranges import Ranges

WARN_AFTER = 60.0  # A wait of so many seconds gets a warning, unless --warn-after says otherwise.
ADDRESS_VARIABLE = "OARLOCK_RENDEZVOUS"  # The agent tells its ranks where the store is in this.

MAX_KEY = 1024  # characters
MAX_VALUE = 16 << 20
MAX_STORED = 256 << 20  # all keys and values together

NO_REPLY = -1  # The hub does not answer a relayed request that has this id.


WaitState = Literal["slow", "done", "lost", "timeout", "mismatch", "recovered"]


class RankExit(NamedTuple):
    """A rank will make no more calls, in the whole job or in one scope, such as a group.

    This is known as soon as its script fails, so its process may still be running.
    """

    rank: int
    # This is None if the exit holds for the whole rank. If only one of its processes has gone, a
    # wrapper script may yet start another.
    pid: int | None
    how: str  # This completes the sentence "rank N ...".
    scope: str = ""  # This names what the rank has given up on, if that is not the whole job.
    failed: bool = False  # The rank has failed, so the whole job is about to stop.


class Exits(NamedTuple):
    """Ranks that have left in the same way. The last three fields are as in RankExit."""

    ranks: list[int]
    # If only a process of each rank has left, this is the table that has its pid; see Entry.
    table: int | None
    how: str
    scope: str
    failed: bool


class Join(NamedTuple):
    """The first request on every connection. It is answered with Joined."""

    job_id: str
    rank: int
    pid: int
    is_further: bool = False  # The answer that the process got on its first socket will do.


class Joined(NamedTuple):
    token: bytes  # Ranks show this secret to each other, to prove that they belong to the job.
    generation: int


class Set(NamedTuple):
    key: str
    value: bytes


class Add(NamedTuple):
    """Add to a counter. The answer is the new total."""

    key: str
    amount: int


class Get(NamedTuple):
    """Wait until a key is set. The answer is its value."""

    key: str


class Entry(NamedTuple):
    """What differs from rank to rank, and so would be too much to send to all of them.

    When a barrier of all ranks is passed, the store keeps their entries as a table.
    """

    value: Any
    pid: int | None = None  # This process's exit will concern the ranks that use the table.


class Barrier(NamedTuple):
    """Wait for other ranks. The answer is Passed."""

    generation: int | None  # None stands for whichever generation is the current one.
    name: str
    value: Any  # All members get this, so it should be one that many of them have in common.
    members: Ranges  # An empty list stands for all of the job's ranks.
    label: str | None = None  # The members learn only which of them have equal labels.
    entry: Entry | None = None


class Passed(NamedTuple):
    values: list[tuple[Any, Ranges]]  # Each value but None, with the ranks that gave it.
    # For each member that gave a label, in the order of ranks: the lowest rank with that label.
    first_with_label: list[int]
    table: int | None  # This is the number of the table of entries, if there were any.


class LookUp(NamedTuple):
    """Ask for a list of the values of some ranks' entries."""

    table: int
    ranks: list[int]


class Cancel(NamedTuple):
    """Withdraw a Get or a Barrier that is still waiting."""

    id: int
    name: str  # This is the key, or the barrier's name.


class FindMissing(NamedTuple):
    """Ask which ranks have not reached a barrier; or, with None, which have not even joined."""

    barrier: str | None


class Reached(NamedTuple):
    """Say that this rank is waiting in a group's collective, which is its `step`-th."""

    generation: int
    scope: str
    step: int


class FindBehind(NamedTuple):
    """Ask which members of a group are not known to have reached a step."""

    generation: int
    scope: str
    step: int
    members: Ranges


class WatchExits(NamedTuple):
    """Wait for a generation's exits after the first `seen`. The answer is a list of Exits."""

    generation: int
    seen: int


class GiveUp(NamedTuple):
    """Tell the other ranks not to wait for this one within a scope, such as a group."""

    generation: int
    scope: str
    how: str
    pid: int


class EndGeneration(NamedTuple):
    """End a generation for all ranks, unless it is over already. The answer is the current one."""

    generation: int
    how: str


class Ping(NamedTuple):
    """Ask for an answer, and so for all that the store had to say before it."""


class Waiting(NamedTuple):
    """A rank's report to its agent about a call that other ranks keep from finishing.

    The call is "slow" while it waits, and then either "done" or failed for one of three reasons.
    "recovered" withdraws an earlier failure, once the rank has left that call's generation. The
    answer is for how many seconds the job has run since the wait began.
    """

    state: WaitState
    call: str
    ranks: list[int]  # These are the ranks at fault.
    since: float  # This is a reading of time.monotonic() on the rank's host.
    warn_after: float


Operation = (
    Join
    | Set
    | Add
    | Get
    | Barrier
    | LookUp
    | Cancel
    | FindMissing
    | Reached
    | FindBehind
    | WatchExits
    | GiveUp
    | EndGeneration
    | Ping
    | Waiting
)


class Request(NamedTuple):
    id: int
    operation: Operation


class Relayed(NamedTuple):
    """An operation that an agent passes to the hub, for one or more of its ranks."""

    operation: Operation
    askers: list[tuple[bytes, int, int]]  # Each has a client, its request's id, and its rank.


class Done(NamedTuple):
    value: Any = None


class Refused(NamedTuple):
    reason: str


class Lost(NamedTuple):
    """The request can never be answered, because these ranks have left."""

    exits: list[RankExit]


class Outdated(NamedTuple):
    """The request belongs to a generation that has ended."""

    current: int
    ended_by: RankExit


Answer = Done | Refused | Lost | Outdated


class Reply(NamedTuple):
    id: int  # This is 0 if the server could not even read the request.
    answer: Answer


class Requester(NamedTuple):
    """The server's note of where the reply to a request must go."""

    client: bytes
    id: int
    agent: bytes = b""  # At the hub, this is the connection of the agent that relayed it.
    rank: int = -1  # A relay knows its clients' ranks, and sets this.


# This sends one answer to several requests at once, which lets the hub send it once to each host.
Respond = Callable[[Sequence[Requester], Answer], None]
