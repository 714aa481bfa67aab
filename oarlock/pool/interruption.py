"""Lets an interrupt reach a rank's call, and nothing before or after that call."""

import _signal  # type: ignore[import-not-found]  # `signal` adds a slow conversion to enums.
import signal
import threading
from types import FrameType
from typing import Any

_RETRY_AFTER = 0.05  # seconds


class Interrupter:
    """The main thread runs each call in `allowed`. Another thread calls the other methods.

    SIGINT is ignored between calls. A handler that a call installs serves the later calls too.
    """

    def __init__(self) -> None:
        self._main_thread = threading.get_ident()
        self._handler: Any = self._on_signal
        self._number = -1  # This is the latest call that has begun.
        self._is_running = False
        self._asked = -1  # This is the latest call that was to be interrupted.
        self._spares_imports = False
        self._has_raised = False
        self._lock = threading.Lock()
        signal.signal(signal.SIGINT, _ignore)

    def allowed(self, number: int) -> "Interrupter":
        self._has_raised = False
        self._number = number
        return self

    def __enter__(self) -> None:
        _signal.signal(signal.SIGINT, self._handler)
        with self._lock:
            self._is_running = True
            is_late = self._asked == self._number
        if is_late:
            self.__exit__()
            raise KeyboardInterrupt

    def __exit__(self, *_: object) -> None:
        self._is_running = False
        self._handler = _signal.signal(signal.SIGINT, _ignore)
        if self._handler is signal.default_int_handler or not callable(self._handler):
            self._handler = self._on_signal

    def interrupt(self, number: int, spares_imports: bool) -> None:
        with self._lock:
            # The signal has come first, from the agent, if this thread could not get the GIL.
            is_repeated = self._has_raised and self._number == number and self._asked != number
            self._asked = number
            self._spares_imports = spares_imports
            if not is_repeated:
                self._signal(number)

    def was_asked(self, number: int) -> bool:
        return self._asked == number

    def needs_freeing(self, number: int) -> bool:
        """A call that has got its KeyboardInterrupt may be using its groups to save its work."""
        return number > self._number or (self._is_running and not self._has_raised)

    def _signal(self, number: int) -> None:
        if self._is_running and self._number == number:
            signal.pthread_kill(self._main_thread, signal.SIGINT)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        is_outside_call = not self._is_running or (frame and frame.f_globals is globals())
        is_spared = self._spares_imports and self.was_asked(self._number) and _is_importing(frame)
        if is_outside_call or is_spared:
            self._try_again()
        else:
            self._has_raised = True
            raise KeyboardInterrupt

    def _try_again(self) -> None:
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
