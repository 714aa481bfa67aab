"""The updates in a trainer's push: how a server reads and checks them, and how it averages them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.fleet.frames import array_from
from oarlock.fleet.messages import check_id_count
from oarlock.fleet.shard import Shard
from oarlock.rendezvous.protocol import Refusal
from oarlock.train.sparse.index import merged


class Update(NamedTuple):
    """One trainer's gradients for a table, values for a statistic, or in geo mode changes."""

    rate: float
    samples: int  # the size of the trainer's batch
    ids: Any  # None for a dense block
    values: Any


def read_updates(
    shard: Shard, samples: int, rates: Mapping[str, float], frames: Sequence[Any]
) -> dict[str, Update]:
    """Return a push's updates by table. If any of them is wrong, the whole push is refused."""
    if samples < 0:
        raise Refusal("a batch's size is a whole number")
    expected_frames = 0
    for name, rate in rates.items():
        is_here = name in shard.dense or name in shard.sparse
        if not is_here or not shard.model[name].is_pushed:
            raise Refusal(f"this server trains no {name!r:.300}")
        if not 0 <= rate < math.inf:
            raise Refusal("a learning rate is a number of at least 0")
        if name in shard.dense:
            expected_frames += 1
        else:
            expected_frames += 2
    if len(frames) != expected_frames:
        raise Refusal("the frames are not those that the header names")

    updates = {}
    unread = iter(frames)
    for name, rate in rates.items():
        if name in shard.dense:
            ids = None
            values = read_block(shard, name, next(unread))
        else:
            kind = shard.sparse[name].kind
            ids = read_ids(shard, name, next(unread))
            values = array_from(next(unread), kind.dtype, len(ids), kind.width)
        updates[name] = Update(rate, samples, ids, values)
    return updates


def read_block(shard: Shard, name: str, frame: Any) -> Any:
    """Return a frame as one value for each element of the shard's block of a dense parameter."""
    weights = shard.dense[name].weights
    return array_from(frame, weights.dtype, len(weights))


def read_ids(shard: Shard, name: str, frame: Any) -> Any:
    """Return a frame as ids of a sparse table, which must be sorted, distinct and in range."""
    kind = shard.sparse[name].kind
    count = len(frame) // 8
    try:
        check_id_count(name, kind, count)
    except ValueError as error:
        raise Refusal(str(error)) from None
    ids = array_from(frame, np.int64, count)
    if (ids[1:] <= ids[:-1]).any():
        raise Refusal("ids must be sorted and distinct")
    if kind.limit and count and (ids[0] < 0 or ids[-1] >= kind.limit):
        raise Refusal(f"the ids of {name} are from 0 to {kind.limit - 1}")
    return ids


def weighted_mean(updates: Sequence[Update]) -> Update:
    """Average several trainers' updates of one table, weighted by the sizes of their batches."""
    # The gradient of an empty batch may be NaN, which even a weight of 0 would not remove.
    counted = [update for update in updates if update.samples]
    if not counted:
        return updates[0]
    first = counted[0]
    if len(counted) == 1:
        return first
    samples = sum(update.samples for update in counted)
    scaled = [update.values * (update.samples / samples) for update in counted]
    if first.ids is not None:
        all_ids = [update.ids for update in counted]
        ids, rows = merged(list(zip(all_ids, scaled, strict=True)))
        return Update(first.rate, samples, ids, rows)
    total = scaled[0]
    for values in scaled[1:]:
        total += values
    return Update(first.rate, samples, None, total)
