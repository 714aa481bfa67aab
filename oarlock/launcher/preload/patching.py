"""The tools with which the template changes its interpreter, in order to watch the imports."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, Protocol


class Patch(NamedTuple):
    """One change to the interpreter. It is in force inside the context that `apply` returns."""

    name: str  # what is changed, such as "os.getpid"
    apply: Callable[[], contextlib.AbstractContextManager[object]]


class ReportProblem(Protocol):
    """A callback that is told why the current import cannot be preloaded.

    `problem` completes the sentence "importing MODULE ...". `frame` is the code that caused it.
    """

    def __call__(self, problem: str, frame: FrameType | None = None) -> None: ...


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute, and restore it at the end."""
    original = getattr(owner, name)
    _assign(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def spy_on(owner: Any, name: str, on_call: Callable[..., None]) -> Iterator[None]:
    """After each call of a function, call `on_call(calling_frame, result, *args, **keywords)`."""
    original = getattr(owner, name)
    is_active = True

    def spy(*args: Any, **keywords: Any) -> Any:
        result = original(*args, **keywords)
        if is_active:  # A module may keep a reference to the spy, as `from os import getpid` does.
            on_call(sys._getframe(1), result, *args, **keywords)
        return result

    _assign(owner, name, spy)
    try:
        yield
    finally:
        is_active = False
        if getattr(owner, name) is spy:  # Otherwise a module has made a patch of its own.
            setattr(owner, name, original)


def _assign(owner: Any, name: str, value: Any) -> None:
    setattr(owner, name, value)
    if getattr(owner, name) is not value:
        raise AttributeError(f"assigning to {name} has no effect")
