"""Reads a file of MessagePack lists that a crash may have cut short, or filled up with zeros."""

import contextlib
from collections.abc import Iterator
from typing import BinaryIO, TypeVar, get_type_hints

import msgpack

from oarlock.records.schema import is_time

Row = TypeVar("Row")


def read_rows(file: BinaryIO, kind: type[Row]) -> Iterator[Row]:
    """Yield rows of a NamedTuple that begins with a time, up to the first that does not fit it.

    Further fields are ignored, because a later release may add some. Afterwards the file's position
    is behind the last row that was yielded, so that a later call can go on from there.
    """
    types = tuple(get_type_hints(kind).values())
    start = end = file.tell()
    rows = msgpack.Unpacker(file, use_list=False, read_size=1 << 16)
    with contextlib.suppress(ValueError, TypeError, LookupError, msgpack.UnpackException):
        for row in rows:
            fields = row[: len(types)]
            if tuple(map(type, fields)) != types or not is_time(fields[0]):
                break
            end = start + rows.tell()
            yield kind(*fields)
    file.seek(end)
