"""Warns of a task that has failed, once it is clear that nobody will look at it.

A destructor that printed the warning could swallow an interrupt. So the queues' threads look for
tasks that have been freed, and the rest are reported at exit.
"""

import contextlib
import os
import sys
import weakref

_errors: dict["weakref.ref[object]", str] = {}  # by task
_ignored: tuple[type[BaseException], ...] = ()


def ignore(kind: type[BaseException]) -> None:
    """Never warn of errors of this type, as this process reports them in another way."""
    global _ignored
    _ignored += (kind,)


def add(task: object, error: BaseException) -> None:
    if not isinstance(error, _ignored):
        _errors[weakref.ref(task)] = f"{type(error).__name__}: {error}"


def discard(task: object) -> None:
    _errors.pop(weakref.ref(task), None)


def forget() -> None:
    _errors.clear()


def warn(*, at_exit: bool = False) -> None:
    for task in list(_errors):
        if at_exit or task() is None:
            error = _errors.pop(task, None)
            if error is not None:
                message = f"oarlock: warning: nobody waited for a call that failed: {error}"
                with contextlib.suppress(OSError, ValueError):  # The script may have closed stderr.
                    print(message, file=sys.stderr)


os.register_at_fork(after_in_child=forget)
