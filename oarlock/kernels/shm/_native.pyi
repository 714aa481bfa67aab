from collections.abc import Callable
from typing import Any, NoReturn, Protocol

class _Owner(Protocol):
    def on_tick(self, name: str, array: Any, argument: int) -> None: ...
    def on_wait_over(self, name: str, array: Any, argument: int) -> None: ...
    def on_disagreement(self, name: str, array: Any, argument: int) -> NoReturn: ...
    def on_unusable(self, obstacle: str) -> NoReturn: ...

def segment_size(size: int, /) -> int: ...

class Port:
    def __init__(
        self, descriptor: int, rank: int, size: int, crowded: bool, owner: _Owner, /
    ) -> None: ...
    def set_fallbacks(self, *methods: Callable[..., Any]) -> None:
        """Group's all_reduce, broadcast and barrier, for calls that the next three do not take."""

    def all_reduce(self, x: Any, op: str = "sum") -> Any: ...
    def broadcast(self, x: Any, src: int = 0) -> Any: ...
    def barrier(self) -> None: ...
    def run(self, name: str, array: Any, argument: int, data: Any, tag: int, /) -> None:
        """A checked call on `data`, which stands for `array`. Ranks must agree on `tag`."""

    def post_note(self, name: str, text: bytes, wait: bool, /) -> None:
        """Take a step that carries a text instead of a call."""

    def notes(self) -> list[bytes | None]:
        """By rank, the texts of the latest step."""

    def presence(self) -> list[int]:
        """By rank: 0 if it has posted this step; else 1, or 2 if it has closed its port."""

    def close(self) -> None: ...
