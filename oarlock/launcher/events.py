"""The one stream of events that comes out of an agent.

The agent says what happens, and knows nothing of who listens. The console's messages,
outcome.json, the job's record, `oarlock ps` and the caller of spawn() are all subscribers. The
ranks' output and their use of the machine go only to those who ask, because there is so much.
"""

import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from oarlock.launcher.failure.outcome import Failure, Outcome
from oarlock.records import folders


class JobStarted(NamedTuple):
    job_id: str
    instance: str  # This tells the job apart from any other with the same id.
    host: str
    pid: int  # This is the keeper's, which is the process that the user started.
    command: list[str]


class AttemptStarted(NamedTuple):
    attempt: int
    # On several hosts, these two are known for certain only once the hosts have met.
    job_id: str
    instance: str
    hosts: list[str]  # These are the hosts that have ranks.
    size: int  # This counts their ranks, parameter servers included.
    is_leader: bool = True  # This agent leads the attempt.


class RankStarted(NamedTuple):
    attempt: int
    rank: int
    host: str
    pid: int
    is_kept: bool = False  # The process has survived the attempt before.


class RankStateChanged(NamedTuple):
    rank: int
    state: Literal["running", "waiting", "debugging", "stopping", "failed"]


class RankWaiting(NamedTuple):
    """A rank has been waiting for others for a while, or has stopped doing so."""

    rank: int
    call: str | None  # This is None once the wait is over.
    waiting_for: list[int]


class WaitsListed(NamedTuple):
    """These ranks of any host are waiting for others, be it in a framework's call."""

    waits: list[RankWaiting]


class OutputFlushed(NamedTuple):
    number: int  # This is that of the request FlushOutput.


class RankExited(NamedTuple):
    attempt: int
    rank: int
    returncode: int


class RankOutput(NamedTuple):
    """A rank has printed whole lines, on either of its streams. They are as in its log."""

    rank: int
    data: bytes
    bytes_cut: int = 0  # So much came before them that another host had no time to send.


class RankUsage(NamedTuple):
    """What a rank and its children use."""

    rank: int
    seconds: float  # The CPU use is the mean of the last so many seconds.
    cpu_percent: float
    memory_bytes: int
    gpu_memory_bytes: int


class UsageMeasured(NamedTuple):
    ranks: list[RankUsage]


class RankWaits(NamedTuple):
    rank: int
    seconds: float
    share: float  # The rank has waited for others for this share of the last so many seconds.


class WaitsMeasured(NamedTuple):
    """Only the leader emits this, for the ranks of all hosts."""

    ranks: list[RankWaits]


class SeenCall(NamedTuple):
    """One rank's part in a collective call. The times are by the leader's clock."""

    rank: int
    group: str
    number: int
    operation: str
    text: str  # This has the operation with its tensors.
    start: float
    end: float


class CallsSeen(NamedTuple):
    """The leader emits this for --trace."""

    calls: list[SeenCall]


class RanksClosed(NamedTuple):
    """This host's ranks of an attempt have exited, and the last of their output has been read."""


class Recording(NamedTuple):
    """The job is being recorded in this folder. None says that the record has failed."""

    folder: str | None

    @property
    def key(self) -> str | None:
        """This names the record in a command such as `oarlock logs`."""
        if self.folder is None:
            return None
        return folders.key_of(self.folder)


class Suspended(NamedTuple):
    """The job was suspended by Ctrl-Z, or goes on after that."""

    is_suspended: bool


class Notice(NamedTuple):
    """Something that the user should be told."""

    text: str
    # Every host emits the same job-wide notices. Where hosts share one console, one prints them.
    is_job_wide: bool = False


class Restarting(NamedTuple):
    """An attempt has ended, and another follows."""

    failure: Failure | None
    # This is which of the job's restarts it is, counting from 1. A change of hosts uses up none.
    restart: int | None
    max_restarts: int
    regroup: str  # Without a failure, this says why the hosts change.
    # The rest are the fields of Survivors.
    kept: Sequence[int] = ()
    replaced: Sequence[int] = ()
    fallback: str = ""
    shares_state: bool = True


class Recovered(NamedTuple):
    """The ranks of an attempt have the survivors' state, and go on from this step."""

    attempt: int
    step: int
    seconds: float  # So long ago the agent learnt that the attempt before must end.


class JobEnded(NamedTuple):
    outcome: Outcome


class JobRefused(NamedTuple):
    """The job cannot start. This is then its only event, with the fields of a UsageError."""

    problem: str
    fix: str
    option: str
    flags: tuple[str, ...]


Change = (
    JobStarted
    | AttemptStarted
    | RankStarted
    | RankStateChanged
    | RankWaiting
    | WaitsListed
    | OutputFlushed
    | RankExited
    | RankOutput
    | UsageMeasured
    | WaitsMeasured
    | CallsSeen
    | RanksClosed
    | Recording
    | Suspended
    | Notice
    | Restarting
    | Recovered
    | JobEnded
    | JobRefused
)


class Event(NamedTuple):
    time: float  # This is in seconds since 1970, by the clock of the host where it happened.
    change: Change
    is_remote: bool = False  # Another host's agent has passed it on to this remote launcher.


class EventStream:
    """Calls each subscriber with each event, at once and in order. Subscribers must not block."""

    def __init__(self) -> None:
        self._subscribers: list[Callable[[Event], None]] = []
        self._bulk_subscribers: list[Callable[[Event], None]] = []

    def subscribe(self, subscriber: Callable[[Event], None], *, bulk: bool = False) -> None:
        """With `bulk`, the subscriber also gets the ranks' output, measurements and calls."""
        self._subscribers.append(subscriber)
        if bulk:
            self._bulk_subscribers.append(subscriber)

    def emit(self, change: Change) -> None:
        self.publish(Event(time.time(), change))

    def say(self, text: str) -> None:
        """Emit a notice about this host."""
        self.emit(Notice(text))

    def announce(self, text: str) -> None:
        """Emit a notice about the whole job."""
        self.emit(Notice(text, is_job_wide=True))

    def publish(self, event: Event) -> None:
        subscribers = self._subscribers
        if isinstance(event.change, (RankOutput, UsageMeasured, WaitsMeasured, CallsSeen)):
            subscribers = self._bulk_subscribers
        for subscriber in subscribers:
            subscriber(event)
