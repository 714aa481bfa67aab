"""Collectives as ops. `ranks` are those of the job that take part; none means all."""

from typing import Any

import numpy as np

from oarlock.graph.rules import UNKNOWN, Rule, Shape, unchanged
from oarlock.graph.table import Op
from oarlock.kernels.group import Group
from oarlock.kernels.world import init

_groups: dict[tuple[int, ...], Group] = {}


def group_of(ranks: tuple[int, ...]) -> Group:
    world = init()
    if not ranks or ranks == world.ranks:
        return world
    if max(ranks) >= world.size:
        raise ValueError(
            f"the program needs rank {max(ranks)}, and the job has {world.size}; "
            f"start it with: oarlock launch -n {max(ranks) + 1}"
        )
    if ranks not in _groups:
        _groups[ranks] = world.subgroup(ranks)
    return _groups[ranks]


def span(length: int, part: int, parts: int) -> slice:
    """The first parts are the longer ones."""
    each, extra = divmod(length, parts)
    return slice(part * each + min(part, extra), (part + 1) * each + min(part + 1, extra))


def take_part(xp: Any, x: Any, *, axis: int, part: int, parts: int) -> Any:
    return x[(slice(None),) * axis + (span(x.shape[axis], part, parts),)].copy()


def join_parts(xp: Any, x: Any, *, axis: int, ranks: tuple[int, ...]) -> Any:
    """They may differ in length."""
    group, rows = group_of(ranks), x.swapaxes(0, axis)
    lengths = group.all_gather(np.array(len(rows))).tolist()
    padded = xp.zeros((max(lengths), *rows.shape[1:]), x.dtype)
    padded[: len(rows)] = rows
    everyones = group.all_gather(padded)
    return xp.concatenate([everyones[i, :n] for i, n in enumerate(lengths)]).swapaxes(0, axis)


def _resized(x: Shape, *, axis: int, **_: object) -> Rule:
    return Rule((x,), (*x[:axis], UNKNOWN, *x[axis + 1 :]))


# Those in place work on a copy, as the array may be the user's feed, and then take its name.
ALL_REDUCE = Op(
    "c_allreduce",
    lambda xp, x, *, op, ranks: group_of(ranks).all_reduce(x.copy(), op),
    rule=unchanged,
    in_place=True,
)
REDUCE = Op(
    "c_reduce",
    lambda xp, x, *, dst, op, ranks: group_of(ranks).reduce(x.copy(), dst, op),
    rule=unchanged,
    in_place=True,
)
BROADCAST = Op(
    "c_broadcast",
    lambda xp, x, *, src, ranks: group_of(ranks).broadcast(x.copy(), src),
    rule=unchanged,
    in_place=True,
)
ALL_GATHER = Op("c_allgather", join_parts, rule=_resized)
PART = Op("slice", take_part, rule=_resized)

COMMUNICATING = ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER
