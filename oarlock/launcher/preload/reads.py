"""Notices imports that read what differs between ranks: some variables, and the process id."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NamedTuple

from oarlock.launcher.preload.frames import is_user_file, responsible_frame
from oarlock.launcher.preload.patching import Patch, ReportProblem, replaced, spy_on

# Native code reads variables with these prefixes as it loads, where no patch can see it.
_NATIVE_PREFIXES = ("OMP_", "MKL_", "OPENBLAS_", "KMP_", "FLAGS_", "GLOG_", "XLA_", "TORCH_")

# Calling one of these on a tracked value counts as using it.
_TRACKED_METHODS = (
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


def getpid_patch(report: ReportProblem) -> Patch:
    """Return the patch that reports a module of the user's that reads the process id."""

    def on_call(frame: FrameType, pid: int) -> None:
        if is_user_file(frame.f_code.co_filename):  # Libraries read it only to notice forks.
            report("read the process id", frame)

    return Patch("os.getpid", lambda: spy_on(os, "getpid", on_call))


class _Instruction(NamedTuple):
    """One bytecode instruction in a running frame."""

    frame: FrameType
    offset: int


class VariableWatcher:
    """Records which variables the imports read, and reports those that differ between ranks.

    Libraries often go through all variables to look for a prefix of their own, which is harmless.
    Such a scan gets tracked values, and a tracked value counts as read only if it is used or kept.
    """

    def __init__(self, varying: Collection[str], report: ReportProblem) -> None:
        self._varying = varying
        self._report = report
        self._names_read: set[str] = set()
        self._tracked: list[tuple[str, weakref.ref[str]]] = []  # each value, with its variable
        self._last_keys_call: _Instruction | None = None
        self._on_late_change: Callable[[str, FrameType], None] | None = None

    def environ_patch(self) -> Patch:
        """Return the patch that sees reads of os.environ. It is needed only during the imports."""
        return Patch("os.environ", self._watching_reads)

    def putenv_patch(self) -> Patch:
        """Return the patch behind `report_late_changes`. It must stay in force in the ranks."""
        return Patch("os.putenv", self._watching_changes)

    def report_late_changes(self, callback: Callable[[str, FrameType], None]) -> None:
        """From here on, tell `callback` when the user's code sets a variable that was read."""
        self._on_late_change = callback

    def was_read(self, name: str) -> bool:
        """Return whether an import has looked this variable up, or may have in native code."""
        return name in self._names_read or name.startswith(_NATIVE_PREFIXES)

    def check_for_copies(self) -> None:
        """After an import, report any tracked value that is still alive."""
        self._last_keys_call = None  # Its frame may hold a copy that is otherwise garbage.
        for name, reference in self._tracked:
            if reference() is not None:
                self._report(f"kept a copy of {name}, which differs by rank or attempt")

    @contextlib.contextmanager
    def _watching_reads(self) -> Iterator[None]:
        # Modules hold references to os.environ, so its class is changed instead of the object.
        usual: Any = type(os.environ)
        watcher = self

        class WatchedEnviron(usual):  # type: ignore[misc]
            def keys(self) -> Any:
                # dict(os.environ) calls this and then reads each value, all in one instruction.
                caller = sys._getframe(1)
                watcher._last_keys_call = _Instruction(caller, caller.f_lasti)
                return usual.keys(self)

            def __contains__(self, key: Any) -> bool:
                # This is never a problem, because all ranks have the same names.
                watcher._names_read.add(os.fsdecode(key))
                return self.encodekey(key) in self._data

            def __getitem__(self, key: Any) -> Any:
                name = os.fsdecode(key)
                caller = sys._getframe(1)
                if caller.f_code.co_name == "get":
                    watcher._names_read.add(name)
                return watcher._on_read(name, usual.__getitem__(self, key), caller)

        with (
            replaced(os.environ, "__class__", WatchedEnviron),
            replaced(os.environb, "__class__", WatchedEnviron),
        ):
            yield

    def _watching_changes(self) -> contextlib.AbstractContextManager[None]:
        putenv = os.putenv  # Every assignment to os.environ calls it.

        def watched_putenv(key: Any, value: Any, /) -> None:
            putenv(key, value)
            name = os.fsdecode(key)
            if self._on_late_change and self.was_read(name):
                setter = responsible_frame(sys._getframe(1))
                if setter and is_user_file(setter.f_code.co_filename):
                    self._on_late_change(name, setter)

        return replaced(os, "putenv", watched_putenv)

    def _on_read(self, name: str, value: Any, caller: FrameType) -> Any:
        """Report the read if it is a problem, and return the value that the caller gets."""
        if name not in self._varying:
            return value
        is_iterating = caller.f_code.co_name == "__iter__"
        is_copying = self._last_keys_call == _Instruction(caller, caller.f_lasti)
        reader = responsible_frame(caller)
        is_by_user = reader is not None and is_user_file(reader.f_code.co_filename)
        if (is_iterating or is_copying) and not is_by_user and isinstance(value, str):
            return self._track(name, value)
        self._report_read(name, caller)
        return value

    def _report_read(self, name: str, frame: FrameType) -> None:
        self._report(f"read {name}, which differs by rank or attempt", frame)

    def _track(self, name: str, value: str) -> str:
        """Return a string equal to `value` that reports a read when it is used."""

        def make_method(method_name: str) -> Callable[..., Any]:
            def method(_: str, *args: Any) -> Any:
                self._report_read(name, sys._getframe(1))
                if method_name == "__int__":  # str has no such method of its own.
                    return int(value)
                return getattr(value, method_name)(*args)

            return method

        methods = {method_name: make_method(method_name) for method_name in _TRACKED_METHODS}
        tracked_class = type("str", (str,), methods)
        tracked: str = tracked_class(value)
        self._tracked.append((name, weakref.ref(tracked)))
        return tracked
