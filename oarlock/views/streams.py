"""Makes a command's stdout and stderr safe to print to, wherever they lead.

A command whose stdout fails ends at once, with the exit code that a job would have. One whose
stderr fails goes on without it.
"""

import codecs
import errno
import io
import os
import select
import signal
import sys
from typing import Any, TextIO

from oarlock.launcher.base.program import say

_STDOUT, _STDERR = 1, 2
_ESCAPE = "oarlock.escape"


class _Stream(io.FileIO):
    has_failed = False

    def write(self, data: Any) -> int:
        while not self.has_failed:
            try:
                return os.write(self.fileno(), data)
            except BlockingIOError:  # Another program has made the descriptor non-blocking.
                select.select([], [self], [])
            except OSError as error:
                self.has_failed = True
                if self.fileno() == _STDOUT:
                    _end_command(error)
        return len(data)


def protect() -> None:
    """Replace sys.stdout and sys.stderr. Descriptors 1 and 2 must be open."""
    codecs.register_error(_ESCAPE, _escape)
    sys.stdout = _protected(_STDOUT, sys.stdout)
    sys.stderr = _protected(_STDERR, sys.stderr)


def _protected(descriptor: int, original: TextIO | None) -> TextIO:
    stream = _Stream(descriptor, "w", closefd=False)
    encoding = "utf-8"
    if original is not None:
        encoding = original.encoding
    return io.TextIOWrapper(io.BufferedWriter(stream), encoding, _ESCAPE, line_buffering=True)


def _end_command(error: OSError) -> None:
    if error.errno in (errno.EPIPE, errno.ECONNRESET):  # The reader, such as `head`, has enough.
        sys.exit(128 + signal.SIGPIPE)
    say(f"error: cannot write to stdout ({error.strerror}); send it somewhere else")
    sys.exit(os.EX_IOERR)


def _escape(error: UnicodeError) -> tuple[str | bytes, int]:
    """Write bytes that were never decoded as they came, and escape what the locale lacks."""
    assert isinstance(error, UnicodeEncodeError)
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.lookup_error("backslashreplace")(error)
