"""Imports modules in the template, and watches for anything that a fork would get wrong."""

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
from oarlock.launcher.preload.frames import responsible_module
from oarlock.launcher.preload.patching import Patch
from oarlock.launcher.preload.randomness import RandomnessWatcher
from oarlock.launcher.preload.reads import VariableWatcher, getpid_patch

# This finds NAME in `environ["NAME"] =`, `environ.setdefault("NAME",` and `putenv("NAME",`.
_ASSIGNMENT = (
    r"""(?:environ\[|environ\.setdefault\(|putenv\()\s*["'](\w+)["'](?:\s*\]\s*=(?!=)|\s*,)"""
)
_LONGEST_SCRIPT = 1 << 20  # characters that are searched
_STATELESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")
_THREAD_EXIT_TIME = 0.2  # seconds for which a thread that was joined may stay listed


def _mute_paddle_logger() -> None:
    """Remove the handler that Paddle gives to its logger only on rank 0."""
    if os.environ["PADDLE_TRAINER_ID"] != "0":
        sys.modules["logging"].getLogger("hapi").handlers.clear()


# These modules read their rank as they load, but each rank can correct the effect afterwards.
_REPAIRS = {"paddle.hapi.logger": _mute_paddle_logger}


class Audit:
    """Imports the modules to preload, and refuses if a forked rank would differ from a fresh one.

    `varying` names the variables that differ between ranks or attempts. `refuse` is given the
    reason for a refusal, and ends the process.
    """

    def __init__(self, varying: Collection[str], refuse: Callable[[str], NoReturn]) -> None:
        self._varying = varying
        self._refuse = refuse
        self._target = ""  # the one that is being imported
        self._packages: set[str] = set()  # the top-level packages of the imported targets
        self._variables = VariableWatcher(varying, self._report)
        self._randomness = RandomnessWatcher(self._report)
        self._descriptors_before = linux.open_files().keys()
        self._mappings_before = linux.shared_mappings()
        self._lasting_patches = contextlib.ExitStack()  # never closed, so the ranks inherit them

    def load(self, targets: Collection[str]) -> None:
        """Import the targets, each of which is MODULE or MODULE:ATTRIBUTE."""
        with contextlib.ExitStack() as import_patches:
            for patch in self._import_patches():
                self._apply(patch, import_patches)
            for target in targets:
                self._load_target(target)
            if "numpy" in sys.modules and _script_calls_recover():
                self._load_for_recovery()
        self._randomness.find_numpy_instances()
        self._apply(self._variables.putenv_patch(), self._lasting_patches)

    def adapt_to_rank(self) -> None:
        """Correct what a new rank has inherited. The rank must have its own variables already."""
        self._randomness.reseed()
        for module, repair in _REPAIRS.items():
            if module in sys.modules:
                repair()
        self._variables.report_late_changes(self._warn_of_late_change)

    def all_patches(self) -> list[Patch]:
        """Return every patch that preloading needs, so that `oarlock doctor` can try them."""
        return [*self._import_patches(), self._variables.putenv_patch()]

    def _import_patches(self) -> list[Patch]:
        return [
            self._variables.environ_patch(),
            *self._randomness.patches(),
            getpid_patch(self._report),
        ]

    def _apply(self, patch: Patch, stack: contextlib.ExitStack) -> None:
        """Apply a patch or refuse, because without it a difference could go unnoticed."""
        try:
            stack.enter_context(patch.apply())
        except Exception as error:
            self._refuse(
                f"this Python does not let oarlock watch {patch.name} "
                f"({type(error).__name__}: {error})"
            )

    def _load_target(self, target: str) -> None:
        self._target = target
        module, _, attributes = target.partition(":")
        try:
            found: Any = importlib.import_module(module)
            for name in filter(None, attributes.split(".")):
                found = getattr(found, name)
        except BaseException as error:
            self._report(f"raised {type(error).__name__}: {error}")
        self._variables.check_for_copies()
        for problem in self._leftovers():
            self._report(problem)
        package = module.partition(".")[0]
        self._packages.add(package)
        self._check_script(package)

    def _load_for_recovery(self) -> None:
        """Import what a lost rank's replacement would, while all other ranks wait for it."""
        if "torch" in sys.modules:  # The first optimizer imports this, which takes a second.
            self._load_target("torch._dynamo")
        self._load_target("oarlock.recovery.api")

    def _report(self, problem: str, frame: FrameType | None = None) -> None:
        """Refuse because of a problem, unless the module that caused it can be repaired."""
        module = responsible_module(frame)
        if module in _REPAIRS:
            return
        reason = f"importing {self._target} {problem}"
        if module and module != self._target:
            reason += f" (in {module})"
        self._refuse(reason)

    def _leftovers(self) -> Iterator[str]:
        """Describe each thing that the imports have left in this process and a fork would spoil."""
        if "mpi4py.MPI" in sys.modules:
            yield "loaded MPI, which each rank must start by itself"
        for descriptor, path in linux.open_files().items():
            if path.startswith("/dev/nvidia"):
                yield "started CUDA, which does not survive a fork"
            elif descriptor not in self._descriptors_before and not _can_share(descriptor, path):
                yield f"left {path} open, which all ranks would share"
        if _count_threads_after_fork() > 1:
            yield "started threads, which do not survive a fork"
        if linux.shared_mappings() - self._mappings_before:
            yield "made shared memory or a lock, which all ranks would share"
        if _has_temporary_folder():
            yield "made a temporary folder, which the first rank to exit would remove"
        if linux.has_children():
            yield "started a process, which would not be the ranks' child"
        if "paddle" in sys.modules:  # Its native code reads every FLAGS_ variable as it loads.
            for name in self._varying:
                if name.startswith("FLAGS_"):
                    yield f"read {name}, which differs by rank"

    def _check_script(self, package: str) -> None:
        """Report a variable that the script sets for the package, which would come too late."""
        for name in re.findall(_ASSIGNMENT, script_before_import(package) or ""):
            if self._variables.was_read(name):
                self._report(f"would come before the script sets {name}; set that with --env")

    def _warn_of_late_change(self, name: str, frame: FrameType) -> None:
        """Warn about an assignment that `_check_script` could not see in the script's text.

        If the assigning module has imported a package already, then the assignment was not meant
        for that import, and would have come after it in a fresh rank too.
        """
        imported = {
            value.__name__.partition(".")[0]
            for value in frame.f_globals.values()
            if type(value) is ModuleType
        }
        not_yet_imported = ", ".join(sorted(self._packages - imported))
        if not_yet_imported:
            warnings.warn_explicit(
                f"{name} is set too late for the import of {not_yet_imported}, which "
                "oarlock has preloaded; if it is meant for that, set it with --env",
                RuntimeWarning,
                frame.f_code.co_filename,
                frame.f_lineno,
                registry=frame.f_globals.setdefault("__warningregistry__", {}),
            )


def script_before_import(package: str) -> str | None:
    """Return the script's text up to its first import of a package, or None if it shows none."""
    text = _read_script()
    statement = re.search(rf"(?m)^\s*(?:from|import)\s(?:.*[\s,])?{package}\b", text)
    if statement is None:
        return None
    return text[: statement.start()]


def _script_calls_recover() -> bool:
    pattern = r"\boarlock\.recover\b|\bfrom oarlock import .*\brecover\b"
    return re.search(pattern, _read_script()) is not None


def _read_script() -> str:
    try:
        with open(sys.argv[0], errors="replace") as script:
            return script.read(_LONGEST_SCRIPT)
    except OSError:
        return ""


def _can_share(descriptor: int, path: str) -> bool:
    """Return whether ranks can share an open file, which they can if its position is irrelevant."""
    return path in _STATELESS_FILES or bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def _count_threads_after_fork() -> int:
    """Return the number of threads that are left after a trial fork.

    Some thread pools, such as OpenBLAS's, end themselves at a fork and come back when needed.
    """
    if linux.thread_count() > 1:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns about a fork with threads.
            child = os.fork()
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
    deadline = time.monotonic() + _THREAD_EXIT_TIME
    while linux.thread_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.002)
    return linux.thread_count()


def _has_temporary_folder() -> bool:
    """Return whether a `tempfile.TemporaryDirectory` is waiting to be removed at exit."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        pending = finalizer.peek()
        if pending:
            owner, *_ = pending
            if type(owner).__name__ == "TemporaryDirectory":
                return True
    return False
