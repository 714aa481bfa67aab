"""Compares the ranks' GPU calls over their CPU backend, many calls in one step.

NCCL compares nothing: ranks that disagree hang, or exchange rubbish. So each rank offers the
signatures of its unchecked calls, and one all-reduce finds the largest and the smallest at each
place. Some ranks are further ahead than others, so a step settles only as many calls as all offer.
"""

import functools
from collections.abc import Sequence

import numpy as np

from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call

MOST_CALLS = 255  # in one step

_EXTRA = 1  # This keeps a step apart from a script's own all-reduce of the same shape.


@functools.lru_cache(1024)
def describe(call: Call) -> tuple[Call, int]:
    """Return a GPU call as messages should show it, and its signature."""
    call = call._replace(detail="on the GPU")
    return call, call.signature


def compare(host: Backend, first: Call, signatures: Sequence[int]) -> int:
    """Return how many of the calls from `first` on all ranks have made, or raise their mismatch."""
    # The first row is the count and the signatures. The second is its complement, whose largest
    # value is the complement of the first row's smallest.
    table = np.zeros((2, 1 + MOST_CALLS), np.uint64)
    table[0, : 1 + len(signatures)] = len(signatures), *signatures
    table[1] = ~table[0]
    step = Call(
        "all_reduce", first.site, table.dtype, table.shape, "max", extra=_EXTRA, whole=first
    )
    host.run(step, table, table)
    count, *smallest = (~table[1, : 1 + len(signatures)]).tolist()
    largest = table[0, 1 : 1 + count].tolist()
    if smallest[:count] == largest:
        return int(count)
    agreed = next(index for index in range(count) if smallest[index] != largest[index])
    if agreed == 0:
        host.explain(first)
    return agreed  # The next step finds the mismatch in its first place.
