"""Keeps signal handlers out of code that must not stop halfway.

Python runs a signal handler on the main thread between any two lines, even those of a destructor.
The handler may raise, as that of Ctrl-C does, or may call oarlock again. Its exception is called an
*interrupt*. Inside `with deferred:` or a function marked `@defer`, signals are only noted, and
their handlers run when the outermost such block ends. So that a long wait can still be interrupted,
it calls `deliver` regularly, at a point where either an exception or another call does no harm.

Blocking the signals would not do, because the kernel then hands them to another thread, and Python
runs the handler all the same. So each handler is replaced while the block lasts, which costs a few
microseconds. The quickest calls cannot afford that, and are written to survive an interrupt.

Python discards an exception that is raised in a destructor. An object may be freed anywhere in the
user's code, so oarlock's objects have no `__del__` or weak reference callback written in Python.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds a slow conversion to enums.
import ctypes
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Generic, NoReturn, ParamSpec, TypeVar

from oarlock.errors import Error

P = ParamSpec("P")
T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

# Both of these are in seconds.
DELIVERY_INTERVAL = 0.05  # A wait calls `deliver` at least this often.
_POSTPONEMENT = 5.0  # Ranks that have just met finish what they met for well within this time.

# Programs are stopped, warned and timed with these signals, and PyTorch's data loader raises on
# SIGCHLD. Looking at all 64 would take too long.
_NAMES = "INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU", "ALRM", "VTALRM", "PROF", "CHLD"
_SIGNALS = [getattr(_signal, f"SIG{name}") for name in _NAMES]

_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_char * 256  # This has room for a `struct sigaction` on any platform.


class _StandIn:
    """Takes a handler's place. It notes the signal inside a block, and otherwise passes it on."""

    def __init__(self, number: int, handler: Handler) -> None:
        self.number = number
        self.handler = handler
        # Setting a Python handler resets the signal's flags, and removes any C library's handler.
        self.action = _Action()
        _sigaction(number, None, self.action)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if deferred.depth:
            deferred.pending[number] = self.handler
        else:
            self.handler(number, frame)


class _Deferred:
    """A block in which no signal handler runs. On other threads than the main one, none does."""

    def __init__(self) -> None:
        self.main_thread = threading.main_thread().ident
        self.depth = 0  # The main thread is inside this many blocks.
        self.stand_ins: list[_StandIn] = []  # Those of the outermost block.
        self.pending: dict[int, Handler] = {}  # by signal
        self.postponed_until = 0.0

    def __enter__(self) -> None:
        if threading.get_ident() != self.main_thread:
            return
        if not self.depth:
            stand_ins: list[_StandIn] = []
            try:
                _replace_handlers(stand_ins)
            except BaseException:
                _restore_handlers(stand_ins)
                raise
            self.stand_ins = stand_ins
            self.postponed_until = 0.0
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        if threading.get_ident() != self.main_thread:
            return
        if self.depth > 1:
            self.depth -= 1
            return
        stand_ins = self.stand_ins
        try:
            self.depth = 0
            _restore_handlers(stand_ins)
        finally:
            if stand_ins:  # An interrupt has cut that short.
                _restore_handlers(stand_ins)
            if self.pending:
                _run_pending()


deferred = _Deferred()


def defer(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function run in `with deferred`."""

    @functools.wraps(function)
    def with_signals_deferred(*arguments: P.args, **keywords: P.kwargs) -> T:
        with deferred:
            return function(*arguments, **keywords)

    return with_signals_deferred


def deliver() -> None:
    """Run the handlers of the signals that have been deferred so far."""
    if not deferred.pending or threading.get_ident() != deferred.main_thread:
        return
    if not deferred.depth or time.monotonic() < deferred.postponed_until:
        return
    depth, stand_ins = deferred.depth, deferred.stand_ins
    try:
        deferred.depth = 0
        _run_pending()
    finally:
        deferred.depth, deferred.stand_ins = depth, stand_ins
        _replace_handlers(stand_ins)  # A handler may have installed another.


def postpone() -> None:
    """Have `deliver` do nothing for a while, or until the outermost block ends.

    Call this before steps that wait, but only for processes that are known to be at work on them.
    """
    if threading.get_ident() == deferred.main_thread:
        deferred.postponed_until = time.monotonic() + _POSTPONEMENT


def put_back(interrupt: BaseException) -> None:
    """Inside a block, defer an interrupt again that `deliver` has raised."""

    def raise_again(*_: object) -> NoReturn:
        raise interrupt

    deferred.pending[0] = raise_again


def is_interrupt(error: BaseException) -> bool:
    """Say whether an exception is an interrupt, and not a failure of the code that it came from."""
    return not isinstance(error, Exception) or came_from_handler(error)


def came_from_handler(error: BaseException) -> bool:
    """Say whether a signal handler that is written in Python has raised an exception."""
    traceback = error.__traceback__
    while traceback is not None:
        if _is_handler(traceback.tb_frame):
            return True
        traceback = traceback.tb_next
    return False


def is_in_handler() -> bool:
    """Say whether the caller is a signal handler, or has been called by one."""
    frame = sys._getframe().f_back
    while frame is not None:
        if _is_handler(frame):
            return True
        frame = frame.f_back
    return False


def _is_handler(frame: FrameType) -> bool:
    """A handler is known by its argument, which is the frame that it was called from."""
    values = list(frame.f_locals.values())
    values += [each[-1] for each in values if type(each) is tuple and each]
    return frame.f_back is not None and any(each is frame.f_back for each in values)


class DeferringLock:
    """A reentrant lock that defers signals while it is held.

    A handler that ran under a lock could see half of a change, or could wait for a thread that
    needs the lock. The wait for the lock itself can be interrupted if `patient` is set, which is
    for a lock whose holder waits for other ranks.
    """

    def __init__(self, *, patient: bool = False) -> None:
        self._lock = threading.RLock()
        self._is_patient = patient

    def __enter__(self) -> None:
        deferred.__enter__()
        try:
            while not self._lock.acquire(True, DELIVERY_INTERVAL):
                if self._is_patient:
                    deliver()
        except BaseException:
            deferred.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        deferred.__exit__()


class OneAtATime:
    """Lets in one call at a time, with signals deferred. Other threads wait for their turn."""

    def __init__(self) -> None:
        self._lock = DeferringLock(patient=True)
        self._call = ""  # Only a signal handler can get the lock while this is set.

    def run(self, call: str, function: Callable[[], T]) -> T:
        with self._lock:
            if self._call:
                raise reentry_error(call, self._call)
            self._call = call
            try:
                return function()
            finally:
                self._call = ""


def reentry_error(call: str, interrupted: str) -> Error:
    """Return the error for a handler's call that would wait for the call that it interrupted."""
    return Error(
        f"{call} cannot run in a signal handler that has interrupted {interrupted}; "
        "have the handler raise an exception or set a flag"
    )


class WeakList(Generic[T]):
    """Holds objects weakly. Unlike a WeakSet, it runs no Python code when one of them is freed."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[T]] = []

    def add(self, item: T) -> None:
        others = [weakref.ref(each) for each in self if each is not item]
        self._references = [*others, weakref.ref(item)]

    def __iter__(self) -> Iterator[T]:
        items = [reference() for reference in self._references]
        return iter([item for item in items if item is not None])


def _replace_handlers(stand_ins: list[_StandIn]) -> None:
    """Put a stand-in in the place of each handler, and add it to the list."""
    for number in _SIGNALS:
        handler = _signal.getsignal(number)
        if callable(handler) and type(handler) is not _StandIn:
            stand_in = _StandIn(number, handler)
            stand_ins.append(stand_in)
            _exchange(number, handler, stand_in)


def _restore_handlers(stand_ins: list[_StandIn]) -> None:
    """Undo `_replace_handlers`, and empty the list."""
    while stand_ins:
        stand_in = stand_ins[-1]
        _exchange(stand_in.number, stand_in, stand_in.handler)
        if _signal.getsignal(stand_in.number) is stand_in.handler:
            _sigaction(stand_in.number, stand_in.action, None)
        stand_ins.pop()


def _exchange(number: int, old: object, new: object) -> None:
    """Replace a signal's handler, unless a handler that has run meanwhile has set another."""
    if _signal.getsignal(number) is old:
        found = _signal.signal(number, new)
        if found is not old:
            _signal.signal(number, found)


def _run_pending() -> None:
    """Run each pending handler, even if an earlier one raises."""
    pending = deferred.pending
    try:
        for number in list(pending):
            handler = pending.pop(number, None)
            if handler is not None:
                handler(number, sys._getframe())
    finally:
        if pending:
            _run_pending()


def _reset_in_child() -> None:
    """A forked child has none of its parent's signals, and the forking thread is its main one."""
    deferred.pending.clear()
    if threading.get_ident() != deferred.main_thread:
        deferred.main_thread = threading.get_ident()
        deferred.depth = 0
        _restore_handlers(deferred.stand_ins)


os.register_at_fork(after_in_child=_reset_in_child)
