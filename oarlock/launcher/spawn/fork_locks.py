"""Lets the ranks use the locks that multiprocessing has made for forked processes.

Every lock, queue, event and value of multiprocessing is built on semaphores. Those of the "fork"
context have no name, so a new interpreter cannot open them. Nor can they be replaced by named ones,
since the caller's own children may be using them. So the caller acts on them for the ranks.

One thread of the caller serves all ranks, and must never block. A rank therefore waits for a
semaphore by trying again and again.
"""

import os
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from oarlock import interrupts

_TRY_ACQUIRE, _RELEASE, _GET_VALUE = range(3)
_RECURSIVE = 0  # This is multiprocessing's number for the kind of an RLock's semaphore.
# A rank pauses for a tenth of the time that it has waited so far, within these many seconds.
_SHORTEST_PAUSE = 0.0002
_LONGEST_PAUSE = 0.02


def operate(lock: Any, operation: int) -> int:
    """In the caller, do what a rank has asked for, and return the answer."""
    semaphore = lock._semlock
    if operation == _GET_VALUE:
        return int(semaphore._get_value())
    if operation == _TRY_ACQUIRE:
        if semaphore.kind == _RECURSIVE and semaphore._is_mine():
            return False  # This thread holds it for another rank.
        return bool(semaphore.acquire(False))
    try:
        semaphore.release()
    except ValueError:
        return False
    return True


def rebuild(cls: Any, ask: Callable[[int], int], kind: int, maxvalue: int) -> Any:
    """In a rank, make a lock of multiprocessing's class `cls`. `ask` has the caller `operate`."""
    lock = cls.__new__(cls)
    lock._semlock = _CallersSemaphore(ask, kind, maxvalue)
    lock._is_fork_ctx = False  # Pickling the lock reads this, and then `handle`, which refuses.
    lock._make_methods()
    return lock


class _CallersSemaphore:
    """Takes the place of a `_multiprocessing.SemLock`, whose members these are."""

    name = None

    def __init__(self, ask: Callable[[int], int], kind: int, maxvalue: int) -> None:
        self.kind = kind
        self.maxvalue = maxvalue
        self._ask = ask
        self._holder = (0, 0)  # This process and thread have acquired it last.
        self._depth = 0

    @property
    def handle(self) -> NoReturn:
        raise RuntimeError("only a forked process can be given a lock of the fork context")

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        start = time.monotonic()
        while not self._try_acquire():
            waited = time.monotonic() - start
            if not block or (timeout is not None and waited >= timeout):
                return False
            time.sleep(min(max(waited / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        return True

    def _try_acquire(self) -> bool:
        is_acquired = False
        try:
            with interrupts.deferred:
                is_acquired = self._holds_recursively() or bool(self._ask(_TRY_ACQUIRE))
                if is_acquired:
                    if not self._is_mine():
                        self._holder, self._depth = _this_thread(), 0
                    self._depth += 1
        except BaseException:
            if is_acquired:  # Whoever gets an interrupt from `acquire` will not call `release`.
                self.release()
            raise
        return is_acquired

    @interrupts.defer
    def release(self) -> None:
        if self.kind == _RECURSIVE and not self._is_mine():
            raise AssertionError("attempt to release recursive lock not owned by thread")
        self._depth -= 1
        if not self._holds_recursively() and not self._ask(_RELEASE):
            raise ValueError("semaphore or lock released too many times")

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()

    def _holds_recursively(self) -> bool:
        return self.kind == _RECURSIVE and self._is_mine()

    def _is_mine(self) -> bool:
        return self._depth > 0 and self._holder == _this_thread()

    def _count(self) -> int:
        return self._depth

    def _get_value(self) -> int:
        return self._ask(_GET_VALUE)

    def _is_zero(self) -> bool:
        return not self._get_value()


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()
