"""A call on a group, and how messages describe it."""

import contextlib
import functools
import hashlib
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from oarlock.env.rank_id import name_ranks

OPS = ("sum", "max", "min", "prod", "avg")  # in the order of the C kernel's Op

IN_PLACE = frozenset({"all_reduce", "reduce", "broadcast"})
REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter"})
DEALING = frozenset({"reduce_scatter", "scatter", "all_to_all"})  # each rank gets its own block
FROM_ROOT = frozenset({"broadcast", "scatter", "broadcast_object", "recv"})
TO_ROOT = frozenset({"reduce", "gather", "send"})

_libraries: tuple[str, ...] = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)

Site = tuple[str, int]


class Call(NamedTuple):
    kind: str
    site: Site
    dtype: Any = None
    shape: tuple[int, ...] = ()
    op: str = "sum"
    root: int = 0
    tag: int = 0  # whatever else the ranks must agree on
    detail: str = ""  # and how to say it
    whole: "Call | None" = None  # the user's call, if this is only a part of it
    invalid: bool = False  # `detail` says why

    def part(self, kind: str, array: Any = None, op: str = "sum", root: int = 0) -> "Call":
        """A step towards this call. It agrees only with the same step towards the same call."""
        dtype, shape = (None, ()) if array is None else (array.dtype, array.shape)
        return Call(kind, self.site, dtype, shape, op, root, self.signature, "", self.whole or self)

    @property
    def signature(self) -> int:
        """The same on all ranks that agree, and never 0."""
        return _digest(self.kind, self.dtype, self.shape, self.op, self.root, self.tag, self.detail)

    @property
    def place(self) -> str:
        return place_of(self.site)

    def __str__(self) -> str:
        if self.whole:
            return str(self.whole)
        if self.invalid:
            return self.kind
        words = [
            "" if self.dtype is None else f"{self.dtype}{list(self.shape)}",
            f"{root_name(self.kind)}={self.root}" if root_name(self.kind) else "",
            f"op={self.op!r}" if self.kind in REDUCING else "",
            self.detail,
        ]
        return f"{self.kind}({', '.join(filter(None, words))})"


def place_of(site: Site) -> str:
    path, line = site
    with contextlib.suppress(OSError):  # the working directory may have been removed
        path = path.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{path}:{line}"


@functools.lru_cache(1024)
def _digest(*fields: object) -> int:
    text = "\0".join(map(str, fields)).encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little") | 1


def root_name(kind: str) -> str:
    return "src" if kind in FROM_ROOT else "dst" if kind in TO_ROOT else ""


def gives(call: Call, rank: int) -> bool:
    return call.kind not in FROM_ROOT or rank == call.root


def takes(call: Call, rank: int) -> bool:
    if call.kind == "broadcast":
        return rank != call.root
    return call.kind not in TO_ROOT or rank == call.root


def look_past(folder: str) -> None:
    """Have messages name the callers of the code in this folder, and not that code itself."""
    global _libraries
    _libraries = (*_libraries, os.path.join(folder, ""))


class _Deputy(threading.local):
    site: Site | None = None


_deputy = _Deputy()


def on_behalf_of(site: Site, work: Callable[[], object]) -> None:
    """Has messages about the work's calls name a place on another thread."""
    _deputy.site = site
    try:
        work()
    finally:
        _deputy.site = None


def caller() -> Site:
    """The user's code that is calling into oarlock."""
    if site := _deputy.site:
        return site
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_libraries) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def compare(calls: Sequence[tuple[int, str, str]]) -> tuple[str, list[int]]:
    """From each rank, its call and its place: a listing, and the ranks in the minority."""
    places: dict[tuple[str, str], list[int]] = defaultdict(list)
    camps: dict[str, list[int]] = defaultdict(list)
    for rank, call, place in calls:
        places[call, place].append(rank)
        camps[call].append(rank)
    listing = "".join(
        f"\n  {name_ranks(ranks)}: {call} at {place}" for (call, place), ranks in places.items()
    )
    majority = max(map(set, camps.values()), key=len)
    return listing, [rank for rank, _, _ in calls if rank not in majority]
