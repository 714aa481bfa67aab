"""Collectives as the ops of a program. No gradient passes through them.

The attribute `ranks` lists the job's ranks that take part, and an empty tuple means all of them.
These ops are not in the op table, because its tests need each op to work in one process.
"""

from typing import Any

from oarlock.graph.parts import group_of, join_parts, take_part
from oarlock.graph.rules import UNKNOWN, Rule, Shape, unchanged, with_length
from oarlock.graph.table import Op

# The in-place collectives work on a copy, because the array may be the user's feed. The executor
# then makes that copy the value of the input's variable.


def _all_reduce(xp: Any, x: Any, *, op: str, ranks: tuple[int, ...]) -> Any:
    return group_of(ranks).all_reduce(x.copy(), op)


def _reduce(xp: Any, x: Any, *, dst: int, op: str, ranks: tuple[int, ...]) -> Any:
    return group_of(ranks).reduce(x.copy(), dst, op)


def _broadcast(xp: Any, x: Any, *, src: int, ranks: tuple[int, ...]) -> Any:
    return group_of(ranks).broadcast(x.copy(), src)


def _resizing_rule(x: Shape, *, axis: int, **_: object) -> Rule:
    """Return the rule of an op that gives one axis a length which only the run decides."""
    return Rule((x,), with_length(x, axis, UNKNOWN))


ALL_REDUCE = Op("c_allreduce", _all_reduce, rule=unchanged, in_place=True)
REDUCE = Op("c_reduce", _reduce, rule=unchanged, in_place=True)
BROADCAST = Op("c_broadcast", _broadcast, rule=unchanged, in_place=True)
ALL_GATHER = Op("c_allgather", join_parts, rule=_resizing_rule)
# This op undoes ALL_GATHER: it keeps the rank's own part, and needs no communication.
PART = Op("slice", take_part, rule=_resizing_rule)

COMMUNICATING = (ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER)
