"""Decides which ranks keep their processes when an attempt ends and another follows.

A rank *offers to survive* while it is inside `oarlock.recover`, and for as long as it is part of a
pool. When the attempt ends, such a rank leaves its groups and says that it is ready. The next
attempt then takes it over, and starts only the others.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from oarlock.env.rank_id import name_ranks
from oarlock.launcher.failure.evidence import Evidence


class Survivors(NamedTuple):
    kept: Sequence[int] = ()  # These keep their processes.
    replaced: Sequence[int] = ()  # These do not. Both lists are empty if no rank had offered.
    fallback: str = ""  # This says why no rank is kept, although some had offered.
    shares_state: bool = True  # It is false for a pool, whose ranks have their own variables.


NO_SURVIVORS = Survivors()


def choose(ranks: Sequence[Evidence], lost: Collection[int]) -> Survivors:
    """Choose from the complete evidence. `lost` has the culprit and the ranks of lost hosts."""
    if not any(rank.offer for rank in ranks):
        return NO_SURVIVORS
    shares_state = is_in_recover(ranks)
    ready = [rank for rank in ranks if rank.is_ready_to_survive and rank.rank not in lost]
    fallback = ""
    if any(rank.mpi for rank in ranks):
        fallback = "MPI cannot take in a new rank"
    elif shares_state:
        fallback = find_obstacle(ranks, lost) or _check_state(ready)
    kept = set()
    if not fallback:
        kept = {rank.rank for rank in ready}
    replaced = [rank.rank for rank in ranks if rank.rank not in kept]
    return Survivors(sorted(kept), replaced, fallback, shares_state)


def is_in_recover(ranks: Sequence[Evidence]) -> bool:
    """Say whether any rank has entered `oarlock.recover` in this attempt."""
    return any(rank.offer and rank.offer.shares_state for rank in ranks)


def find_obstacle(ranks: Sequence[Evidence], lost: Collection[int]) -> str:
    """Say why all ranks of a job in `recover` must restart, if one of these ranks is a reason."""
    # During a recovery, a new rank that has yet to reach `recover` has nothing to lose.
    is_recovering = any(rank.offer and rank.offer.has_survived for rank in ranks)
    outside = []
    stuck = []
    for rank in ranks:
        if rank.rank in lost or (rank.failed and not rank.is_effect):
            continue
        if rank.offer is None:
            if not is_recovering:
                outside.append(rank.rank)
        elif rank.offer.state == "left":
            outside.append(rank.rank)
        elif rank.offer.state == "stuck":
            stuck.append(rank.rank)
    if outside:
        return f"{_subject(outside)} outside oarlock.recover"
    if stuck:
        return f"{_subject(stuck)} not freed within --grace"
    return ""


def _check_state(ready: Sequence[Evidence]) -> str:
    offers = [rank.offer for rank in ready if rank.offer]
    for offer in offers:
        if offer.refusal:
            return offer.refusal
    if all(offer.step is None for offer in offers):
        return "no survivor has the state"
    return ""


def _subject(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"{name_ranks(ranks)} was"
    return f"{name_ranks(ranks)} were"
