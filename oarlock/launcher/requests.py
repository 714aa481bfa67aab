"""The one type of request that goes into an agent.

The keeper, the caller of spawn(), commands such as `oarlock ps`, and the agents of other hosts all
send these. Each part of the agent registers for the requests that it handles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar


class Signal(NamedTuple):
    """The launcher has received a signal. agent/signals.py says what each one does."""

    number: int


class Stop(NamedTuple):
    """Stop the job as this signal would, but without a message. SIGKILL waits for nothing."""

    signal: int


class EndJob(NamedTuple):
    """Do as on SIGTERM, but end even an elastic job, which would go on without this host."""


class GetStatus(NamedTuple):
    """The reply is a JobStatus. The ranks of other hosts may take long on a slow link."""

    with_other_hosts: bool = True


class GetStacks(NamedTuple):
    """The reply is text, with the merged stacks of all hosts' ranks."""


class AwaitEnd(NamedTuple):
    """The reply is the job's exit code, and comes when the job has ended."""


class KillRanks(NamedTuple):
    """Kill these ranks, on whichever hosts they are. That counts as their failure."""

    ranks: list[int]
    signal: int = 9  # With SIGINT, a pool interrupts ranks that do not listen to it.


class SetBusy(NamedTuple):
    """From a pool: a call that takes a while has begun, or has ended."""

    is_busy: bool


class GetBusyTime(NamedTuple):
    """The reply is for how many seconds a pool has been busy. It is None for any other job."""


class AddSources(NamedTuple):
    """From a pool: its ranks are about to run this code, which is in no file."""

    sources: dict[str, list[str]]


class FlushOutput(NamedTuple):
    """From a pool: emit OutputFlushed once all that the ranks have printed has been written."""

    number: int


class LogError(NamedTuple):
    """From a pool: a call has raised in this rank, whose log is to have the traceback."""

    rank: int
    traceback: str


class ListWaits(NamedTuple):
    """From a pool: emit WaitsListed."""


class AtPrompt(NamedTuple):
    """A notebook shows a rank's prompt, or no longer does. Meanwhile the job's clock stops."""

    is_open: bool


class Typed(NamedTuple):
    """The user has answered a rank's prompt in a notebook. None is the end of the input."""

    prompt_id: str
    line: str | None


# The rest are meant for agents to send each other. Each concerns the receiver's host alone.


class Hurry(NamedTuple):
    """The job is stopping already. Kill the ranks instead of waiting for them."""


class GetHostStatus(NamedTuple):
    """The reply is a list of RankStatus, with each rank's use of CPU and memory."""


class GetDumps(NamedTuple):
    """The reply maps each rank to a faulthandler dump for each of its Python processes."""

    ranks: list[int] | None  # None stands for all that still run.


class GetQuietTime(NamedTuple):
    """The reply is for how many seconds no rank has written anything."""


class IsIdle(NamedTuple):
    """The reply says whether the ranks have been idle and silent since this was last asked."""


class LongWait(NamedTuple):
    """To the leader: ranks have waited long in a call, and still do."""

    waiters: list[int]
    call: str
    absent: list[int]
    waited: float
    own_limit: float | None = None  # The call has a timeout, and wants its warning by this time.
    is_for_new_ranks: bool = False  # `recover` limits the wait for a new rank's start itself.


class Look(NamedTuple):
    """Ask the ranks about their framework's calls. The reply is a HostAnswer, if any has some."""

    most_calls: int  # Each rank is to send so many of its latest calls at most. That may be none.
    places: list[tuple[str, int]]  # The ranks are to find the lines of these groups' calls.
    release: list[int]  # These ranks have waited to end, and now may.


class WantsLook(NamedTuple):
    """To the leader: a rank of this host has made a group, or urgently, is about to end."""

    is_urgent: bool


class GetWaits(NamedTuple):
    """The reply is Waits from the leader, and None from any other agent."""


class Waits(NamedTuple):
    calls: dict[int, tuple[str, list[int]]]  # Each waiting rank has its call and the absent ranks.
    shares: dict[int, float]  # Each rank has lately waited for this share of its time.


class Resumed(NamedTuple):
    """From a rank, and then to the leader: the job goes on from this step."""

    step: int


class MpiStarted(NamedTuple):
    """To the leader: the first of a host's ranks has started MPI, or is about to."""

    attempt: int


class MpiCalledOff(NamedTuple):
    """From the leader: only this rank imports mpi4py, so it goes on without a world."""

    attempt: int
    rank: int


class FenceReached(NamedTuple):
    """To the leader: a host's ranks have reached one of MPI's fences, and share this data."""

    attempt: int
    name: str
    hosts: int  # So many hosts take part.
    data: bytes


class FencePassed(NamedTuple):
    """From the leader: all hosts have reached a fence."""

    attempt: int
    name: str
    data: bytes  # This is that of all hosts, joined and compressed.


class OpenProbePort(NamedTuple):
    """The host at this position hears nothing from the receiver's, and wants to try the link."""

    asker: int


class ProbePort(NamedTuple):
    """The answer to that, from the host at this position."""

    host: int
    port: int


class LinkCut(NamedTuple):
    """To the far end, and from there to the leader: the hosts at these positions are cut apart."""

    near_end: int
    far_end: int
    seconds: float | None  # The cut has lasted so long. This is None once it is over.


class StoreResult(NamedTuple):
    """Take a piece of what a spawned rank on another host has returned."""

    rank: int
    offset: int
    data: bytes


class SendMoreOutput(NamedTuple):
    """The remote launcher has taken the last piece of output, and is ready for the next."""


Request = (
    Signal
    | Stop
    | Hurry
    | GetStatus
    | GetStacks
    | AwaitEnd
    | KillRanks
    | AtPrompt
    | Typed
    | SetBusy
    | GetBusyTime
    | AddSources
    | FlushOutput
    | LogError
    | ListWaits
    | GetHostStatus
    | GetDumps
    | GetQuietTime
    | IsIdle
    | LongWait
    | Look
    | WantsLook
    | GetWaits
    | Resumed
    | MpiStarted
    | MpiCalledOff
    | FenceReached
    | FencePassed
    | OpenProbePort
    | ProbePort
    | LinkCut
    | StoreResult
    | SendMoreOutput
    | EndJob
)

Reply = Callable[[Any], None]
R = TypeVar("R")


def _no_reply(value: Any) -> None:
    pass


class RequestRouter:
    """Hands each request to its handler. Each request gets one reply, now or later."""

    def __init__(self) -> None:
        self._handlers: dict[type, Callable[[Any, Reply], None]] = {}

    def on_query(self, kind: type[R], handler: Callable[[R, Reply], None]) -> None:
        """Register a handler that replies by itself. It replaces any earlier one."""
        self._handlers[kind] = handler

    def on_command(self, kind: type[R], handler: Callable[[R], None]) -> None:
        """Register a handler that has nothing to reply. It replaces any earlier one."""

        def handle(request: R, reply: Reply) -> None:
            handler(request)
            reply(None)

        self._handlers[kind] = handle

    def submit(self, request: Request, reply: Reply = _no_reply) -> None:
        """The reply is None if nothing handles the request, as before the first attempt."""
        if type(request) in self._handlers:
            self._handlers[type(request)](request, reply)
        else:
            reply(None)


class StopRequest:
    """Whether this agent has been asked to stop. Everything that waits for long looks at it."""

    def __init__(self) -> None:
        self.signal = 0  # This is the first signal that asked for it, or 0.
        self.kill = False  # The ranks get no more time.
        self.is_for_job = False  # Even an elastic job is to end, and not only to lose this host.
