"""Lets an interrupt, or the freeing of groups, reach a rank's call, and nothing after that call."""

import _signal  # type: ignore[import-not-found]  # `signal` adds a slow conversion to enums.
import signal
import sys
import threading
from types import FrameType
from typing import Any

from oarlock.pool import groups

_RETRY_AFTER = 0.05  # seconds


class Interrupter:
    """The main thread runs each call in `allowed`. Other threads call `interrupt` and `free`.

    Those two may come before their call has begun. SIGINT is ignored between calls, and a handler
    that a call installs serves the later calls too.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()  # While this is held, no call begins and none is freed.
        self._main_thread = threading.get_ident()
        self._handler: Any = self._on_signal
        self._number = -1  # This is the latest call that has begun.
        self._ended = -1  # This is the latest call that has ended.
        self._is_running = False
        self._has_raised = False
        self._interrupted = -1  # This is the latest call that was to be interrupted.
        self._is_wanted = False  # That interrupt has yet to be raised.
        self._spares_imports = False
        self._freed = -1  # This is the latest call under which the groups have been dropped.
        signal.signal(signal.SIGINT, _ignore)
        self._print_unraisable, sys.unraisablehook = sys.unraisablehook, self._on_unraisable

    @property
    def was_interrupted(self) -> bool:
        return self._interrupted == self._number

    @property
    def was_freed(self) -> bool:
        return self._freed == self._number

    def allowed(self, number: int) -> "Interrupter":
        with self.lock:
            self._has_raised = False
            self._number = number
            if self.was_freed:
                groups.free()
        return self

    def __enter__(self) -> None:
        _signal.signal(signal.SIGINT, self._handler)
        self._is_running = True
        if self.was_interrupted:
            self.__exit__()
            raise KeyboardInterrupt

    def __exit__(self, *_: object) -> None:
        self._is_running = False
        self._ended = self._number
        self._handler = _signal.signal(signal.SIGINT, _ignore)
        if self._handler is signal.default_int_handler or not callable(self._handler):
            self._handler = self._on_signal

    def interrupt(self, number: int, spares_imports: bool) -> None:
        # The signal has come first, from the agent, if this thread could not get the GIL.
        is_repeated = self._has_raised and self._number == number and not self.was_interrupted
        self._interrupted = number
        self._spares_imports = spares_imports
        if not is_repeated:
            self._is_wanted = True
            self._signal(number)

    def free(self, number: int, spares_handlers: bool) -> None:
        """Fail a call's waits for other ranks.

        Groups are dropped only during that call. At other times the rank may be between two
        attempts, where it has no store to tell.
        """
        with self.lock:
            is_current = number == self._number
            if number <= self._ended or (spares_handlers and is_current and self._has_raised):
                return
            self._freed = number
            if is_current:
                groups.free()

    def free_any(self) -> None:
        """Drop the groups, whether or not a call runs."""
        with self.lock:
            self._freed = max(self._freed, self._number)
            groups.free()

    def _signal(self, number: int) -> None:
        with self.lock:
            if self._is_running and self._number == number:
                signal.pthread_kill(self._main_thread, signal.SIGINT)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        if self._has_raised and self.was_interrupted and not self._is_wanted:
            return  # This is the agent's signal, for an interrupt that has come already.
        is_outside_call = not self._is_running or (frame and frame.f_globals is globals())
        is_spared = self._spares_imports and self.was_interrupted and _is_importing(frame)
        if is_outside_call or is_spared:
            self._signal_later()
        else:
            self._has_raised = True
            self._is_wanted = False
            raise KeyboardInterrupt

    def _on_unraisable(self, unraisable: Any) -> None:
        """Python discards an interrupt that it has raised in a destructor, so it is sent again."""
        if unraisable.exc_type is KeyboardInterrupt and self._has_raised and self._is_running:
            self._has_raised = False
            self._is_wanted = True
            self._signal_later()
        else:
            self._print_unraisable(unraisable)

    def _signal_later(self) -> None:
        timer = threading.Timer(_RETRY_AFTER, self._signal, [self._number])
        timer.daemon = True
        timer.start()


def _ignore(number: int, frame: FrameType | None) -> None:
    """Unlike SIG_IGN, this is not inherited by the programs that a rank's threads start."""


def _is_importing(frame: FrameType | None) -> bool:
    while frame:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False
