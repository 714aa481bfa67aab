"""The checks of single arguments, which collectives, messages and the GPU's shortcuts share."""

import operator
from typing import Any

from oarlock.kernels import calls
from oarlock.kernels.arrays import dtypes
from oarlock.kernels.calls import OPS, Call, Site

INVALID = TypeError, ValueError, MemoryError  # A call's own arguments can raise these.


def check_rank(name: str, rank: Any, size: int) -> int:
    """Return the argument called `name` as an int, if it is a rank in a group of that size."""
    if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < size:
        raise ValueError(f"{name} must be a rank from 0 to {size - 1}, not {rank!r}")
    return operator.index(rank)


def check_op(op: Any) -> str:
    """Return the name of a reduction as a plain string, even if it is a member of an enum."""
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    return OPS[OPS.index(op)]


def describe(
    kind: str, site: Site, dtype: Any, shape: tuple[int, ...], op: Any = "sum", root: int = 0
) -> Call:
    """Check that the dtype suits this kind of call, and return the Call."""
    if kind in calls.REDUCING:
        op = check_op(op)
        dtypes.check_reducible(dtype, op)
    else:
        dtypes.check_movable(dtype)
    return Call(kind, site, dtypes.native(dtype), shape, op, root)


def check_tag(tag: Any) -> int:
    if not hasattr(tag, "__index__") or not -(2**63) <= operator.index(tag) < 2**63:
        raise ValueError(f"tag must be a 64-bit integer, not {tag!r}")
    return operator.index(tag)
