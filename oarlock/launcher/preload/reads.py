"""Notices imports that read what differs between ranks: some variables, and the process id."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, Protocol

# Native code reads these as it loads, where we cannot see it.
_READ_NATIVELY = ("OMP_", "MKL_", "OPENBLAS_", "KMP_", "FLAGS_", "GLOG_", "XLA_", "TORCH_")


class Objector(Protocol):
    def __call__(self, problem: str, frame: FrameType | None = None) -> None: ...


def is_users(path: str | None) -> bool:
    """Whether a module's file is neither Python's own nor an installed library's."""
    if (
        not path
        or not os.path.isabs(path)
        or path.startswith(os.path.dirname(os.__file__) + os.sep)
    ):
        return False
    return not {"site-packages", "dist-packages"} & set(path.split(os.sep))


def responsible_module(frame: FrameType | None) -> str:
    frame = _outside_standard_library(frame)
    return str(frame.f_globals.get("__name__")) if frame else ""


def _outside_standard_library(frame: FrameType | None) -> FrameType | None:
    """The nearest such caller, unless one of the standard library's own modules is loading."""
    while frame:
        name = str(frame.f_globals.get("__name__"))
        standard = name.partition(".")[0] in sys.stdlib_module_names
        if not standard and not name.startswith(__package__):
            return frame
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return None


@contextlib.contextmanager
def spied(owner: Any, name: str, on_call: Callable[..., None]) -> Iterator[None]:
    """After each call of a function, `on_call` gets the caller, the result and the arguments."""
    original, active = getattr(owner, name), True

    def spy(*args: Any, **keywords: Any) -> Any:
        result = original(*args, **keywords)
        if active:  # a module may have kept a reference
            on_call(sys._getframe(1), result, *args, **keywords)
        return result

    setattr(owner, name, spy)
    try:
        yield
    finally:
        active = False
        if getattr(owner, name) is spy:
            setattr(owner, name, original)


def pid_watched(objector: Objector) -> contextlib.AbstractContextManager[None]:
    def on_call(frame: FrameType, _: int) -> None:
        if is_users(frame.f_code.co_filename):  # libraries ask so as to notice forks
            objector("read the process id", frame)

    return spied(os, "getpid", on_call)


class Variables:
    """Libraries also go through all variables, looking for a prefix. Such a sweep gets marked
    values, which count as read only if they are used or kept."""

    def __init__(self, varying: Collection[str], objector: Objector) -> None:
        self._read: set[str] = set()
        self._varying = varying
        self._objector = objector
        self._marked: list[tuple[str, weakref.ref[str]]] = []
        self._copier: tuple[FrameType, int] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        usual: Any = type(os.environ)
        watcher = self

        class Watched(usual):  # type: ignore[misc]
            def keys(self) -> Any:  # dict(os.environ) then reads each value from C
                watcher._copier = sys._getframe(1), sys._getframe(1).f_lasti
                return usual.keys(self)

            def __contains__(self, key: Any) -> bool:  # all ranks have the same names
                watcher._read.add(os.fsdecode(key))
                return self.encodekey(key) in self._data

            def __getitem__(self, key: Any) -> Any:
                frame = sys._getframe(1)
                if frame.f_code.co_name == "get":
                    watcher._read.add(os.fsdecode(key))
                return watcher._on_read(os.fsdecode(key), usual.__getitem__(self, key), frame)

        os.environ.__class__ = os.environb.__class__ = Watched
        try:
            yield
        finally:
            os.environ.__class__ = os.environb.__class__ = usual

    def watch_changes(self, warn: Callable[[str, FrameType], None]) -> None:
        """In a rank: tell `warn` when the user's code sets a variable that an import has read."""
        putenv = os.putenv

        def watched_putenv(key: Any, value: Any, /) -> None:
            putenv(key, value)
            name, frame = os.fsdecode(key), _outside_standard_library(sys._getframe(1))
            if frame and self.was_read(name) and is_users(frame.f_code.co_filename):
                warn(name, frame)

        os.putenv = watched_putenv

    def was_read(self, name: str) -> bool:
        return name in self._read or name.startswith(_READ_NATIVELY)

    def check(self) -> None:
        self._copier = None  # its frame may hold a copy
        for name, value in self._marked:
            if value() is not None:
                self._objector(f"kept a copy of {name}, which differs by rank or attempt")

    def _on_read(self, name: str, value: Any, frame: FrameType) -> Any:
        if name not in self._varying:
            return value
        sweeping = frame.f_code.co_name == "__iter__" or self._copier == (frame, frame.f_lasti)
        reader = _outside_standard_library(frame)
        by_user = reader and is_users(reader.f_code.co_filename)
        if sweeping and not by_user and isinstance(value, str):
            return self._mark(name, value)
        self._object(name, frame)
        return value

    def _object(self, name: str, frame: FrameType) -> None:
        self._objector(f"read {name}, which differs by rank or attempt", frame)

    def _mark(self, name: str, value: str) -> str:
        def use(method: str) -> Callable[..., Any]:
            def used(_: str, *args: Any) -> Any:
                self._object(name, sys._getframe(1))
                return int(value) if method == "__int__" else getattr(value, method)(*args)

            return used

        uses = (
            "__int__",
            "__eq__",
            "__ne__",
            "__hash__",
            "__format__",
            "__str__",
            "__add__",
            "__radd__",
            "split",
        )
        marked: str = type("str", (str,), {method: use(method) for method in uses})(value)
        self._marked.append((name, weakref.ref(marked)))
        return marked
