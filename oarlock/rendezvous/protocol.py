"""The messages: MessagePack lists that start with the protocol's version.

request: [VERSION, id, operation, *arguments]
reply:   [VERSION, id, status, value]
"""

import itertools
from typing import Any, NamedTuple

import msgpack

VERSION = 1
ADDRESS_VARIABLE = "OARLOCK_RENDEZVOUS"

MAX_KEY = 1024  # characters
MAX_VALUE = 16 << 20
MAX_STORED = 256 << 20  # all keys and values together
MAX_MESSAGE = MAX_VALUE + (64 << 10)

LEADER, ALL = -1, -2  # whom an agent can tell something, besides one by its position

# A reply's status. With LOST, the value is a list of departures.
OK, REFUSED, LOST = "ok", "refused", "lost"


class RankExit(NamedTuple):
    rank: int
    pid: int | None  # None once the whole rank has gone; a wrapper may start another process
    how: str  # completes "rank N ..."
    scope: str = ""  # a group's name, if the rank has given up only on that
    failed: bool = False


class Waiting(NamedTuple):
    """What a rank tells its agent about a call that others keep from finishing."""

    state: str  # slow, done, or why the call failed: lost, timeout, mismatch
    call: str
    ranks: list[int]  # those at fault
    since: float  # time.monotonic() on this host
    warn_after: float

    @classmethod
    def read(cls, fields: list[Any]) -> "Waiting":
        check(fields, (str, str, [int], float, float | int))
        return cls(*fields)


def encode(*fields: Any) -> bytes:
    return bytes(msgpack.packb([VERSION, *fields], unicode_errors="surrogateescape"))


def decode(message: bytes, at_least: int = 1) -> list[Any]:
    """The fields after the version. Raises ValueError for anything but a message of ours."""
    try:
        fields = msgpack.unpackb(message, strict_map_key=False, unicode_errors="surrogateescape")
    except (ValueError, TypeError, msgpack.UnpackException):
        fields = None
    if not isinstance(fields, list) or len(fields) <= at_least:
        raise ValueError("the message is not in oarlock's protocol")
    if fields[0] != VERSION:
        raise ValueError(
            f"one side speaks version {fields[0]!r} of oarlock's protocol and the other {VERSION}; "
            "install the same release of oarlock everywhere"
        )
    return fields[1:]


def check(value: Any, shape: Any) -> None:
    """For what is kept. A shape is a type, a tuple of shapes, or a list of one for any number."""
    if not isinstance(value, list if isinstance(shape, list | tuple) else shape) or (
        isinstance(shape, tuple) and len(value) != len(shape)
    ):
        raise ValueError("the message is not in oarlock's protocol")
    if isinstance(shape, list | tuple):
        for item, inner in zip(value, itertools.cycle(shape)):
            check(item, inner)
