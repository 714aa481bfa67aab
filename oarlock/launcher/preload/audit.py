"""Imports modules in the template, watching for anything that a fork would get wrong."""

import contextlib
import fcntl
import importlib
import os
import re
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType, ModuleType
from typing import Any, NoReturn

from oarlock import linux
from oarlock.launcher.preload import reads
from oarlock.launcher.preload.randomness import Randomness

_ASSIGNMENT = (
    r"""(?:environ\[|environ\.setdefault\(|putenv\()\s*["'](\w+)["'](?:\s*\]\s*=(?!=)|\s*,)"""
)
_STATELESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")


def _mute_paddles_logger() -> None:
    """Only rank 0 gives it a handler."""
    if os.environ["PADDLE_TRAINER_ID"] != "0":
        sys.modules["logging"].getLogger("hapi").handlers.clear()


# Modules that read their rank while importing, to an effect that a rank can put right.
_REPAIRS = {"paddle.hapi.logger": _mute_paddles_logger}


class Audit:
    def __init__(self, varying: Collection[str], refuse: Callable[[str], NoReturn]) -> None:
        """`varying` names the variables that differ between ranks or attempts."""
        self._varying = varying
        self._refuse = refuse
        self._target = ""
        self._packages: set[str] = set()
        self._variables = reads.Variables(varying, self._object)
        self._randomness = Randomness(self._object)
        self._descriptors = linux.open_files().keys()
        self._mappings = linux.shared_mappings()

    def load(self, targets: Collection[str]) -> None:
        """Each target is MODULE or MODULE:ATTRIBUTE."""
        with (
            self._variables.watching(),
            self._randomness.watching(),
            reads.pid_watched(self._object),
        ):
            for self._target in targets:
                module, _, attributes = self._target.partition(":")
                try:
                    found: Any = importlib.import_module(module)
                    for name in filter(None, attributes.split(".")):
                        found = getattr(found, name)
                except BaseException as error:
                    self._object(f"raised {type(error).__name__}: {error}")
                self._variables.check()
                for problem in self._leftovers():
                    self._object(problem)
                self._packages.add(package := module.partition(".")[0])
                self._check_script(package)

    def repair(self) -> None:
        """In a new rank, once it has its own variables."""
        self._randomness.reseed()
        for module, repair in _REPAIRS.items():
            if module in sys.modules:
                repair()
        self._variables.watch_changes(self._warn_of_late_change)

    def _warn_of_late_change(self, name: str, frame: FrameType) -> None:
        """Catches what `_check_script` cannot see in the script's text."""
        imported = {
            value.__name__.partition(".")[0]
            for value in frame.f_globals.values()
            if type(value) is ModuleType
        }
        if early := self._packages - imported:
            warnings.warn_explicit(
                f"{name} is set too late for the import of {', '.join(sorted(early))}, which "
                "oarlock has preloaded; if it is meant for that, set it with --env",
                RuntimeWarning,
                frame.f_code.co_filename,
                frame.f_lineno,
                registry=frame.f_globals.setdefault("__warningregistry__", {}),
            )

    def _object(self, problem: str, frame: FrameType | None = None) -> None:
        module = reads.responsible_module(frame)
        if module not in _REPAIRS:
            where = f" (in {module})" if module and module != self._target else ""
            self._refuse(f"importing {self._target} {problem}{where}")

    def _leftovers(self) -> Iterator[str]:
        for descriptor, path in linux.open_files().items():
            if path.startswith("/dev/nvidia"):
                yield "started CUDA, which does not survive a fork"
            elif descriptor not in self._descriptors and not _is_harmless(descriptor, path):
                yield f"left {path} open, which all ranks would share"
        if _threads_at_fork() > 1:
            yield "started threads, which do not survive a fork"
        if linux.shared_mappings() - self._mappings:
            yield "made shared memory or a lock, which all ranks would share"
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            if type((finalizer.peek() or [None])[0]).__name__ == "TemporaryDirectory":
                yield "made a temporary folder, which the first rank to exit would remove"
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            yield "started a process, which would not be the ranks' child"
        if "paddle" in sys.modules:
            yield from (
                f"read {name}, which differs by rank"
                for name in self._varying
                if name.startswith("FLAGS_")
            )

    def _check_script(self, package: str) -> None:
        """A script that sets a variable for a module to read would now set it too late."""
        for name in re.findall(_ASSIGNMENT, script_before_import(package) or ""):
            if self._variables.was_read(name):
                self._object(f"would come before the script sets {name}; set that with --env")


def script_before_import(package: str) -> str | None:
    """The script's text up to its first import of a package. None if it shows no such import."""
    with contextlib.suppress(OSError), open(sys.argv[0], errors="replace") as script:
        text = script.read(1 << 20)
        if found := re.search(rf"(?m)^\s*(?:from|import)\s(?:.*[\s,])?{package}\b", text):
            return text[: found.start()]
    return None


def _is_harmless(descriptor: int, path: str) -> bool:
    return path in _STATELESS_FILES or bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def _threads_at_fork() -> int:
    """Some pools, such as OpenBLAS's, end themselves at a fork and come back when needed."""
    if linux.thread_count() > 1:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            child = os.fork()
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
    deadline = time.monotonic() + 0.2  # a thread that was joined stays listed for a moment
    while linux.thread_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.002)
    return linux.thread_count()
