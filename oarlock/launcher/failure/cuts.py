"""Describes a failure that is no rank's fault, but that of the link between two living hosts."""

from collections.abc import Sequence
from dataclasses import replace

from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure

KIND = "link-cut"
_ADVICE = "Both hosts still reach the master. Check the network between them, and their firewalls."


def between(first_host: str, second_host: str) -> Failure:
    summary = f"the link between {first_host} and {second_host} is cut"
    return Failure(KIND, summary, 1, detail=_ADVICE)


def find_in_errors(ranks: Sequence[Evidence]) -> Failure | None:
    """Return the cut for which a rank could not connect to another, if no rank is at fault."""
    if _has_culprit(ranks):
        return None
    hosts = {rank.rank: rank.host for rank in ranks}
    for rank in ranks:
        if rank.raised and rank.raised.found_no_route and rank.collective_error:
            ends = sorted([rank.rank, rank.collective_error.ranks[0]])
            first, second = (str(hosts[end]) for end in ends)
            if first != second:
                return replace(between(first, second), detail=f"{rank.raised.origin}\n\n{_ADVICE}")
    return None


def explains(failure: Failure, ranks: Sequence[Evidence]) -> bool:
    """Say whether a failure that came during a cut may be only its effect, such as a timeout."""
    if failure.kind in ("collective-timeout", "stall", "exit-timeout"):
        return True
    return failure.kind in ("exception", "exit", "early-exit", "timeout") and not _has_culprit(
        ranks
    )


def _has_culprit(ranks: Sequence[Evidence]) -> bool:
    return any(rank.failed and not rank.is_effect for rank in ranks)
