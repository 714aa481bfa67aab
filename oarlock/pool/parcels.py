"""A parcel is a call as it travels to a pool's ranks. packing.py makes it, unpacking.py opens it.

A small one travels in its message. A large one is written to a file in memory, once for each host.
The ranks map that file privately, so an array's pages are copied only when a rank writes to them.
"""

import io
import itertools
import mmap
import os
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from oarlock import linux
from oarlock.errors import PeerLost

# These are in bytes.
LARGE = 64 << 10  # A message of this size still fits into a socket, so sending it never waits.
_MAPPED = 4 << 20  # A mapping holds a descriptor, so smaller files are read instead.
_ALIGNMENT = 64

# Values of these types need none of cloudpickle, whose start takes much of a quick call's time.
SCALARS = frozenset([type(None), bool, int, float, str])


class Parcel(NamedTuple):
    """A packed call. It is either `data`, or pieces with these `sizes` in a `file`."""

    data: bytes
    file: io.FileIO | None
    sizes: list[int]
    classes: list[type]  # These are the originals, for which a result may hold only a number.
    sources: dict[str, list[str]]


class Buffers(list[memoryview]):
    """Collects the large buffers that a pickler meets, which then stay out of its pickle."""

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        if memoryview(buffer).nbytes < LARGE:
            return True
        self.append(buffer.raw())
        return False


def write_file(pieces: Sequence[Any]) -> io.FileIO:
    """Return a file in memory with these pieces, each of which is aligned as an array needs."""
    file = io.FileIO(linux.anonymous_memory(), "r+")
    try:
        for start, piece in zip(_starts(list(map(len, pieces))), pieces, strict=False):
            rest = memoryview(piece)
            while rest:
                count = os.pwrite(file.fileno(), rest, start)
                start += count
                rest = rest[count:]
    except BaseException:
        file.close()
        raise
    return file


def read_file(path: str, sizes: list[int]) -> list[memoryview]:
    """Return this process's own copy of each piece."""
    with _open_in_other_process(path) as file:
        if sum(sizes) < _MAPPED:
            whole = memoryview(bytearray(file.read()))
        else:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [whole[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=False)]


def _open_in_other_process(path: str) -> io.BufferedReader:
    """Open a file that the caller or a rank keeps. Raise PeerLost if that process has died."""
    try:
        return open(path, "rb")
    except (FileNotFoundError, PermissionError, ProcessLookupError) as error:
        problem = str(error)  # The error depends on how far the process's exit has got.
    # Blame goes by the first error of a chain, so PeerLost is raised outside the handler.
    raise PeerLost(f"the process that keeps the call's arguments cannot be reached: {problem}")


def _starts(sizes: list[int]) -> Iterator[int]:
    return itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
