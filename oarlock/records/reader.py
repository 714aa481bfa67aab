"""Reads one of a record's files, which its agent may still be writing, even on another host."""

import errno
import os
from collections.abc import Iterator
from typing import Generic, TypeVar

from oarlock.errors import MachineError
from oarlock.records.journal import Layout
from oarlock.text import printable

E = TypeVar("E")

_REMEMBERED = 64  # A reader knows its place in a file again by so many bytes before it.


def open_without_waiting(path: str, flags: int) -> int:
    """This is an opener for `open`. A FIFO in a file's place would otherwise block forever."""
    return os.open(path, flags | os.O_NONBLOCK)


class Reader(Generic[E]):
    """Reads a growing file. When the file has been rewritten, it starts again from the top.

    It opens the file anew each time, because NFS may otherwise go on showing the old contents.
    """

    def __init__(self, folder: str, layout: Layout[E]) -> None:
        self._path = os.path.join(folder, layout.FILE_NAME)
        self._layout = layout
        self._offset = 0
        self._last_mark = (0, b"")

    def read_on(self) -> Iterator[E]:
        """Yield the entries that have come since the last call. The file need not exist."""
        try:
            with open(self._path, "rb", opener=open_without_waiting) as file:
                if self._mark(file.fileno()) != self._last_mark:
                    self._offset = 0
                file.seek(self._offset)
                yield from self._layout.decode(file)
                self._offset = file.tell()
                self._last_mark = self._mark(file.fileno())
        except FileNotFoundError:
            return
        except OSError as error:
            problem = f"cannot read {printable(self._path)} ({error.strerror})"
            if error.errno == errno.ESTALE:  # On NFS, a file that is replaced is gone at once.
                raise FileReplaced(problem, "its job has just rewritten it, so try again") from None
            raise MachineError(problem, "without that file, the rest of the record opens") from None

    def _mark(self, descriptor: int) -> tuple[int, bytes]:
        """Return what tells this file from a rewritten one, which may get its inode number back."""
        start = max(0, self._offset - _REMEMBERED)
        return os.fstat(descriptor).st_ino, os.pread(descriptor, self._offset - start, start)


class FileReplaced(MachineError):
    """Another host has replaced the file while it was being read."""
