"""Decides what a job does when an attempt cannot go on: stop, or begin another attempt.

`decide` is pure, and the agent calls it twice. The first call comes before any rank is stopped. It
settles whether the attempt has failed, and so how the ranks are stopped and what the user is told.
The second comes when they have gone, and its result is final. It assigns the blame afresh, because
only then are the victims and the exit codes known, and because word of a lost host or of a
scheduler's signal may have come in the meantime.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from oarlock.launcher.failure import blame, causes, cuts, mismatch, survival
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.mismatch import Mismatch
from oarlock.launcher.failure.outcome import Failure, Straggler
from oarlock.launcher.failure.survival import NO_SURVIVORS, Survivors

_NOT_WORTH_A_RESTART = ("start", "debugger", "forwarded-signal", "time-limit")
_LOSS_LAG = 1.0  # Ranks may notice a host's death this many seconds before the hub does.


class HostLoss(NamedTuple):
    host: str
    how: str  # This completes a sentence that begins with the host's name.
    ranks: Sequence[int]
    at: float


class Situation(NamedTuple):
    """All that a decision depends on."""

    ranks: Sequence[Evidence]
    attempt: int = 0
    restarts_used: int = 0
    max_restarts: int = 0
    is_elastic: bool = False

    # These are the reasons for which an attempt can end. With none, its ranks have succeeded.
    rank_failed: bool = False
    job_failure: Failure | None = None  # No rank is at fault for this, as with a timeout.
    losses: Sequence[HostLoss] = ()
    stop_signal: int = 0  # This host was told to stop with this signal.
    regroup: str = ""  # This says why the job's hosts are about to change.

    leaving_signal: int = 0  # Another host is leaving an elastic job on this signal.
    cut_off: bool = False  # This host has lost the hub, so it can take part in no other attempt.
    cut: Failure | None = None  # A link between two hosts was cut when the attempt began to end.
    suspects_stacks: str = ""  # These belong to ranks that may be at fault without having failed.
    mismatch: Mismatch | None = None  # The ranks' latest calls differ in this way.
    stragglers: Sequence[Straggler] = ()


class Decision(NamedTuple):
    action: Literal["stop", "restart"]
    failure: Failure | None
    restarts_used: int  # This includes the restart that follows, if that counts as one.
    regroup: str
    returncodes: list[int | None]
    stragglers: Sequence[Straggler] = ()
    survivors: Survivors = NO_SURVIVORS  # Only the final decision can know these.


def decide(situation: Situation) -> Decision:
    """Say what went wrong, if anything did, and whether another attempt follows.

    The decision is for the job as a whole. A host that was told to stop takes part in no further
    attempt, but the other hosts of an elastic job may go on without it.
    """
    failure = _find_failure(situation)
    restarts_used = situation.restarts_used
    if failure is None:
        restart = bool(situation.regroup)
    elif failure.kind == "host-lost" and situation.is_elastic:
        restart = True  # An elastic job expects to lose hosts, so that uses up no restart.
    elif restarts_used < situation.max_restarts and failure.kind not in _NOT_WORTH_A_RESTART:
        restart = True
        restarts_used += 1
    else:
        restart = False
        if situation.max_restarts == 0 and failure.kind not in _NOT_WORTH_A_RESTART:
            failure = _with_advice_to_restart(failure, situation.ranks)
    returncodes = [rank.returncode for rank in situation.ranks]
    action: Literal["stop", "restart"] = "stop"
    survivors = NO_SURVIVORS
    if restart and not situation.cut_off:
        action = "restart"
        survivors = survival.choose(situation.ranks, _lost_ranks(failure, situation))
    stragglers = list(situation.stragglers)
    regroup = situation.regroup
    return Decision(action, failure, restarts_used, regroup, returncodes, stragglers, survivors)


def _with_advice_to_restart(failure: Failure, ranks: Sequence[Evidence]) -> Failure:
    """A script that calls `oarlock.recover` expects to go on, but the default allows no restart."""
    if not survival.is_in_recover(ranks):
        return failure
    advice = "oarlock.recover needs --max-restarts to replace a rank."
    if failure.detail:
        advice = f"{failure.detail}\n\n{advice}"
    return replace(failure, detail=advice)


def _lost_ranks(failure: Failure | None, situation: Situation) -> set[int]:
    lost = {rank for loss in situation.losses for rank in loss.ranks}
    if failure and failure.rank is not None:
        lost.add(failure.rank)
    return lost


def _find_failure(situation: Situation) -> Failure | None:
    failure = situation.job_failure
    if failure and failure.rank is not None:
        # A rank that hangs on another host is known only by its number until it has been stopped.
        failure = blame.with_culprit(failure, _culprit_of(failure, situation))
    if failure is None and situation.rank_failed:
        failure = cuts.find_in_errors(situation.ranks) or _blame_a_rank(situation)
    if failure and situation.cut and cuts.explains(failure, situation.ranks):
        failure = situation.cut
    if failure and failure.kind == cuts.KIND:
        failure = blame.with_victims(failure, situation.ranks)
    has_losses = situation.losses and not situation.stop_signal
    if has_losses and not _came_before_loss(failure, situation):
        failure = _describe_losses(situation)
    if failure is None:
        return None
    return replace(failure, attempt=situation.attempt)


def _culprit_of(failure: Failure, situation: Situation) -> Evidence:
    return next(rank for rank in situation.ranks if rank.rank == failure.rank)


def _blame_a_rank(situation: Situation) -> Failure | None:
    if not any(rank.failed for rank in situation.ranks):
        return None
    failure = blame.explain(situation.ranks)
    culprit = _culprit_of(failure, situation)

    # A scheduler signals every process of a job. The first rank to die of that is no culprit.
    signal = situation.stop_signal or situation.leaving_signal
    only_obeyed = culprit.signalled and not culprit.failed
    if signal and (culprit.returncode == -signal or only_obeyed):
        return None
    # The signal may end a rank before other hosts hear of it. That rank's peers are no culprits.
    has_lost_a_peer = culprit.is_effect and not (culprit.collective_error or situation.mismatch)
    if signal and has_lost_a_peer and any(rank.signalled for rank in situation.ranks):
        return None

    if situation.mismatch and mismatch.explains(situation.mismatch, culprit):
        ranks = situation.ranks
        return mismatch.blame(situation.mismatch, ranks, failure.summary, failure.exit_code)

    parts = []
    if failure.detail:
        parts.append(failure.detail.rstrip("\n"))
    has_own_detail = failure.detail and not culprit.raised_earlier
    needs_no_detail = failure.kind in ("debugger", "early-exit")
    if situation.suspects_stacks:
        parts.append(f"Still running:\n{situation.suspects_stacks}")
    elif culprit.stderr and not has_own_detail and not needs_no_detail:
        parts.append("Its last lines on stderr:")
        parts.extend(f"  {line}" for line in culprit.stderr)
    if python := causes.which_python(culprit):
        parts.append(python)
    failure.detail = "\n".join(parts)
    return failure


def _came_before_loss(failure: Failure | None, situation: Situation) -> bool:
    """Say whether a failure stands on its own, or may be an effect of the first host's loss."""
    if failure is None or failure.kind == cuts.KIND:
        return False
    if failure.rank is None:
        return True
    loss = situation.losses[0]
    culprit = _culprit_of(failure, situation)
    if not culprit.failed or culprit.is_effect or culprit.rank in loss.ranks:
        return False
    return culprit.trouble_at is not None and culprit.trouble_at < loss.at - _LOSS_LAG


def _describe_losses(situation: Situation) -> Failure:
    first, *others = situation.losses
    summary = f"{first.host} {first.how}"
    if others:
        summary += f" (also lost: {', '.join(loss.host for loss in others[:8])})"
    gone = {number for loss in situation.losses for number in loss.ranks}
    survivors = [rank for rank in situation.ranks if rank.rank not in gone]
    return blame.with_victims(Failure("host-lost", summary, 1, host=first.host), survivors)
