"""What a rank's bootstrap reports to the agent, and how its lines become these types.

The bootstrap may run in a Python that has neither oarlock nor MessagePack, so it writes lines of
text: an @, a word, and fields in hexadecimal. Any other line on its socket is faulthandler's.
"""

import enum
from typing import NamedTuple

from oarlock.launcher.failure.evidence import ExitCall
from oarlock.launcher.failure.raised import Raised


class Hello(NamedTuple):
    """A Python process has started as part of a rank."""

    rank: int
    python: str  # This is its sys.executable.


class ScriptFailed(NamedTuple):
    """The script has ended badly, which the bootstrap says with the word "raised" or "exiting".

    The bootstrap waits for the agent's answer before it lets the process go on.
    """

    when: float
    raised: Raised | None  # Beside an exit call, this is the exception that was being handled.
    exit_call: ExitCall | None


class MakesStore(NamedTuple):
    """The script is making a TCPStore of PyTorch's, and asks for a StorePlace.

    The connection that brings this question stays open until the TCPStore has been made.
    """

    rank: int
    host: str
    addresses: list[str]  # These are what `host` stands for.
    port: int
    world_size: int  # A master waits for this many clients, itself included.
    is_master: bool
    is_multi_tenant: bool  # A master may share its port with an earlier one.
    is_for_group: bool  # init_process_group is making it.
    is_known: bool  # The agent speaks the protocol of this version of PyTorch.


class StorePlace(NamedTuple):
    """Where a TCPStore should connect."""

    host: str
    port: int
    is_served: bool  # The agent may be the server there. If so, a master starts none.


class BindsPort(NamedTuple):
    """The script is about to bind MASTER_PORT itself, and waits until the agent has let go."""

    rank: int


class OffersCalls(NamedTuple):
    """The rank has made a group. From here on its connection is that of `watching/host.py`."""

    rank: int


class OffersToSurvive(NamedTuple):
    """Once the agent has answered, the connection is that of `offers.py`."""

    rank: int


class LoadsMpi(NamedTuple):
    """The script is importing mpi4py, and waits for the variables with which MPI can start."""

    rank: int
    addresses: list[str]  # These are the values by which MPI would now find a launcher.
    libraries: list[str]  # The process has loaded these.
    bystander: str  # This installed library is the importer, in a job that has other collectives.
    starts_mpi: bool  # The import calls MPI_Init, as it does unless the script has turned that off.


class Note(enum.Enum):
    """A report that has no fields. Each value is its word in the bootstrap's lines."""

    SCRIPT_FINISHED = "finished"
    WANTS_TERMINAL = "debug"
    RETURNS_TERMINAL = "resume"
    QUIT_DEBUGGER = "quit"
    FINALIZED_MPI = "finalized"
    DUMP_BEGINS = "dumping"
    DUMP_ENDS = "dumped"
    CLOSED = "closed"  # The agent makes this one itself, when the connection ends.


# Each of these comes on a connection of its own.
Question = MakesStore | BindsPort | OffersCalls | OffersToSurvive | LoadsMpi
Report = Hello | ScriptFailed | Question | Note


def parse(line: str) -> Report | None:
    """Read a line that begins with @. Return None if a crash has broken into it."""
    word, *encoded = line[1:].split(" ")
    try:
        fields = [bytes.fromhex(field).decode() for field in encoded]
        match word, fields:
            case "hello", [rank, python]:
                return Hello(int(rank), python)
            case "raised", [when, summary, origin, traceback, printed]:
                raised = Raised(summary, origin, traceback, printed == "1")
                return ScriptFailed(float(when), raised, None)
            case "exiting", [when, code, place]:
                return ScriptFailed(float(when), None, ExitCall(int(code), place))
            case "exiting", [when, code, place, summary, origin, traceback]:
                handled = Raised(summary, origin, traceback, printed=True)
                return ScriptFailed(float(when), handled, ExitCall(int(code), place))
            case "store", [rank, host, addresses, port, size, *flags] if len(flags) == 4:
                numbers = int(port), int(size)
                truths = [flag == "True" for flag in flags]
                return MakesStore(int(rank), host, addresses.split(), *numbers, *truths)
            case "watch", [rank]:
                return OffersCalls(int(rank))
            case "offer", [rank]:
                return OffersToSurvive(int(rank))
            case "mpi", [rank, addresses, libraries, bystander, starts_mpi]:
                lists = addresses.split("\n"), libraries.split("\n")
                return LoadsMpi(int(rank), *lists, bystander, starts_mpi == "True")
            case "bind", [rank]:
                return BindsPort(int(rank))
        return Note(word)
    except ValueError:
        return None
