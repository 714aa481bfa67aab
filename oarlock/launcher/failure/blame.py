"""Finds the rank that caused a failure, from the evidence about all ranks.

The order of exits says little: a rank that raises may linger in its exit hooks, while those that
lost it exit at once. So each failure is sorted into causes and effects, and effects are followed
back to their cause. The rank that caused the failure is the culprit; the others are its victims.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from oarlock.env.rank_id import name_rank
from oarlock.launcher.failure import causes
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure
from oarlock.rendezvous.store.messages import Waiting

# MPI may fail on a dead rank's connection so many seconds before that rank's agent sees it die.
_MPI_LEAD = 1.0


class Suspicion(NamedTuple):
    culprit: Evidence
    collective_error: Waiting | None  # This is a victim's error that names the culprit.
    certain: bool  # If this is false, the real cause may still come to light.


def find_culprit(ranks: Sequence[Evidence]) -> Suspicion:
    """Return the most likely culprit so far. At least one rank must have failed."""
    failed = [rank for rank in ranks if rank.failed]
    failed.sort(key=_time_of_trouble)
    if failed[0].has_mpi_error:
        for rank in ranks:
            if rank.has_skipped_mpi_finalize:
                return Suspicion(rank, None, certain=True)
    for rank in failed:
        if not rank.is_effect:
            return Suspicion(rank, _error_that_names(rank, ranks), certain=True)
    # Only victims have failed so far.
    suspicion = _follow_collective_errors(failed[0], ranks)
    if suspicion:
        return suspicion
    return _guess_lost_peer(failed[0], ranks)


def explain(ranks: Sequence[Evidence]) -> Failure:
    """Describe the failure: its culprit, its cause, and what became of the other ranks."""
    culprit, error, _ = find_culprit(ranks)
    cause = causes.describe(culprit, error)
    summary = f"{name_rank(culprit.rank)} {cause.description}"
    detail = cause.detail
    if culprit.raised_earlier and not culprit.raised:
        summary += f", after an earlier {culprit.raised_earlier.headline}"
        detail = detail or culprit.raised_earlier.traceback
    failure = with_culprit(Failure(cause.kind, summary, cause.exit_code, detail=detail), culprit)
    if error and error.call and error.state != "mismatch":
        failure.call = error.call
    for rank in ranks:
        if rank is culprit:
            continue
        is_effect = rank.is_effect or (rank.has_mpi_error and not culprit.has_mpi_error)
        if is_effect and (rank.failed or rank.collective_error):
            failure.victims.append(rank.rank)
        elif rank.failed:
            failure.also_failed.append(rank.rank)
        elif rank.signalled:
            failure.stopped.append(rank.rank)
    return failure


def with_culprit(failure: Failure, rank: Evidence) -> Failure:
    return replace(failure, rank=rank.rank, host=rank.host, pid=rank.script_pid, log=rank.log)


def with_victims(failure: Failure, ranks: Sequence[Evidence]) -> Failure:
    """Add what has become of ranks that are known not to be at fault."""
    return replace(
        failure,
        victims=[rank.rank for rank in ranks if rank.failed],
        stopped=[rank.rank for rank in ranks if rank.signalled and not rank.failed],
    )


def _time_of_trouble(rank: Evidence) -> float:
    if rank.has_mpi_error:
        return (rank.trouble_at or 0) + _MPI_LEAD
    return rank.trouble_at or 0


def _error_that_names(culprit: Evidence, ranks: Sequence[Evidence]) -> Waiting | None:
    for rank in ranks:
        if rank.collective_error and culprit.rank in rank.collective_error.ranks:
            return rank.collective_error
    return None


def _follow_collective_errors(victim: Evidence, ranks: Sequence[Evidence]) -> Suspicion | None:
    """Go from a victim to the rank that it was waiting for, and on until one waited for nobody.

    Only oarlock's own collectives say whom they were waiting for. Without them, return None.
    """
    by_number = {rank.rank: rank for rank in ranks}
    suspect = victim
    error = None
    visited = set()
    while suspect.rank not in visited:
        if not suspect.collective_error or not suspect.collective_error.ranks:
            break
        visited.add(suspect.rank)
        error = suspect.collective_error
        suspect = by_number.get(error.ranks[0], suspect)
    if error is None:
        return None
    fate_is_known = suspect.returncode is not None or bool(suspect.raised or suspect.crash)
    return Suspicion(suspect, error, certain=fate_is_known or error.state == "timeout")


def _guess_lost_peer(victim: Evidence, ranks: Sequence[Evidence]) -> Suspicion:
    """Other frameworks do not say which peer they lost, so look for one that has dropped out."""
    for rank in ranks:
        raised_by_itself = rank.raised and not rank.signalled and not rank.is_effect
        if rank.crash or raised_by_itself:  # Its wrapper has kept this from being a failure.
            return Suspicion(rank, None, certain=True)
    for rank in ranks:
        if rank.left_cleanly:
            return Suspicion(rank, None, certain=True)
    silent = [rank for rank in ranks if rank.is_silent]
    if silent and victim.raised and victim.raised.is_timeout:
        timeout = Waiting("timeout", call="", ranks=[], since=0, warn_after=0)
        return Suspicion(silent[0], timeout, certain=len(silent) == 1)
    for rank in ranks:
        if rank.state == "finished":
            return Suspicion(rank, None, certain=False)
    return Suspicion(victim, None, certain=all(rank.failed for rank in ranks))
