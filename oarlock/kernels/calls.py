"""A collective call, and how messages describe it."""

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from oarlock.text import name_ranks

OPS = ("sum", "max", "min", "prod", "avg")  # in the order of the C kernel's Op

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Call(NamedTuple):
    name: str
    array: Any = None
    argument: int = 0  # a position in OPS, or the root

    def __str__(self) -> str:
        if self.array is None:
            return f"{self.name}()"
        from oarlock.kernels.arrays import as_array

        array = as_array(self.array)
        option = (
            f"src={self.argument}" if self.name == "broadcast" else f"op={OPS[self.argument]!r}"
        )
        return f"{self.name}({array.dtype.newbyteorder('=')}{list(array.shape)}, {option})"


def caller() -> str:
    """'file:line' of the user's code that is calling into oarlock."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    path = frame.f_code.co_filename
    with contextlib.suppress(OSError):  # the working directory may have been removed
        path = path.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{path}:{frame.f_lineno}"


def compare(calls: Sequence[tuple[str, str]]) -> tuple[str, list[int]]:
    """From each rank's call and place: a listing, and the ranks that are in the minority."""
    places: dict[tuple[str, str], list[int]] = defaultdict(list)
    camps: dict[str, list[int]] = defaultdict(list)
    for rank, (call, place) in enumerate(calls):
        places[call, place].append(rank)
        camps[call].append(rank)
    listing = "".join(
        f"\n  {name_ranks(ranks)}: {call} at {place}" for (call, place), ranks in places.items()
    )
    majority = max(map(set, camps.values()), key=len)
    return listing, [rank for rank in range(len(calls)) if rank not in majority]
