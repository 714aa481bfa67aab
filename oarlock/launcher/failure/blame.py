"""From what is known of each rank to the one that caused a failure.

The order of exits says little: a rank that raises may linger while those that lost it exit at
once. So each failure is sorted into causes and effects, and effects are followed to their cause.
"""

import re
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock.env.rank_id import name_rank
from oarlock.launcher.failure import stacks
from oarlock.launcher.failure.outcome import Failure
from oarlock.rendezvous.store.messages import Waiting

# How oarlock, Gloo, NCCL and the frameworks' stores say that a peer has gone.
_EFFECT = (
    r"oarlock\.(PeerLost|CollectiveTimeout|CollectiveMismatch)"
    r"|RuntimeError: .*callback: (PeerLost|CollectiveTimeout|CollectiveMismatch)"  # by way of DDP
    r"|torch\.distributed\.DistNetworkError.*(closed|reset|Broken pipe)"
    r"|.*\bgloo\b.*(Connection (closed|reset) by peer|Broken pipe|Socket (unexpectedly )?closed)"
    r"|.*\bgloo\b.*(Timed out waiting|TIMEOUT self_rank)"  # the second is Paddle's, for a loss too
    r"|.*\bNCCL\b.*(ncclRemoteError|remote process exited)"
)
_LONGEST_SUMMARY = 200


class Raised(NamedTuple):
    summary: str  # "Type: message"
    origin: str  # the same for the first exception of its chain
    traceback: str
    printed: bool  # the rank has written it to stderr itself

    @property
    def is_effect(self) -> bool:
        return _is_effect(self.origin)

    @property
    def is_timeout(self) -> bool:
        return self.is_effect and "Timed out waiting" in self.origin

    @property
    def headline(self) -> str:
        """A collective in a `finally` block may have failed on top of the real error."""
        return _one_line(self.origin if _is_effect(self.summary) else self.summary)


def _is_effect(description: str) -> bool:
    return bool(re.match(_EFFECT, description[:2000], re.DOTALL))


@dataclass(eq=False, repr=False)
class Evidence:
    rank: int
    pid: int = 0  # of the process that the rest is about, which may be behind a wrapper
    returncode: int | None = None
    raised: Raised | None = None
    earlier: Raised | None = None  # what a script raised before its wrapper went on
    exit_call: tuple[int, str] | None = None  # the code given to sys.exit, and where
    crash: str = ""  # faulthandler's dump
    collective_error: Waiting | None = None  # why its latest collective failed
    trouble_at: float | None = None  # when the first of those four happened
    failed: bool = False  # by itself, not because it was told to stop
    finished: bool = False  # its script has ended well, though its process may linger
    signalled: bool = False  # by oarlock, while it still ran
    cut_short: bool = False  # its script had failed and would not exit, so oarlock killed it
    quit_debugger: bool = False
    forwarded: int = 0  # the last signal that oarlock passed on to it
    last_words: str = ""  # the end of its stderr when it failed
    # These are filled in at the end.
    host: str | None = None
    log: str | None = None
    stderr: Sequence[str] = ()
    out_of_memory: bool = False  # the kernel's count of such kills has risen in this attempt

    def to_plain(self) -> dict[str, Any]:
        """For another host, whose clock is its own."""
        return vars(self) | {"trouble_at": self.trouble_at and self.trouble_at - time.monotonic()}

    @classmethod
    def from_plain(cls, fields: dict[str, Any]) -> "Evidence":
        new = cls(**fields)
        new.raised, new.earlier = (each and Raised(*each) for each in (new.raised, new.earlier))
        new.collective_error = new.collective_error and Waiting(*new.collective_error)
        new.trouble_at = new.trouble_at and new.trouble_at + time.monotonic()
        return new

    @property
    def is_effect(self) -> bool:
        if self.raised:
            return self.raised.is_effect
        lost_a_peer = self.collective_error or any(map(_is_effect, self.last_words.splitlines()))
        return bool(lost_a_peer and not self.crash and (self.returncode or 0) >= 0)

    @property
    def is_silent(self) -> bool:
        return not (self.trouble_at or self.collective_error) and (
            self.returncode is None or self.signalled
        )

    @property
    def left_cleanly(self) -> bool:
        return self.returncode == 0 and not self.failed and not self.signalled


class Suspicion(NamedTuple):
    culprit: Evidence
    collective_error: Waiting | None  # a victim's, that names the culprit
    certain: bool  # otherwise the cause may still come to light


def find_culprit(ranks: Sequence[Evidence]) -> Suspicion:
    """At least one rank must have failed."""
    failed = sorted((rank for rank in ranks if rank.failed), key=lambda rank: rank.trouble_at or 0)
    if cause := next((rank for rank in failed if not rank.is_effect), None):
        about = (
            r.collective_error
            for r in ranks
            if r.collective_error and cause.rank in r.collective_error.ranks
        )
        return Suspicion(cause, next(about, None), True)

    by_number = {rank.rank: rank for rank in ranks}
    suspect, collective_error, seen = failed[0], None, set()
    while suspect.collective_error and suspect.collective_error.ranks and suspect.rank not in seen:
        seen.add(suspect.rank)
        collective_error = suspect.collective_error
        suspect = by_number.get(collective_error.ranks[0], suspect)
    if collective_error:
        known = suspect.returncode is not None or suspect.raised or suspect.crash
        return Suspicion(
            suspect, collective_error, bool(known or collective_error.state == "timeout")
        )
    # Other frameworks do not say which peer they lost.
    hidden = (r for r in ranks if r.crash or (r.raised and not r.signalled and not r.is_effect))
    if gone := next(hidden, None) or next((rank for rank in ranks if rank.left_cleanly), None):
        return Suspicion(gone, None, True)
    silent = [rank for rank in ranks if rank.is_silent]
    if silent and suspect.raised and suspect.raised.is_timeout:
        return Suspicion(silent[0], Waiting("timeout", "", [], 0, 0), len(silent) == 1)
    if lingering := next((rank for rank in ranks if rank.finished and not rank.failed), None):
        return Suspicion(lingering, None, False)
    return Suspicion(suspect, None, len(failed) == len(ranks))


def explain(ranks: Sequence[Evidence]) -> Failure:
    culprit, collective_error, _ = find_culprit(ranks)
    kind, what, code, detail = _cause(culprit, collective_error, culprit.out_of_memory)
    if culprit.earlier and not culprit.raised:
        what += f", after an earlier {culprit.earlier.headline}"
        detail = detail or culprit.earlier.traceback
    others = [rank for rank in ranks if rank is not culprit]
    victims = {r.rank for r in others if r.is_effect and (r.failed or r.collective_error)}
    return Failure(
        kind,
        f"{name_rank(culprit.rank)} {what}",
        code,
        rank=culprit.rank,
        host=culprit.host,
        pid=culprit.pid,
        log=culprit.log,
        detail=detail,
        call=(collective_error.call or None)
        if collective_error and collective_error.state != "mismatch"
        else None,
        victims=sorted(victims),
        also_failed=[r.rank for r in others if r.failed and r.rank not in victims],
        stopped=[r.rank for r in others if r.signalled and not r.failed and r.rank not in victims],
    )


def how_it_left(rank: Evidence) -> str:
    """Completes 'rank N ...', for the error that its peers raise."""
    if rank.raised or rank.exit_call or rank.crash or rank.returncode:
        return _cause(rank, None, False)[1]
    return "has exited" if rank.returncode is None else "exited with code 0"


def _cause(
    rank: Evidence, collective_error: Waiting | None, oom: bool
) -> tuple[str, str, int, str]:
    """A failure's kind, its description, the exit code and the detail."""
    status = None if rank.signalled or rank.cut_short else rank.returncode
    code = 128 - status if status and status < 0 else status or 1
    if rank.quit_debugger:
        return "debugger", "quit the debugger", 1, ""
    if collective_error and collective_error.state == "mismatch" and rank.is_effect:
        detail = rank.raised.traceback if rank.raised else ""
        return "mismatch", "made a different collective call than the others", code, detail
    if rank.exit_call and not rank.crash:
        asked, place = rank.exit_call
        what = f"called exit({asked}){f' at {place}' if place else ''}"
        what += f" while handling {rank.raised.headline}" if rank.raised else ""
        return "exit", what, code if status else asked, rank.raised.traceback if rank.raised else ""
    if rank.raised:
        return "exception", f"raised {rank.raised.headline}", code, rank.raised.traceback
    if rank.crash or (status and status < 0):
        return _signal_cause(rank, status, code, oom)
    if status:
        # A wrapper turns its child's fatal signal into such a code.
        by_signal = status - 128 in signal.valid_signals()
        if by_signal and oom and status == 128 + signal.SIGKILL:
            return _signal_cause(rank, -signal.SIGKILL, code, oom)
        hint = f", which is how a shell reports {_signal_name(status - 128)}" if by_signal else ""
        return "exit", f"exited with code {status}{hint}", code, ""
    if collective_error and collective_error.state == "timeout":
        return "timeout", "kept the others waiting until they timed out", 1, ""
    if status == 0:
        return "early-exit", "exited with code 0 while others still needed it", 1, ""
    return "early-exit", "left the group while others still needed it", 1, ""


def _signal_cause(
    rank: Evidence, status: int | None, code: int, oom: bool
) -> tuple[str, str, int, str]:
    number = -status if status and status < 0 else _crash_signal(rank.crash)
    code = code if status else 128 + number
    if number == signal.SIGKILL and oom:
        return (
            "out-of-memory",
            "was killed by SIGKILL, and the kernel counted an out-of-memory kill",
            code,
            "",
        )
    what = f"was killed by {_signal_name(number)}"
    if frames := stacks.crash_site(rank.crash):
        detail = f"Python stack (most recent call last):\n{stacks.render(frames)}"
        return "signal", f"{what} at {frames[-1].file}:{frames[-1].line}", code, detail
    if number == rank.forwarded:
        return (
            "forwarded-signal",
            f"{what}, which oarlock forwarded and it has no handler for",
            code,
            "",
        )
    return "signal", what if rank.crash else f"{what}, which oarlock did not send", code, ""


def _crash_signal(dump: str) -> int:
    names = {
        "Segmentation": signal.SIGSEGV,
        "Bus": signal.SIGBUS,
        "Illegal": signal.SIGILL,
        "Floating": signal.SIGFPE,
    }
    return next((n for word, n in names.items() if f"error: {word}" in dump), signal.SIGABRT)


def _signal_name(number: int) -> str:
    try:
        return f"{signal.Signals(number).name} ({signal.strsignal(number)})"
    except ValueError:
        return f"signal {number}"


def _one_line(text: str) -> str:
    first = text.partition("\n")[0]
    return (
        first
        if first == text and len(first) <= _LONGEST_SUMMARY
        else f"{first[:_LONGEST_SUMMARY]} ..."
    )
