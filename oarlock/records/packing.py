"""Reads a file of MessagePack lists that a crash may have cut short, or filled up with zeros."""

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgpack

from oarlock.records.schema import is_time


def read_rows(file: BinaryIO, kinds: tuple[type, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield rows up to the first one that does not have these kinds of fields, and a time first.

    Afterwards the file's position is behind the last row that was yielded, so that a later call
    can go on from there.
    """
    start = end = file.tell()
    rows = msgpack.Unpacker(file, use_list=False, read_size=1 << 16)
    with contextlib.suppress(ValueError, TypeError, msgpack.UnpackException):
        for row in rows:
            if tuple(map(type, row)) != kinds or not is_time(row[0]):
                break
            end = start + rows.tell()
            yield row
    file.seek(end)
