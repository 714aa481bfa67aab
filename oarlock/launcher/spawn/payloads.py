"""The anonymous file in which ranks find their work: a header's length, the header, the pickle."""

import marshal
import os
from collections.abc import Iterable
from typing import Any

from oarlock import linux

_ORIGIN = "channel", "title", "path", "argv", "sources", "slots"  # the fields of caller.Origin


def write(header: dict[str, Any], work: Any) -> int:
    descriptor, text = linux.anonymous_memory(), marshal.dumps(header)
    with open(descriptor, "wb", closefd=False) as file:
        file.writelines([len(text).to_bytes(8, "big"), text, work])
    return descriptor


def origin_in(header: dict[str, Any]) -> tuple[Any, ...]:
    return tuple(header[name] for name in _ORIGIN)


def rehome(payload: bytes, ranks: Iterable[int]) -> tuple[int, tuple[Any, ...]]:
    """For the ranks of another host, which need descriptors of their own."""
    end = 8 + int.from_bytes(payload[:8], "big")
    slots = {rank: linux.anonymous_memory() for rank in ranks}
    header = marshal.loads(payload[8:end]) | {"slots": slots, "channel": None}
    descriptor = write(header, memoryview(payload)[end:])
    for each in descriptor, *slots.values():
        os.set_inheritable(each, True)
    return descriptor, origin_in(header)
