"""The `shm` backend: the C kernel, and what happens when one of its calls cannot finish."""

import os
import zlib
from typing import TYPE_CHECKING, Any, NoReturn

from oarlock import linux
from oarlock.errors import Error
from oarlock.kernels.backend import Backend, Methods
from oarlock.kernels.calls import Call, caller, compare
from oarlock.kernels.shm import _native, segment
from oarlock.kernels.watch import Watch
from oarlock.rendezvous.store import Store

if TYPE_CHECKING:
    from oarlock.kernels.arrays import Array

_CLOSED = 2  # in Port.presence()
_OBSTACLES = {
    "forked": "a forked child cannot use its parent's group; call it from the rank itself",
    "busy": "another call on this group is in progress; make one call at a time",
    "closed": "this group is out of step, because an earlier call was interrupted",
}


class SharedMemory(Backend):
    name = "shm"

    def __init__(self, store: Store, rank: int, size: int) -> None:
        descriptor, pids = segment.share(store, rank, _native.segment_size(size))
        try:
            self._port = _native.Port(descriptor, rank, size, size > linux.allowed_cores(), self)
        finally:
            os.close(descriptor)
        self._watch = Watch(store, pids)
        self._failure: Error | None = None

    def shortcuts(self, general: Methods) -> Methods:
        names = "all_reduce", "broadcast", "barrier"
        self._port.set_fallbacks(*(general[name] for name in names))
        return {name: getattr(self._port, name) for name in names}

    def all_reduce(self, call: Call, data: "Array") -> None:
        self._port.run(*call, data, 0)

    def broadcast(self, call: Call, data: "Array") -> None:
        from oarlock.kernels.arrays import is_number

        if is_number(data.dtype):
            self._port.run(*call, data, 0)
        else:  # as bytes, with a tag so that the ranks still compare dtype and shape
            self._port.run(*call, data.reshape(-1).view("B"), zlib.crc32(str(call).encode()))

    def barrier(self) -> None:
        self._port.barrier()

    def decline(self, name: str, reason: str) -> None:
        self._post(name, f"{name} at {caller()}: {reason}", wait=False)

    def on_tick(self, name: str, array: Any, argument: int) -> None:
        try:
            self._watch.tick(Call(name, array, argument), self._absent)
        except Error as error:
            self._failure = error
            raise

    def on_wait_over(self, name: str, array: Any, argument: int) -> None:
        self._watch.over()

    def on_disagreement(self, name: str, array: Any, argument: int) -> NoReturn:
        call = Call(name, array, argument)
        if declined := self._notes():
            reasons = "".join(f"\n  rank {rank}: {note}" for rank, note in declined.items())
            raise self._watch.mismatch(
                call, f"another rank's call was invalid:{reasons}", list(declined)
            )
        # Every rank is here now, so one more step can tell each what the others called.
        try:
            self._post(name, f"{caller()}\n{call}", wait=True)
        except BaseException:
            self._port.close()
            raise
        notes = (note.rpartition("\n") for note in self._notes().values())
        listing, minority = compare([(text, place) for place, _, text in notes])
        raise self._watch.mismatch(call, f"the ranks made different calls:{listing}", minority)

    def on_unusable(self, obstacle: str) -> NoReturn:
        if obstacle == "closed" and self._failure:
            raise type(self._failure)(f"an earlier call on this group failed: {self._failure}")
        raise Error(_OBSTACLES[obstacle])

    def _absent(self) -> dict[int, bool]:
        return {rank: state == _CLOSED for rank, state in enumerate(self._port.presence()) if state}

    def _post(self, name: str, text: str, *, wait: bool) -> None:
        self._port.post_note(name, text.replace("\0", "").encode(errors="replace"), wait)

    def _notes(self) -> dict[int, str]:
        notes = enumerate(self._port.notes())
        return {rank: note.decode(errors="replace") for rank, note in notes if note is not None}
