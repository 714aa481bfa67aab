"""How a process of the launcher begins and ends, whatever state its parent has left it in."""

import contextlib
import marshal
import os
import signal
import sys

from oarlock import limits, linux
from oarlock.errors import UsageError

REFUSED = 2  # This is the exit code of a command that could not begin.

_error_file: int | None = None


def prepare(null_mode: int = os.O_RDWR) -> None:
    """Undo what a parent may pass on and nothing else here expects.

    A closed standard stream becomes /dev/null, opened in `null_mode`.
    """
    linux.fill_standard_descriptors(null_mode)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # While it is ignored, exit codes are lost.


def say(message: str) -> None:
    """Print a line on stderr, if that is possible."""
    with contextlib.suppress(OSError):
        os.write(2, f"oarlock: {message}\n".encode(errors="backslashreplace"))


def cause_of(error: BaseException) -> UsageError | None:
    """Return what the user can do about an error, or None if it is a fault of oarlock's."""
    if isinstance(error, UsageError):
        return error
    return limits.explain(error)


def report_to(descriptor: int) -> None:
    """Have `report` write a cause's marshalled `args` to this file, for spawn() to raise."""
    global _error_file
    os.set_inheritable(descriptor, False)
    _error_file = descriptor


def report(error: BaseException, code: int = REFUSED) -> int:
    """Print the error that ends this process. Return `code`, unless oarlock is at fault."""
    cause = cause_of(error)
    if cause and _error_file is not None:
        with contextlib.suppress(OSError):
            os.pwrite(_error_file, marshal.dumps(cause.args), 0)
            return code
    if cause:
        say(f"error: {cause}")
        return code
    say("internal error; please report it")
    sys.excepthook(type(error), error, error.__traceback__)
    return os.EX_SOFTWARE
