"""A file that grows at its end, and is rewritten in a shorter form whenever it gets too large."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import BinaryIO, Generic, Protocol, TypeVar

E = TypeVar("E")


class Layout(Protocol[E]):
    """How the entries of one of a record's files are stored. A module can be one too."""

    FILE_NAME: str

    def encode(self, entry: E) -> bytes: ...

    def size_of(self, entry: E) -> int: ...

    def decode(self, file: BinaryIO) -> Iterator[E]:
        """Yield a file's entries, up to the first that is not whole."""


# This takes entries and a size in bytes, and returns entries of about that size in all.
Shorten = Callable[[Iterable[E], int], Iterable[E]]


class Journal(Generic[E]):
    """Writes one of a record's files, and keeps it below `limit` bytes.

    The file is opened for each write and closed again, because only that makes NFS show the new
    entries to other hosts.
    """

    def __init__(self, folder: str, layout: Layout[E], limit: int) -> None:
        self.limit = limit
        self.size = 0  # This counts only whole entries.
        self._path = os.path.join(folder, layout.FILE_NAME)
        self._layout = layout

    def append(self, entries: Sequence[E], shorten: Shorten[E]) -> None:
        """Add entries. If that raises OSError, none of them counts as added."""
        if not entries:
            return
        with open(self._path, "ab", opener=_open_private) as file:
            if file.tell() > self.size:  # An earlier write has stopped halfway, as on a full disk.
                file.truncate(self.size)
            fits = self.size + sum(map(self._layout.size_of, entries)) <= self.limit
            written = 0
            if fits:
                written = sum(map(file.write, map(self._layout.encode, entries)))
        self.size += written
        if not fits:
            self._rewrite(entries, shorten)

    def _rewrite(self, entries: Sequence[E], shorten: Shorten[E]) -> None:
        """Replace the file atomically, so that a reader sees the whole of one version."""
        draft = f"{self._path}.new"
        try:
            # `shorten` can only estimate how large its entries will be, so it may need more tries.
            wanted = self.limit // 2
            while True:
                with open(self._path, "rb") as old:
                    kept = shorten(chain(self._layout.decode(old), entries), wanted)
                    size = self._write_draft(draft, kept, may_give_up=wanted > 0)
                if size is not None:
                    break
                wanted //= 2
            os.replace(draft, self._path)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise
        self.size = size

    def _write_draft(self, draft: str, entries: Iterable[E], may_give_up: bool) -> int | None:
        """Return the size of the draft, or None if it would leave too little room to grow."""
        with open(draft, "wb", opener=_open_private) as file:
            size = 0
            for entry in entries:
                size += file.write(self._layout.encode(entry))
                if may_give_up and size > self.limit * 3 // 4:
                    return None
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power cut could leave the new file empty.
        return size


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
