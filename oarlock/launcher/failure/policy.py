"""From all that is known when an attempt's ranks are gone, to what happens next."""

from collections.abc import Sequence

from oarlock.launcher.cluster.peers import Loss, Peers
from oarlock.launcher.failure import blame
from oarlock.launcher.failure.blame import Evidence
from oarlock.launcher.failure.outcome import Decision, Failure

_NOT_WORTH_A_RESTART = ("start", "debugger", "forwarded-signal", "time-limit")
_LOSS_LAG = 1.0  # seconds by which ranks may notice a host's death before the hub does


def decide(
    peers: Peers, ranks: Sequence[Evidence], failure: Failure | None, stop: int, silent: str | None
) -> Decision:
    """`failure` is one that is no rank's. `silent` is None unless a rank's failure ended the
    attempt, and then has the stacks of any that may be at fault without having failed.
    """
    round, spec = peers.round, peers.round.spec
    if silent is not None:
        failure = _blamed(ranks, stop or peers.leaving, silent)
    if peers.losses and not stop and not _came_first(failure, ranks, peers.losses[0]):
        failure = _lost(peers.losses, ranks)
    restarts, again = round.restarts, bool(peers.regroup)
    if failure:
        failure.attempt = round.number
        free = failure.kind == "host-lost" and bool(spec.cluster and spec.cluster.is_elastic)
        allowed = restarts < spec.max_restarts and failure.kind not in _NOT_WORTH_A_RESTART
        again, restarts = free or allowed, restarts + (allowed and not free)
    returncodes = [rank.returncode for rank in ranks]
    return Decision(failure, again and not peers.cut_off, restarts, peers.regroup, returncodes)


def _blamed(ranks: Sequence[Evidence], stop: int, silent: str) -> Failure | None:
    failure = blame.explain(ranks)
    culprit = next(rank for rank in ranks if rank.rank == failure.rank)
    if stop and (culprit.returncode == -stop or (culprit.signalled and not culprit.failed)):
        return None  # a scheduler signalled every process, and this one was the quickest
    parts = [failure.detail.rstrip("\n"), f"Still running:\n{silent}" if silent else ""]
    explained = silent or (failure.detail and not culprit.earlier)
    if not explained and failure.kind not in ("debugger", "early-exit") and culprit.stderr:
        parts += ["Its last lines on stderr:", *(f"  {line}" for line in culprit.stderr)]
    failure.detail = "\n".join(filter(None, parts))
    return failure


def _came_first(failure: Failure | None, ranks: Sequence[Evidence], loss: Loss) -> bool:
    if not failure or failure.rank is None:
        return bool(failure)
    culprit = next(rank for rank in ranks if rank.rank == failure.rank)
    own_fault = culprit.failed and not culprit.is_effect and culprit.rank not in loss.ranks
    return own_fault and (culprit.trouble_at or loss.at) < loss.at - _LOSS_LAG


def _lost(losses: Sequence[Loss], ranks: Sequence[Evidence]) -> Failure:
    first, *others = losses
    gone = {number for loss in losses for number in loss.ranks}
    left = [rank for rank in ranks if rank.rank not in gone]
    also = f" (also lost: {', '.join(loss.host for loss in others[:8])})" if others else ""
    return Failure(
        "host-lost",
        f"{first.host} {first.how}{also}",
        1,
        host=first.host,
        victims=[rank.rank for rank in left if rank.failed],
        stopped=[rank.rank for rank in left if rank.signalled and not rank.failed],
    )
