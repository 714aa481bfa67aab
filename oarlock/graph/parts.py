"""Cuts an array into one part for each rank, and joins the ranks' parts again."""

from typing import Any

import numpy as np

from oarlock.kernels.group import Group
from oarlock.kernels.world import init

_subgroups: dict[tuple[int, ...], Group] = {}


def group_of(ranks: tuple[int, ...]) -> Group:
    """Return the group of these ranks of the job. An empty tuple stands for all ranks."""
    world = init()
    if not ranks or ranks == world.ranks:
        return world
    if max(ranks) >= world.size:
        raise ValueError(
            f"the program needs rank {max(ranks)}, and the job has {world.size}; "
            f"start it with: oarlock launch -n {max(ranks) + 1}"
        )
    # After the loss of a rank, its replacement does not have the group.
    if ranks not in _subgroups or not _subgroups[ranks]._state.is_complete:
        _subgroups[ranks] = world.subgroup(ranks)
    return _subgroups[ranks]


def span(length: int, part: int, parts: int) -> slice:
    """Return the positions that part number `part` gets when `length` items are cut into `parts`.

    The first parts are the longer ones: 7 items in 3 parts give 0:3, 3:5 and 5:7.
    """
    shortest, extra = divmod(length, parts)
    start = part * shortest + min(part, extra)
    stop = (part + 1) * shortest + min(part + 1, extra)
    return slice(start, stop)


def along_axis(axis: int, positions: slice) -> tuple[slice, ...]:
    """Return the index that selects `positions` on one axis, and everything on the other axes."""
    return (slice(None),) * axis + (positions,)


def take_part(xp: Any, x: Any, *, axis: int, part: int, parts: int) -> Any:
    """Cut `x` into `parts` along an axis, and return a copy of part number `part`."""
    return x[along_axis(axis, span(x.shape[axis], part, parts))].copy()


def join_parts(xp: Any, x: Any, *, axis: int, ranks: tuple[int, ...]) -> Any:
    """Concatenate the ranks' arrays along an axis, on which their lengths may differ.

    This is a collective call, so each of `ranks` must make it.
    """
    group = group_of(ranks)
    rows = x.swapaxes(0, axis)
    lengths = group.all_gather(np.array(len(rows))).tolist()
    # all_gather needs the same shape from every rank.
    padded = xp.zeros((max(lengths), *rows.shape[1:]), x.dtype)
    padded[: len(rows)] = rows
    gathered = group.all_gather(padded)
    unpadded = [gathered[position, :length] for position, length in enumerate(lengths)]
    return xp.concatenate(unpadded).swapaxes(0, axis)
