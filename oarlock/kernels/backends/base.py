"""What a group needs from its backend, and what every backend does when a call cannot finish."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oarlock import interrupts
from oarlock.errors import CollectiveMismatch, Error, PeerLost
from oarlock.kernels.arrays import host
from oarlock.kernels.arrays.host import Array
from oarlock.kernels.backends.transport import StreamTransport, Transport
from oarlock.kernels.calls import Call, compare
from oarlock.kernels.cancellation import GroupDropped
from oarlock.kernels.peers.members import GAVE_UP, Members

Methods = Mapping[str, Callable[..., Any]]

_DESCRIPTION_BYTES = 2048  # After a disagreement, each rank describes its call in this many.

# These are the reasons for refusing a call. The C kernel uses the same keys.
_OBSTACLES = {
    "forked": "a forked child cannot use its parent's group; call it from the rank itself",
    "busy": "another call on this group is in progress; make one call at a time",
    "closed": "this group is out of step, because an earlier call was interrupted",
}


class _Description(NamedTuple):
    """One rank's account of its call."""

    rank: int  # in the job
    call: str
    place: str
    why_invalid: str


class Backend:
    """Moves and reduces plain buffers, whose arguments have been checked.

    A *step* is one exchange in which all members take part. Most calls take a single step.
    """

    name: str
    memory: Any = host  # the module that views, copies and makes this backend's arrays
    # If this is true, the peers see at once that this rank has abandoned a call. Otherwise they
    # hear it from the store, a moment later.
    shows_abandonment = False
    gathers_in_place = False  # whether a gather's source may be this rank's block of its target

    def __init__(self, members: Members) -> None:
        self.members = members
        self._turn: dict[None, object] = {}  # This has an item while a step is in progress.
        self._failure: BaseException | None = None

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        """Do one step. If the ranks disagree on the call, change nothing and return False on all.

        Either array is None where this rank has none. For a call in place they are the same array,
        and otherwise they overlap only as `gathers_in_place` allows.
        """
        raise NotImplementedError

    def new_transport(self) -> Transport:
        """Make the transport for the group's messages. This must not wait for other ranks."""
        return StreamTransport(self.members)

    def shortcuts(self, general: Methods) -> Methods:
        """Return faster versions of Group's methods, which pass hard cases on to `general`."""
        return {}

    def divert(self, diverted: bool) -> None:
        """Make the shortcuts pass on every call, or stop that. They must while calls are queued."""

    def allocate(self, call: Call, size: int) -> Any:
        """Return a buffer of `size` bytes for `Group.empty`. The ranks have agreed on the call."""
        return np.empty(size, np.uint8)

    def release(self) -> None:
        """Free sockets and shared memory. No step will follow, and none is in progress.

        The exception is a PortBackend, whose steps take no turn here. Its C delays the release.
        """

    def abandoned_by(self) -> int | None:
        """Return the job's rank of a member that has abandoned a call on the group, if any has.

        That member's half of the call may still be lying in a buffer, so no new step may start.
        """
        return self.members.directory.monitor.first_to_give_up(self.members.name)

    def run(self, call: Call, source: Array | None = None, target: Array | None = None) -> None:
        """Do one step, and raise CollectiveMismatch if the ranks disagree on it."""
        if not self.step(call, source, target):
            self.explain(call)

    def step(self, call: Call, source: Array | None, target: Array | None) -> bool:
        """Call `try_run` if the group can still be used. Any error ends its use.

        A PortBackend replaces this. It makes the same checks in C, in `port_run`, because its
        shortcuts never come through here.
        """
        token = object()
        try:
            if not self._take_turn(token):
                self.check_usable()
                self.refuse("busy")
            self.check_usable()
            self.members.steps += 1
            peer = self.abandoned_by()
            if peer is not None:
                self.members.monitor(call).refuse_to_start(peer, GAVE_UP)
            agreed = self.try_run(call, source, target)
            self._turn.clear()
            return agreed
        except BaseException as error:
            self._end_failed_step(token, error)
            raise
        finally:
            if isinstance(self._failure, GroupDropped):
                self._release_if_idle()

    def decline(self, call: Call, reason: str) -> None:
        """Take the turn of a call that was invalid, so that the peers' matching calls fail."""
        invalid = Call(call.kind, call.site, detail=reason, invalid=True)
        # This forces a disagreement, even if the calls of all ranks were invalid.
        unlike_any_other = Call("barrier", call.site, extra=self.members.rank + 1, whole=invalid)
        with contextlib.suppress(Error):  # The caller gets the reason instead.
            if not self.step(unlike_any_other, None, None):
                self._gather_descriptions(invalid)

    def explain(self, call: Call) -> NoReturn:
        """Raise CollectiveMismatch. All ranks know that they disagree, and one step shows how."""
        call = call.whole or call
        descriptions = self._gather_descriptions(call)
        invalid = [each for each in descriptions if each.why_invalid]
        if invalid:
            problem = "another rank's call was invalid:"
            for each in invalid:
                problem += f"\n  rank {each.rank}: {each.call} at {each.place}: {each.why_invalid}"
            at_fault = [each.rank for each in invalid]
        else:
            listing, at_fault = compare([(d.rank, d.call, d.place) for d in descriptions])
            problem = f"the ranks made different calls:{listing}"
        self.members.monitor(call).report_mismatch(at_fault)
        raise CollectiveMismatch(problem)

    @interrupts.defer
    def abandon(self, error: BaseException) -> None:
        """Mark this rank as out of step for good, so that no peer waits for it or pairs with it."""
        if self._failure:
            return
        self._failure = failure_from(error)
        if isinstance(error, GroupDropped):
            return  # The end of the generation tells the peers.
        self.members.give_up()
        # A call that has lost a peer cannot complete anywhere, so nothing can pair with it.
        if not self.shows_abandonment and not isinstance(error, PeerLost):
            self.members.directory.monitor.wait_to_be_heard()

    def close(self, error: GroupDropped) -> bool:
        """End the backend along with its generation; see `directory.Resource`."""
        self._failure = error
        was_idle = self._release_if_idle()
        return not was_idle and not self.shows_abandonment

    def check_usable(self) -> None:
        if self._failure:
            self.refuse("closed")

    def refuse(self, obstacle: str) -> NoReturn:
        """Raise the error for one of the _OBSTACLES."""
        if obstacle == "closed" and isinstance(self._failure, GroupDropped):
            raise copy.copy(self._failure)
        if obstacle == "closed" and isinstance(self._failure, Error):
            raise type(self._failure)(f"an earlier call on this group failed: {self._failure}")
        raise Error(_OBSTACLES[obstacle])

    def _take_turn(self, token: object) -> bool:
        """Say whether the call with this token may go on. It then clears `_turn` when it is done.

        With a lock, an interrupt just after `acquire` would hide whether the call had got it.
        """
        return self._turn.setdefault(None, token) is token

    @interrupts.defer
    def _end_failed_step(self, token: object, error: BaseException) -> None:
        if self._turn.get(None) is token:
            self.abandon(error)
            self._turn.clear()

    @interrupts.defer
    def _release_if_idle(self) -> bool:
        if not self._take_turn(object()):
            return False  # The step that is in progress comes here again when it ends.
        try:
            self.release()
        finally:
            self._turn.clear()
        return True

    def _gather_descriptions(self, call: Call) -> list[_Description]:
        why_invalid = ""
        if call.invalid:
            why_invalid = call.detail
        mine = np.frombuffer(_pack_texts([str(call), call.place, why_invalid]), np.uint8)
        everyones = np.empty((self.members.size, _DESCRIPTION_BYTES), np.uint8)
        gather = Call("all_gather", call.site, mine.dtype, mine.shape, whole=call)
        if not self.step(gather, mine, everyones):
            raise CollectiveMismatch("the ranks made different calls, and are out of step")
        descriptions = []
        for rank, row in zip(self.members.ranks, everyones, strict=True):
            texts = row.tobytes().decode(errors="replace").split("\0", 3)
            descriptions.append(_Description(rank, *texts[:3]))
        return descriptions


def failure_from(error: BaseException) -> BaseException:
    """Return what to remember of an error. Its traceback would keep the caller's arrays alive."""
    if isinstance(error, Error):
        return copy.copy(error)
    return Exception()


def _pack_texts(texts: Sequence[str]) -> bytes:
    """Join texts with zero bytes into _DESCRIPTION_BYTES, shortening any that is too long."""
    longest = _DESCRIPTION_BYTES // len(texts) - 1
    encoded = [text.replace("\0", "").encode(errors="replace")[:longest] for text in texts]
    return b"\0".join(encoded).ljust(_DESCRIPTION_BYTES, b"\0")


class Alone(Backend):
    """The backend of a group of one, which can never be out of step."""

    name = "alone"
    shows_abandonment = True

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if source is not None and target is not None and target is not source:
            target[...] = source
        return True

    def abandoned_by(self) -> None:
        return None


class Incomplete(Backend):
    """The backend of a group that some member did not bring into the present generation.

    That member has freed the group, or never finished making it. So no collective can succeed,
    while messages among the other members still can.
    """

    name = "incomplete"

    def __init__(self, members: Members, missing_rank: int) -> None:
        super().__init__(members)
        self._missing_rank = missing_rank

    def step(self, call: Call, source: Array | None, target: Array | None) -> bool:
        self.check_usable()
        self.members.monitor(call).lose(self._missing_rank, "does not have this group")
