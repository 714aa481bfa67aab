"""What Group needs from a backend, and what all of them do when a call cannot finish."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from oarlock.errors import CollectiveMismatch, Error
from oarlock.kernels.arrays import host
from oarlock.kernels.arrays.host import Array
from oarlock.kernels.calls import Call, compare
from oarlock.kernels.peers.members import Members

Methods = Mapping[str, Callable[..., Any]]

_NOTE = 2048  # bytes in which a rank describes its call after a disagreement
_OBSTACLES = {
    "forked": "a forked child cannot use its parent's group; call it from the rank itself",
    "busy": "another call on this group is in progress; make one call at a time",
    "closed": "this group is out of step, because an earlier call was interrupted",
}


class Backend:
    """Moves and reduces plain buffers, whose arguments Group has checked."""

    name: str
    memory: Any = host  # the module that views, copies and makes its arrays

    def __init__(self, team: Members) -> None:
        self.team = team
        self._busy = threading.Lock()
        self._failure: BaseException | None = None

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        """Do the call; or, if the ranks disagree on it, change nothing and return False on all.

        Either array is None where this rank has none. For a call in place they are the same, and
        otherwise apart.
        """
        raise NotImplementedError

    def shortcuts(self, general: Methods) -> Methods:
        """Faster stand-ins for Group's methods, which pass what they cannot do on to `general`."""
        return {}

    def divert(self, diverted: bool) -> None:
        """While earlier calls are queued, the shortcuts must pass on every call."""

    def allocate(self, call: Call, size: int) -> Any:
        """A buffer of so many bytes for `Group.empty`. The ranks have agreed on the call."""
        return np.empty(size, np.uint8)

    def run(self, call: Call, source: Array | None = None, target: Array | None = None) -> None:
        if not self.step(call, source, target):
            self.explain(call)

    def step(self, call: Call, source: Array | None, target: Array | None) -> bool:
        """An attempt, made only if the group can still be used."""
        if self._failure:
            self.refuse("closed")
        if not self._busy.acquire(blocking=False):
            self.refuse("busy")
        try:
            self.team.steps += 1
            return self.try_run(call, source, target)
        except BaseException as error:
            self.abandon(error)
            raise
        finally:
            self._busy.release()

    def decline(self, call: Call, reason: str) -> None:
        """Take the turn of a call that was invalid, so that the peers' matching calls fail."""
        unlike_any = Call("barrier", call.site, tag=self.team.rank + 1)
        invalid = Call(call.kind, call.site, detail=reason, invalid=True)
        with contextlib.suppress(Error):  # the caller gets the reason instead
            if not self.step(unlike_any._replace(whole=invalid), None, None):
                self._compare_notes(invalid)

    def explain(self, call: Call) -> NoReturn:
        """All ranks have seen that they disagree. One more step tells them how."""
        call = call.whole or call
        notes = self._compare_notes(call)
        if invalid := {rank: f"{text} at {at}: {why}" for rank, text, at, why in notes if why}:
            reasons = "".join(f"\n  rank {rank}: {note}" for rank, note in invalid.items())
            problem, at_fault = f"another rank's call was invalid:{reasons}", list(invalid)
        else:
            listing, at_fault = compare([note[:3] for note in notes])
            problem = f"the ranks made different calls:{listing}"
        self.team.vigil(call).report_mismatch(at_fault)
        raise CollectiveMismatch(problem)

    def abandon(self, error: BaseException) -> None:
        """This rank is out of step for good, so no peer may wait for it."""
        if not self._failure:
            # A copy, because the traceback would keep the caller's arrays alive.
            self._failure = type(error)(*error.args) if isinstance(error, Error) else Exception()
            self.team.give_up()

    def refuse(self, obstacle: str) -> NoReturn:
        if obstacle == "closed" and isinstance(self._failure, Error):
            raise type(self._failure)(f"an earlier call on this group failed: {self._failure}")
        raise Error(_OBSTACLES[obstacle])

    def _compare_notes(self, call: Call) -> list[tuple[int, str, str, str]]:
        """Each member with its call, its place, and why the call was invalid, if it was."""
        fields = str(call), call.place, call.detail if call.invalid else ""
        parts = (f.replace("\0", "").encode(errors="replace")[: _NOTE // 3 - 1] for f in fields)
        mine = np.frombuffer(b"\0".join(parts).ljust(_NOTE, b"\0"), np.uint8)
        notes = np.empty((self.team.size, _NOTE), np.uint8)
        if not self.step(
            Call("all_gather", call.site, mine.dtype, mine.shape, whole=call), mine, notes
        ):
            raise CollectiveMismatch("the ranks made different calls, and are out of step")
        told = (note.tobytes().decode(errors="replace").split("\0", 3) for note in notes)
        return [(rank, *note[:3]) for rank, note in zip(self.team.members, told, strict=True)]  # type: ignore[misc]


class Alone(Backend):
    """For a group of one."""

    name = "alone"

    def try_run(self, call: Call, source: Array | None, target: Array | None) -> bool:
        if source is not None and target is not None and target is not source:
            target[...] = source
        return True
