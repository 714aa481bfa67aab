"""Brings what spawned ranks on other hosts return to the front, and so to the caller."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from oarlock import linux

_PIECE = 1 << 20  # small enough that heartbeats get a turn


def pass_on(
    to_front: Callable[..., None], slots: Mapping[int, int], kind: str, *fields: Any
) -> None:
    """Takes the place of the line to the caller."""
    if kind == "exited" and fields[0] in slots:
        with open(linux.reopen(slots[fields[0]]), "rb") as slot:
            for number, piece in enumerate(iter(partial(slot.read, _PIECE), b"")):
                to_front("delivery", fields[0], number * _PIECE, piece)
    if kind in ("started", "exited"):
        to_front("event", kind, *fields)


def receive(slots: Mapping[int, int], rank: int, offset: int, piece: bytes) -> None:
    os.ftruncate(slots[rank], offset)
    os.pwrite(slots[rank], piece, offset)
