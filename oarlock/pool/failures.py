"""Finds out why a step of a call has failed, and puts that into the usual report."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from oarlock.env.rank_id import name_rank, name_ranks
from oarlock.errors import Error
from oarlock.launcher import requests
from oarlock.launcher.failure.outcome import Failure
from oarlock.launcher.spawn import pickling
from oarlock.launcher.spawn.job import error_for
from oarlock.pool import messages
from oarlock.pool.absences import Absence
from oarlock.pool.job import PoolJob
from oarlock.pool.links import Reply


class Ending(NamedTuple):
    """How a step has ended."""

    replies: list[Reply]  # These are in the order of their arrival.
    absence: Absence | None
    is_interrupted: bool


class _Raise(NamedTuple):
    reply: Reply
    failed: messages.Failed


def interrupted() -> Error:
    return Error("the call was interrupted")


def explain(job: PoolJob, ending: Ending, classes: Sequence[type]) -> Exception | None:
    """Return the error for a step, if it has one. It tells of any ranks that have been lost."""
    raises = _raises(ending.replies)
    culprit = _find_culprit(raises)
    is_own = culprit is not None and culprit.failed.kind == "own"
    if ending.is_interrupted and not is_own:
        announce_losses(job)
        return interrupted()
    losses = job.take_losses()
    loss = next((each.failure for each in losses if each.failure), None)
    cause = None
    # A rank's death may show in another as an error that looks like its own, but only later.
    if loss and not (culprit and is_own and culprit.reply.is_before_loss):
        failure = replace(loss, victims=[], stopped=[], also_failed=list(loss.also_failed))
    elif ending.absence:
        failure = _describe_absence(job, ending.absence, ending.replies)
    elif culprit:
        failure = _describe_raise(job, culprit)
        if culprit.failed.kind == "victim":
            failure = _look_past_victim(job, culprit, raises) or failure
        pickles = list(map(bytes, culprit.reply.frames))
        cause = pickling.rebuild_error(culprit.failed.text, pickles, classes)
    else:
        return None

    for reply, failed in raises:
        if failed.kind == "own":
            job.session.request(requests.LogError(reply.rank, failed.raised.traceback))
    by_kind = {"victim": failure.victims, "stopped": failure.stopped}
    for reply, failed in raises:
        if reply.rank != failure.rank:
            by_kind.get(failed.kind, failure.also_failed).append(reply.rank)
    facts = {}
    if replaced := [rank for each in losses for rank in each.replaced]:
        facts["replaced"] = _describe_replacement(job, replaced)
    make_again = dict.fromkeys(thing for _, failed in raises for thing in failed.make_again)
    if job.is_out_of_step and make_again:
        facts["make again"] = "; ".join(make_again)
    error = error_for(failure, job.session.recording.key, facts)
    error.__cause__ = cause
    if ending.is_interrupted:  # The caller is about to raise its interrupt in the error's place.
        job.tell_user(str(error))
    return error


def announce_losses(job: PoolJob) -> None:
    """Tell the user of the ranks that were lost, where no call's error does."""
    for loss in job.take_losses():
        if not loss.replaced:
            continue
        text = f"replaced {_describe_replacement(job, loss.replaced)}"
        if loss.failure:
            text = f"{loss.failure.summary}\n{' ' * len('oarlock: ')}{text}"
        job.tell_user(text)


def headline(replies: list[Reply]) -> str:
    """Say in a few words why the ranks are being stopped."""
    culprit = _find_culprit(_raises(replies))
    if culprit and culprit.failed.kind == "own":
        return f"{name_rank(culprit.reply.rank)} raised {culprit.failed.raised.headline}"
    return "the call has failed"


def _raises(replies: list[Reply]) -> list[_Raise]:
    return [
        _Raise(each, each.message) for each in replies if isinstance(each.message, messages.Failed)
    ]


def _find_culprit(raises: list[_Raise]) -> _Raise | None:
    """Choose the first rank that failed by itself, or the lowest with the very same error."""
    for kinds in ["own"], ["victim"], ["stopped"], ["result"]:
        if suspects := [each for each in raises if each.failed.kind in kinds]:
            alike = [each for each in suspects if each.failed.raised == suspects[0].failed.raised]
            return min(alike, key=lambda each: each.reply.rank)
    return None


def _describe_raise(job: PoolJob, culprit: _Raise) -> Failure:
    rank, raised = culprit.reply.rank, culprit.failed.raised
    failure = _blame(job, rank, "exception", f"{name_rank(rank)} raised {raised.headline}")
    failure.detail = raised.traceback.rstrip("\n")
    return failure


def _look_past_victim(job: PoolJob, victim: _Raise, raises: list[_Raise]) -> Failure | None:
    """No rank has an error of its own. Blame the one that has differed, or has come too late."""
    raised = victim.failed.raised
    suspects = victim.failed.at_fault
    if raised.is_timeout:  # A framework does not say whom it has waited for.
        suspects = [each.reply.rank for each in raises if each.failed.kind == "stopped"]
    if not suspects:
        return None
    kind, what = "timeout", "kept the others waiting until they timed out"
    if raised.origin.startswith("oarlock.CollectiveMismatch"):
        kind, what = "mismatch", "made a different collective call than the others"
    rank = suspects[0]
    failure = _blame(job, rank, kind, f"{name_rank(rank)} {what}")
    # The suspect's own traceback shows where it was.
    own = [each.failed.raised for each in raises if each.reply.rank == rank]
    failure.detail = [*own, raised][0].traceback.rstrip("\n")
    return failure


def _describe_absence(job: PoolJob, absence: Absence, replies: list[Reply]) -> Failure:
    rank = absence.absent[0]
    how = "had no part in this call"
    if any(reply.rank == rank for reply in replies):
        how = "returned"
    summary = f"{name_rank(rank)} {how}, while others still needed it"
    failure = _blame(job, rank, "early-exit", summary)
    failure.call = absence.call
    failure.detail = "Each collective call needs all ranks of its group, and each recv a send."
    return failure


def _blame(job: PoolJob, rank: int, kind: str, summary: str) -> Failure:
    place = job.links[rank].place
    return Failure(kind, summary, 1, rank=rank, host=place.host, pid=place.pid)


def _describe_replacement(job: PoolJob, replaced: Sequence[int]) -> str:
    text = f"{name_ranks(replaced)}, whose variables are lost"
    if len(set(replaced)) < job.size:
        text += "; the others keep theirs"
    return text
