"""A short form for long lists of integers, such as ranks or exit codes, which may also hold None.

The list is compressed. Unless it has a None, the differences between neighbours are taken first. So
8,000 ranks in a row take about 40 bytes, and a random half of them about 1,400.
"""

import functools
import itertools
import operator
import types
import zlib
from typing import Any

import msgpack

_SHORTEST = 64  # A shorter list is not worth the time.
_LARGEST = 2**31  # Ranks and exit codes are below this, and differences must fit MessagePack.
_MOST_BYTES = 16 << 20


def is_worth_packing(value: Any) -> bool:
    if type(value) is not list or len(value) < _SHORTEST:
        return False
    if not set(map(type, value)) <= {int, types.NoneType}:
        return False
    return max(map(abs, filter(None, value)), default=0) < _LARGEST


def pack(numbers: list[Any]) -> bytes:
    if None not in numbers:
        numbers = list(map(operator.sub, numbers, [0, *numbers]))
    return zlib.compress(msgpack.packb(numbers))


def unpack(packed: bytes) -> list[int | None]:
    """Raises ValueError or TypeError if `pack` did not make these bytes."""
    return list(_unpack_once(packed))


@functools.lru_cache(4)  # Many ranks tell the leader of the same list, as when they wait together.
def _unpack_once(packed: bytes) -> tuple[int | None, ...]:
    try:
        numbers = msgpack.unpackb(zlib.decompressobj().decompress(packed, _MOST_BYTES))
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if None in numbers:
        return tuple(numbers)
    return tuple(itertools.accumulate(numbers, initial=0))[1:]
