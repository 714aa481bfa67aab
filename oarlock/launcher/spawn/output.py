"""How a job's output reaches the caller's sys.stdout and sys.stderr.

In a terminal the job writes straight to the caller's descriptors. If the caller has replaced its
streams, the output is read from pipes and held until a thread waits for the job. A notebook has the
package `launcher.notebook` instead.
"""

import codecs
import contextlib
import sys
import threading
from collections import deque
from collections.abc import Collection
from typing import Any, TextIO

from oarlock import interrupts

STREAMS = "stdout", "stderr"
_MOST_HELD = 1 << 20  # Past this many bytes, output is printed although nobody is waiting.


class HeldOutput:
    """One thread adds to this, and any thread may print it."""

    def __init__(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("backslashreplace") for name in STREAMS}
        self._pieces: deque[tuple[str, str]] = deque()  # Each has a stream's name and its text.
        self._held = 0
        self._failed: set[str] = set()  # These streams have refused output.
        self._printing = threading.RLock()

    def add(self, name: str, data: bytes) -> None:
        """Take what was read from a stream's pipe, which is empty at its end."""
        if text := self._decoders[name].decode(data, final=not data):
            self._pieces.append((name, text))
            self._held += len(data)
        if self._held > _MOST_HELD:
            with contextlib.suppress(Exception):
                self.print()

    def print(self) -> None:
        if not self._pieces:
            return
        with self._printing:
            self._held = 0
            for _ in range(len(self._pieces)):  # The job may write faster than we can.
                if self._pieces:  # A signal handler may have printed them meanwhile.
                    self._write(*self._pieces.popleft())

    # The next methods matter only to NotebookOutput, which stands in for this class.

    def begin(self) -> None:
        pass

    def expect(self, call: int, ranks: Collection[int]) -> None:
        pass

    def has_all_of(self, ranks: Collection[int]) -> bool:
        return True

    def tick(self) -> float | None:
        return None

    def flush(self) -> None:
        pass

    def say(self, text: str) -> None:
        pass

    def announce(self, text: str) -> None:
        pass

    def refuse_prompts(self) -> None:
        pass

    def attend(self) -> None:
        pass

    def _write(self, name: str, text: str) -> None:
        """Write to one of the caller's streams. The job goes on if that is closed or full."""
        stream = getattr(sys, name)
        if stream is None or getattr(stream, "closed", False) or name in self._failed:
            return
        try:
            print(text, end="", file=stream, flush=True)
        except UnicodeEncodeError:
            self._write(name, text.encode("ascii", "backslashreplace").decode())
        except OSError as error:
            if interrupts.is_interrupt(error):
                raise
            self._failed.add(name)
            notice = (
                f"cannot write to {name} ({error.strerror or error}); the job goes on without it"
            )
            self._write("stderr", f"oarlock: {notice}\n")


def notebook_shell() -> Any:
    """Return IPython's shell if this process is a notebook's kernel, and otherwise None."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_shell and hasattr(get_shell(), "kernel"):
        return get_shell()
    return None


def hand_over_streams() -> bool:
    """Say whether the job can write to our descriptors. If so, put our own output first."""
    if not _writes_to(sys.stdout, 1) or not _writes_to(sys.stderr, 2):
        return False
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError as error:  # The agent deals with a stream that is closed or full.
            if interrupts.is_interrupt(error):
                raise
    return True


def _writes_to(stream: TextIO, descriptor: int) -> bool:
    """Say whether ranks can write where this stream does. A notebook's is not even a file."""
    with contextlib.suppress(AttributeError, ValueError):  # It is None, closed, or no file.
        return stream in (sys.__stdout__, sys.__stderr__) and stream.fileno() == descriptor
    return False
