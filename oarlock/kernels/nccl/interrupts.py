"""Raises an error in a thread that may be about to read the result of an aborted call."""

import copy
import ctypes
import threading

_lock = threading.Lock()
_shielded: dict[int, BaseException | None] = {}  # by thread, with the error that awaits it


class Shield:
    """Inside, a thread is not interrupted. It gets the error on its way out instead."""

    def __enter__(self) -> None:
        with _lock:
            _shielded[threading.get_ident()] = None

    def __exit__(self, kind: object, *_: object) -> None:
        with _lock:
            error = _shielded.pop(threading.get_ident(), None)
        if error and not kind:
            raise copy.copy(error)


def interrupt(thread: threading.Thread, error: BaseException) -> bool:
    """It takes effect before the thread's next line of Python. False if the thread has ended."""
    kind, arguments = type(error), error.args
    # Python takes only a class for this, and calls it with no arguments.
    members = {
        "__module__": kind.__module__,
        "__init__": lambda self: kind.__init__(self, *arguments),
        "__reduce__": lambda _: (kind, arguments),
    }
    ready_made = ctypes.py_object(type(kind.__name__, (kind,), members))
    with _lock:
        if not thread.ident or not thread.is_alive():
            return False
        if thread.ident in _shielded:
            _shielded[thread.ident] = error
            return True
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        return bool(raise_in(ctypes.c_ulong(thread.ident), ready_made))
