"""The messages between a pool's caller and its ranks. Pickles follow a message as raw frames.

Each rank has two connections. That for *calls* joins its main thread to the thread that made the
call, so that a quick call wakes no other. That for *control* is read by a thread on each side, and
so works while a call runs.
"""

from typing import Literal, NamedTuple

from oarlock.launcher.failure.raised import Raised


class Run(NamedTuple):
    """Run a call. Its pickle is the one frame, unless it is in the `file` on the rank's host."""

    number: int
    file: str
    sizes: list[int]  # These are of the pickle and its buffers in that file.


class Rejoin(NamedTuple):
    """This answers Leaving. Drop all groups, and wait for the next attempt."""


class Close(NamedTuple):
    """Exit as a script does at its end."""


class Returned(NamedTuple):
    """The frames are the result's pickle and its buffers."""

    has_written: bool  # The rank may have printed something.


# A rank with an error of its "own" has failed by itself. A "victim" has lost a peer or was freed,
# and a "stopped" rank was interrupted. With "result", a rank has only no result to send back.
FailureKind = Literal["own", "victim", "stopped", "result"]


class Failed(NamedTuple):
    """The call has raised. The frames are those of `pickling.describe_error`."""

    has_written: bool
    raised: Raised
    text: str  # This is what `str` makes of the exception.
    kind: FailureKind
    make_again: list[str]  # These things of the rank's will not outlive its groups.
    at_fault: list[int]  # After a timeout or a mismatch in oarlock's groups, these ranks are.


CallsToRank = Run | Rejoin | Close
CallsToCaller = Returned | Failed


class Keep(NamedTuple):
    """Put the one frame in a file for all ranks of this host. Without a frame, close that file."""

    number: int  # An interrupted call may have left an earlier Keep on its way.


class Free(NamedTuple):
    """A call has failed elsewhere. If it still runs here, fail its waits for other ranks."""

    number: int
    spares_handlers: bool = True  # A call that has got its KeyboardInterrupt may be saving.


class Interrupt(NamedTuple):
    """Raise KeyboardInterrupt in a call, if it still runs."""

    number: int
    spares_imports: bool  # An import that stops halfway can leave a library broken for good.


class Locate(NamedTuple):
    """The answer is Located."""


class Ready(NamedTuple):
    """The rank takes calls. It says so again in each attempt that it lives to see."""

    attempt: int
    pid: int
    host: str
    node: int


class Leaving(NamedTuple):
    """The attempt is ending, as when another rank has died."""


class Located(NamedTuple):
    may_have_groups: bool
    place: str  # If the main thread is in a call that may wait for other ranks, this names it.
    time: float
    cpu_time: float


class Kept(NamedTuple):
    number: int
    file: str  # This is empty if the file could not be made, for the reason in `problem`.
    problem: str


ControlToRank = Keep | Free | Interrupt | Locate
ControlToCaller = Ready | Leaving | Located | Kept
