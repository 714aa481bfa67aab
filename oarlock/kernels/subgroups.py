"""Finds the members and the name of a new group, for `split`, `subgroup` and `oarlock.init`."""

import hashlib
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from oarlock.errors import CollectiveMismatch
from oarlock.kernels.calls import Call, compare
from oarlock.kernels.peers.members import Members
from oarlock.kernels.validation import check_rank

_LONGEST_DESCRIPTION = 200  # of a call, in characters


class SplitChoice(NamedTuple):
    """The arguments of one rank's `split`."""

    color: int | str | None
    key: float


def name_for(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def check_subgroup(ranks: Iterable[Any], parent: Members) -> list[int]:
    """Check the argument of `subgroup`, and return its members as ranks of the job."""
    chosen = [check_rank("each member", rank, parent.size) for rank in ranks]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"ranks must name each member once, not {chosen}")
    if parent.rank not in chosen:
        raise ValueError(f"only its members call subgroup, and {parent.rank} is not among {chosen}")
    return [parent.ranks[rank] for rank in chosen]


def check_split(color: Any, key: Any) -> SplitChoice:
    if not (color is None or isinstance(color, str) or hasattr(color, "__index__")):
        raise TypeError(f"color must be an integer, a string or None, not {color!r}")
    if not isinstance(key, numbers.Real):
        raise TypeError(f"key must be a number, not {key!r}")
    return SplitChoice(color, key)  # type: ignore[arg-type]


def ranks_with_color(color: object, choices: Sequence[SplitChoice], parent: Members) -> list[int]:
    """Return the job's ranks that chose a color, in the order of their keys."""
    ranks = [rank for rank, choice in enumerate(choices) if choice.color == color]
    ranks.sort(key=lambda rank: choices[rank].key)
    return [parent.ranks[rank] for rank in ranks]


def await_same_call(members: Members, call: Call, name: str) -> None:
    """Wait at the store for the members of a new group, and check that they made the same call."""
    if members.size == 1:
        return
    mine = call.signature, str(call)[:_LONGEST_DESCRIPTION], call.place
    everyones = members.exchange(call, mine, name)
    if len({signature for signature, _, _ in everyones.values()}) == 1:
        return
    made = [(rank, text, place) for rank, (_, text, place) in sorted(everyones.items())]
    listing, minority = compare(made)
    members.monitor(call).report_mismatch(minority)
    raise CollectiveMismatch(f"the ranks made different calls:{listing}")
