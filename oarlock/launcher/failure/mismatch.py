"""Blames the rank that has made another call than its peers, when a backend fails because of it.

Gloo aborts whichever rank receives more bytes than it has expected, and that is often not the rank
that went astray.
"""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.launcher.failure.blame import with_culprit, with_victims
from oarlock.launcher.failure.evidence import Evidence
from oarlock.launcher.failure.outcome import Failure

_BACKEND_ERROR = r"\b(gloo|Gloo|NCCL|DistBackendError)\b"
_ABORTED = (-signal.SIGABRT, 128 + signal.SIGABRT)


class Mismatch(NamedTuple):
    summary: str
    calls: str  # This has a line for each different call, with its ranks and its place.
    astray: list[int]  # This is empty if nothing tells which ranks are right.
    members: list[int]  # These are the ranks of the group.


def explains(mismatch: Mismatch, culprit: Evidence) -> bool:
    """Say whether a rank that seems to be at fault may have failed only because of the mismatch."""
    if culprit.rank not in mismatch.members:
        return False
    if culprit.raised:
        return bool(re.search(_BACKEND_ERROR, culprit.raised.origin))
    was_aborted = culprit.returncode in _ABORTED or "error: Abort" in culprit.crash
    return was_aborted or not culprit.failed


def blame(mismatch: Mismatch, ranks: Sequence[Evidence], symptom: str, exit_code: int) -> Failure:
    """Describe the failure. `symptom` is a sentence that says how the mismatch has shown."""
    detail = f"The calls were:\n{mismatch.calls}\nAfter that, {symptom}."
    failure = Failure("mismatch", mismatch.summary, exit_code, detail=detail)
    for rank in ranks:
        if mismatch.astray[:1] == [rank.rank]:
            failure = with_culprit(failure, rank)
    return with_victims(failure, [rank for rank in ranks if rank.rank != failure.rank])
