"""Raises an error in a thread that may be about to read the result of an aborted call."""

import copy
import ctypes
import threading

# A group's failure is recorded and its readers are interrupted under this lock. So a thread that
# sees the failure for itself cannot also be interrupted later, while it handles the error.
lock = threading.RLock()
_shielded: dict[int, BaseException | None] = {}  # by thread, with the error that awaits it


class Shield:
    """Inside, a thread is not interrupted. It gets the error on its way out instead."""

    def __enter__(self) -> None:
        with lock:
            _shielded[threading.get_ident()] = None

    def __exit__(self, kind: object, *_: object) -> None:
        with lock:
            error = _shielded.pop(threading.get_ident(), None)
        if error and not kind:
            raise copy.copy(error)


def interrupt(thread: threading.Thread, error: BaseException) -> bool:
    """Have the thread raise the error, and return False if it has ended.

    Python delivers such an error only at some points: on entering a Python function, after a call
    returns, and at the end of a loop's body. A few more lines may run first.
    """
    kind, arguments = type(error), error.args
    # Python takes only a class for this, and calls it with no arguments.
    members = {
        "__module__": kind.__module__,
        "__init__": lambda self: kind.__init__(self, *arguments),
        "__reduce__": lambda _: (kind, arguments),
    }
    ready_made = ctypes.py_object(type(kind.__name__, (kind,), members))
    with lock:
        if not thread.ident or not thread.is_alive():
            return False
        if thread.ident in _shielded:
            _shielded[thread.ident] = error
            return True
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        return bool(raise_in(ctypes.c_ulong(thread.ident), ready_made))
