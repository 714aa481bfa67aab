"""The protocol of PyTorch's TCPStore, as its clients speak it from version 2.3.

A request is one byte that names an operation, and then that operation's fields. A number is in the
host's byte order. A key, a value or a list has its length in front, as a number of 8 bytes. The
protocol has no errors: all that a server can do with a bad request is to close the connection.
"""

import enum
import struct
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from oarlock.rendezvous.protocol import Refusal

MOST_KEYS = 1 << 17  # PyTorch's server allows as many in one request.
MOST_BYTES = 1 << 30  # This is for one key or one value.

# These are the answers to CHECK, and to WAIT, BARRIER and CANCEL_WAIT.
PRESENT, ABSENT = b"\0", b"\1"
WAIT_IS_OVER, WAIT_IS_CANCELLED = b"\0", b"\1"

_INTEGER = struct.Struct("=q")
_LENGTH = struct.Struct("=Q")


class Operation(enum.IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    GET = 3
    ADD = 4
    CHECK = 5
    WAIT = 6
    NUM_KEYS = 7
    DELETE = 8
    APPEND = 9
    MULTI_GET = 10
    MULTI_SET = 11
    CANCEL_WAIT = 12
    PING = 13
    QUEUE_PUSH = 14
    QUEUE_POP = 15
    QUEUE_LEN = 16
    LIST_KEYS = 17
    BARRIER = 18


# Every client begins with these bytes.
GREETING = struct.pack("=BI", Operation.VALIDATE, 0x3C85F7CE)


class Request(NamedTuple):
    operation: Operation
    fields: list[Any]


# A reader yields how many bytes it needs next, is sent those bytes, and returns what it has read.
# So it can stop wherever the bytes that have arrived run out.
Reader = Generator[int, bytes, Any]


def read_request() -> Reader:
    (code,) = yield 1
    if code not in _FIELDS:
        raise Refusal(f"it asked for operation {code}, which oarlock does not know")
    fields = []
    for read_field in _FIELDS[code]:
        fields.append((yield from read_field()))
    return Request(Operation(code), fields)


def integer(number: int) -> bytes:
    return _INTEGER.pack(number)


def sized(data: bytes) -> list[bytes]:
    """Return a key or a value with its length in front, without copying it."""
    return [_LENGTH.pack(len(data)), data]


def _read_nonce() -> Reader:
    return (yield 4)


def _read_integer() -> Reader:
    return _INTEGER.unpack((yield 8))[0]


def _read_bytes() -> Reader:
    (length,) = _LENGTH.unpack((yield 8))
    if length > MOST_BYTES:
        raise Refusal(f"it sent {length:,} bytes in one piece, and the limit is {MOST_BYTES:,}")
    return (yield length)


def _read_count() -> Reader:
    (count,) = _LENGTH.unpack((yield 8))
    if count > MOST_KEYS:
        raise Refusal(f"it named {count:,} keys in one request, and the limit is {MOST_KEYS:,}")
    return count


def _read_keys() -> Reader:
    keys = []
    for _ in range((yield from _read_count())):
        keys.append((yield from _read_bytes()))
    return keys


def _read_items() -> Reader:
    items = []
    for _ in range((yield from _read_count())):
        key = yield from _read_bytes()
        value = yield from _read_bytes()
        items.append((key, value))
    return items


_FIELDS: dict[int, tuple[Callable[[], Reader], ...]] = {
    Operation.SET: (_read_bytes, _read_bytes),
    Operation.COMPARE_SET: (_read_bytes, _read_bytes, _read_bytes),
    Operation.GET: (_read_bytes,),
    Operation.ADD: (_read_bytes, _read_integer),
    Operation.CHECK: (_read_keys,),
    Operation.WAIT: (_read_keys,),
    Operation.NUM_KEYS: (),
    Operation.DELETE: (_read_bytes,),
    Operation.APPEND: (_read_bytes, _read_bytes),
    Operation.MULTI_GET: (_read_keys,),
    Operation.MULTI_SET: (_read_items,),
    Operation.CANCEL_WAIT: (),
    Operation.PING: (_read_nonce,),
    Operation.QUEUE_PUSH: (_read_bytes, _read_bytes),
    Operation.QUEUE_POP: (_read_bytes,),
    Operation.QUEUE_LEN: (_read_bytes,),
    Operation.LIST_KEYS: (),
    Operation.BARRIER: (_read_bytes, _read_integer),
}
