from collections.abc import Callable
from typing import Any, NoReturn, Protocol

INSTRUCTIONS: str  # portable, avx2 or avx512

class _Owner(Protocol):
    """A call is described by its kind, its Call or else its array, an index of OPS, and a root."""

    def on_tick(self, kind: str, subject: Any, op: int, root: int) -> None: ...
    def on_disagreement(self, kind: str, subject: Any, op: int, root: int) -> NoReturn: ...
    def on_wait_over(self) -> None: ...
    def on_abandoned(self, error: BaseException) -> None: ...
    def on_unusable(self, obstacle: str) -> NoReturn: ...

def segment_size(size: int, /) -> int: ...

class Mapping:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Port:
    """It also has a direct method, with Group's name and arguments, for each kind but scatter."""

    diverted: bool  # while it is set, direct methods pass every call on
    def __init__(
        self, descriptor: int, rank: int, size: int, crowded: bool, owner: _Owner, /
    ) -> None: ...
    def set_fallbacks(self, methods: dict[str, Callable[..., Any]], /) -> None:
        """Group's general methods, for the calls that the direct ones do not take."""

    def run(
        self,
        call: Any,
        kind: str,
        source: Any,
        target: Any,
        op: str,
        root: int,
        tag: int,
        bfloat16: bool,
        /,
    ) -> bool:
        """A checked call. False if the ranks disagree on it, or on `tag`."""

    def map(self, descriptor: int, stride: int, number: int, /) -> Mapping:
        """This rank's part of a file that has `stride` bytes for each. All give one `number`."""

    def absent(self) -> list[int]:
        """The ranks that have not posted the latest step."""
