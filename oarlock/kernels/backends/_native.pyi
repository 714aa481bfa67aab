from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn, Protocol

from oarlock.kernels.backends import wire

INSTRUCTIONS: str  # portable, avx2 or avx512

class _Owner(Protocol):
    """The Python object that a port reports to.

    A call is described by its kind, its Call or else its array, an index into OPS, and a root.
    """

    def on_tick(self, kind: str, subject: Any, op: int, root: int) -> None:
        """The call is still waiting. An exception from here abandons it."""

    def on_wait_over(self) -> None:
        """A call that had ticked has finished."""

    def on_disagreement(self, kind: str, subject: Any, op: int, root: int) -> NoReturn:
        """The ranks disagree on a direct call."""

    def on_start(self, kind: str, subject: Any, op: int, root: int) -> None:
        """Another rank may have abandoned a call. If one has, this call must raise an error."""

    def on_abandoned(self, error: BaseException) -> None:
        """This error has stopped a call, and the port is closed."""

    def on_unusable(self, obstacle: str) -> NoReturn:
        """The call cannot start, because the port is "forked", "busy" or "closed"."""

class _SocketOwner(_Owner, Protocol):
    def on_new_call(
        self, kind: str, subject: Any, op: int, root: int, block: int
    ) -> tuple[int, int, bytes]:
        """Return the call's signature, its bytes of scratch space and its steps, to be cached."""

    def on_new_peer(self, kind: str, subject: Any, op: int, root: int, peer: int) -> None:
        """The call needs a connection to this peer, which `attach` provides."""

def segment_size(size: int, /) -> int:
    """Return the bytes of shared memory that the ports of `size` ranks need."""

def arenas_size(size: int, /) -> int:
    """Return the bytes of a file in which `size` ranks can have their arenas for messages."""

class Mapping:
    """This rank's part of the memory from `Group.empty`. It stays valid after its port closes."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

class Port:
    """One rank's access to a group's segment.

    It also has a *direct* method for each kind of call but scatter, with the name and arguments of
    Group's. A direct method passes any call that it cannot do on to Group's general method.
    """

    diverted: bool  # While this is set, the direct methods pass on every call.
    def __init__(
        self, descriptor: int, rank: int, size: int, crowded: bool, owner: _Owner, /
    ) -> None: ...
    def set_fallbacks(self, methods: dict[str, Callable[..., Any]], /) -> None:
        """Take Group's general methods, by name."""

    def run(
        self,
        call: Any,
        kind: str,
        source: Any,
        target: Any,
        op: str,
        root: int,
        extra: int,
        bfloat16: bool,
        /,
    ) -> bool:
        """Do a checked call. Return False if the ranks disagree on it or on `extra`."""

    def map(self, descriptor: int, stride: int, number: int, /) -> Mapping:
        """Map a file that has `stride` bytes for each rank. All ranks give the same `number`."""

    def absent(self) -> Iterable[int]:
        """Return the ranks that the call in progress is waiting for."""

    def abandoned_by(self) -> int | None:
        """Return the first rank that has abandoned a call, if any has."""

    def abandon(self) -> None:
        """Refuse all further calls, and make the other ranks' ports refuse theirs."""

    def close(self) -> bool:
        """Abandon the segment, and unmap it once no call is in progress. Say whether one is."""

class SocketPort(Port):
    """A port that carries out the schedules of the `tcp` backend. It has no segment.

    The times here are those of `time.monotonic`.
    """

    steps: int  # how many calls have started
    drained_at: float  # when the call last found that no socket was ready
    broken_at: float  # when the call first found a connection closed, or else 0
    broken_peer: int  # whose connection that was
    def __init__(self, rank: int, size: int, owner: _SocketOwner, inside: Port | None, /) -> None:
        """`inside` connects the group's ranks on this host. Nothing else may use it from now on."""

    def absent_inside(self) -> list[int] | None:
        """Return the ranks of `inside` that the call waits for, or None if it waits on sockets."""

    def attach(self, peer: int, descriptor: int, /) -> None:
        """Take over the connection to a peer. The port will close it."""

class Wire(wire.PythonWire):
    """The C form of `wire.PythonWire`, for a group of `size` ranks. It can also share memory."""

    def __init__(self, size: int, /) -> None: ...
    def share(
        self, descriptor: int, offset: int, ranks: tuple[int, ...], own: int, crowded: bool, /
    ) -> None:
        """Reach these ranks by arenas, from `offset` on in a file. This one is `ranks[own]`."""

class _MessengerOwner(Protocol):
    def remark_for(self, frame: FrameType, /) -> tuple[bytes, bool]:
        """Return what follows the layout in a send's note, and if it is about this very frame."""

    def check_receiver(self, rank: int, /) -> int:
        """Return the next `until` for `Wire.allow_direct`, now that the last has passed."""

    def check_open(self) -> None:
        """Raise the error for a recv whose wire was closed while it waited."""

    def finish(self, rank: int, sending: bool, x: Any, tag: int, head: bytes, done: int, /) -> None:
        """Move the rest of a message that has stalled, or has taken a tick."""

    def break_off(self, rank: int, sending: bool, error: BaseException, /) -> None:
        """This error has stopped a message halfway."""

class Messenger:
    """Has a `send` and a `recv` like Group's, which pass on the calls that they cannot do."""

    def __init__(
        self,
        wire: Wire,
        rank: int,
        owner: _MessengerOwner,
        array_type: type,
        dtype_names: dict[Any, bytes],
        general_send: Callable[..., Any],
        general_recv: Callable[..., Any],
        in_progress: set[Any],
        sends: dict[Any, None],
        recvs: dict[Any, None],
        stored: dict[Any, Any],
        readers: dict[int, Any],
        /,
    ) -> None: ...
    def attempt(
        self,
        sending: bool,
        x: Any,
        rank: Any,
        tag: Any,
        context: int,
        any_shape: bool,
        wait: bool,
        /,
    ) -> bool:
        """Do a call of Group's `_send` or `_recv` if that is possible, and say whether it was."""
    send: Callable[..., Any]
    recv: Callable[..., Any]
