from collections.abc import Callable
from typing import Any

from oarlock.kernels.backends.base import Methods
from oarlock.kernels.calls import Call
from oarlock.kernels.work_queue import Batch

class Repeater:
    def __init__(
        self,
        general: Methods,  # Group's own methods, by kind
        learn: Callable[..., Any],  # gets a new call's kind and arguments; returns a plan or None
        fail: Callable[[BaseException, Call], None],  # hears of an error from NCCL or CUDA
        array_type: type,
        device: int,
        get_device: Callable[[], int],
        get_stream: Callable[[int], Any],
        new_event: Callable[[], int],
        record_event: Callable[[int, int], None],
        spare_events: list[int],
        acquire: Callable[[bool], bool],  # These two are those of the communicator's lock.
        release: Callable[[], None],
        pending: set[object],  # No call is repeated while this has a member.
    ) -> None: ...
    def call(self, kind: str, /, *arguments: Any, **options: Any) -> Any:
        """Make the call directly if it has a plan and the repeater is open, or else in general."""

    def open(self, batch: Batch, launched: int, limit: int) -> None:
        """Let this thread make the launches after `launched`, up to `limit`.

        Their checks go into the batch, for as long as that stays open.
        """

    def close(self) -> int:
        """Return the number of the last launch, or 0 if the repeater was not open."""
