"""The description of one call on a group, such as `all_reduce(float32[8], op='sum')`.

The ranks of a group compare these descriptions to check that they all make the same call. Error
messages print them, together with the line of the user's code that made the call.
"""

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

# The reduction operators. Their order must match the `Op` enum of the C kernel.
OPS = ("sum", "max", "min", "prod", "avg")

# These calls write their result into the array that they are given.
IN_PLACE = frozenset({"all_reduce", "reduce", "broadcast"})
# These calls combine the ranks' values with one of `OPS`.
REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter"})
# These calls split their input into one block for each rank.
DEALING = frozenset({"reduce_scatter", "scatter", "all_to_all"})
# In these calls, `Call.root` is the only rank that provides data.
FROM_ROOT = frozenset(
    {"broadcast", "scatter", "scatter_v", "broadcast_object", "scatter_object", "recv", "probe"}
)
# In these calls, `Call.root` is the only rank that gets a result.
TO_ROOT = frozenset({"reduce", "gather", "gather_v", "gather_object", "send"})

# This is the `root` of a recv or a probe that any rank's message will serve.
ANY_SOURCE = -1

# `caller` skips the code in these folders: oarlock itself, and whatever `look_past` adds.
_library_folders: tuple[str, ...] = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,  # Its decorators stand between some of our own functions.
)

# A site is a line of source code, given as the file's path and the line number. It is a plain
# tuple because every call builds one, and a NamedTuple is slower to build.
Site = tuple[str, int]


class Call(NamedTuple):
    """A Call holds everything about one call on a group except the data."""

    kind: str  # the name of the method, such as "all_reduce"
    site: Site  # where the user's code made the call
    dtype: Any = None  # None if the call has no array
    shape: tuple[int, ...] = ()
    op: str = "sum"
    root: int = 0  # the call's `src` or `dst`
    extra: int = 0  # a number for anything else that the ranks must agree on
    detail: str = ""  # extra text for messages, on which the ranks must also agree
    whole: "Call | None" = None  # the user's call, if this call is only one step of it
    invalid: bool = False  # true if the arguments were rejected; `detail` then gives the reason

    def part(self, kind: str, array: Any = None, op: str = "sum", root: int = 0) -> "Call":
        """Return the description of one internal step of this call.

        For example, an `all_reduce` over several hosts starts with a `reduce` inside each host.
        The step carries this call's signature as its `extra`, so it matches only the same step of
        the same call on another rank. Messages about the step describe the user's call.
        """
        dtype = None
        shape = ()
        if array is not None:
            dtype = array.dtype
            shape = array.shape
        return Call(kind, self.site, dtype, shape, op, root, self.signature, "", self.whole or self)

    @property
    def signature(self) -> int:
        """Return a 64-bit hash that is equal on all ranks that make the same call, and never 0.

        The shm backend computes a hash of its own in C, from the same fields but `detail`.
        """
        return _digest(
            self.dtype, self.kind, self.shape, self.op, self.root, self.extra, self.detail
        )

    @property
    def place(self) -> str:
        """Return the call's site as text, such as `train.py:12`."""
        return place_of(self.site)

    def __str__(self) -> str:
        if self.whole:
            return str(self.whole)
        if self.invalid:
            return self.kind
        arguments = []
        if self.dtype is not None:
            arguments.append(f"{name_dtype(self.dtype)}{list(self.shape)}")
        if self.root == ANY_SOURCE:
            arguments.append("src=None")
        elif root_name(self.kind):
            arguments.append(f"{root_name(self.kind)}={self.root}")
        if self.kind in REDUCING:
            arguments.append(f"op={self.op!r}")
        if self.detail:
            arguments.append(self.detail)
        return f"{self.kind}({', '.join(arguments)})"


def place_of(site: Site) -> str:
    """Format a site as `path:line`. A path inside the working directory is made relative."""
    path, line = site
    # `os.getcwd` fails if the working directory has been removed.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        path = path.removeprefix(os.path.join(os.getcwd(), ""))
    return f"{path}:{line}"


def name_dtype(dtype: Any) -> str:
    """Return a name that two ranks share only if they read the dtype's bytes alike.

    NumPy calls a long double `float128` on both x86-64 and Arm, but the two store it differently.
    """
    if _has_long_doubles(dtype):
        return f"{os.uname().machine} {dtype}"
    return str(dtype)


def _has_long_doubles(dtype: Any) -> bool:
    element = getattr(dtype, "base", None)
    if element is None:  # This is None, or already a name.
        return False
    if element.names:
        return any(_has_long_doubles(element[name]) for name in element.names)
    return element.char in "gG"


@functools.lru_cache(1024)
def _digest(dtype: Any, *fields: object) -> int:
    """Hash the fields to an odd 64-bit number. Unlike `hash`, it is the same in every process."""
    text = "\0".join([name_dtype(dtype), *map(str, fields)]).encode(errors="replace")
    digest = hashlib.blake2b(text, digest_size=8).digest()
    return int.from_bytes(digest, "little") | 1


def root_name(kind: str) -> str:
    """Return the name of the argument that gives the root: "src", "dst", or "" if there is none."""
    if kind in FROM_ROOT:
        return "src"
    if kind in TO_ROOT:
        return "dst"
    return ""


def gives(call: Call, rank: int) -> bool:
    """Return whether the rank provides data to the call."""
    return call.kind not in FROM_ROOT or rank == call.root


def takes(call: Call, rank: int) -> bool:
    """Return whether the call writes a result on the rank."""
    if call.kind == "broadcast":
        return rank != call.root
    return call.kind not in TO_ROOT or rank == call.root


def look_past(folder: str) -> None:
    """Make `caller` skip the code in this folder, as it skips oarlock's own code.

    The PyTorch backend passes PyTorch's folder, so that messages name a line of the user's script
    and not a line of `torch.distributed`.
    """
    global _library_folders
    _library_folders = (*_library_folders, os.path.join(folder, ""))


class _SiteOverride(threading.local):
    """While `site` is set on a thread, `caller` returns it there and ignores the stack."""

    site: Site | None = None


_override = _SiteOverride()


def on_behalf_of(site: Site, work: Callable[[], Any]) -> Any:
    """Run `work`, and attribute every call that it makes to `site`.

    This is for work that runs on a background thread, whose stack holds none of the user's code.
    """
    _override.site = site
    try:
        return work()
    finally:
        _override.site = None


def is_on_behalf() -> bool:
    """Say whether this thread is inside `on_behalf_of`."""
    return _override.site is not None


def caller() -> Site:
    """Return the line of the user's code that is calling into oarlock."""
    site = _override.site
    if site:
        return site
    frame: FrameType = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_library_folders) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def compare(calls: Sequence[tuple[int, str, str]]) -> tuple[str, list[int]]:
    """Describe how the ranks disagree, given each rank's number, call and place.

    Return a listing with one line for each distinct call and place, and the ranks whose call
    differs from the most common call. In a tie, the call that is listed first counts as the most
    common.
    """
    ranks_by_call_and_place: dict[tuple[str, str], list[int]] = defaultdict(list)
    ranks_by_call: dict[str, set[int]] = defaultdict(set)
    for rank, call, place in calls:
        ranks_by_call_and_place[call, place].append(rank)
        ranks_by_call[call].add(rank)

    listing = ""
    for (call, place), ranks in ranks_by_call_and_place.items():
        listing += f"\n  {name_ranks(ranks)}: {call} at {place}"

    majority = max(ranks_by_call.values(), key=len)
    minority = [rank for rank, _, _ in calls if rank not in majority]
    return listing, minority
