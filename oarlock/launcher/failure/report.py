"""The report of a failed attempt, which is printed before each restart and at the job's end.

It is plain text with a little colour, because importing rich would take longer than ending the job.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from oarlock.env.rank_id import RankId, name_ranks
from oarlock.launcher.failure.outcome import Failure, Straggler
from oarlock.text import duration, printable

UNLIMITED_RESTARTS = 1_000_000  # This is a pool's default, as each replacement is a restart.
_WIDTH = 72
_MOST_STRAGGLERS = 3
_RED, _BOLD_RED, _YELLOW, _DIM = "31", "1;31", "33", "2"

# This wraps text in an ANSI style, or returns it as it is where colour is not wanted.
Paint = Callable[[str, str], str]


def render(
    failure: Failure,
    job_id: str,
    result: str,
    record: str | None,
    paint: Paint,
    has_recovered: bool = False,
) -> str:
    """Write the report for the console. `result` is its last row, such as "exit code 1".

    `record` is the key of the job's record, if it has one.
    """
    verb, colour = "failed", _RED
    if has_recovered:
        verb, colour = "recovered", _YELLOW
    lines = ["", paint(f"── oarlock: job {printable(job_id)} {verb} ".ljust(_WIDTH, "─"), colour)]
    if failure.detail:
        lines += [failure.detail, ""]
    lines.append(paint(failure.summary, _BOLD_RED))
    if has_recovered:  # The other ranks have come to no harm.
        failure = replace(failure, victims=[])
    lines += _align(facts(failure, record) | {"result": result}, paint)
    return "\n".join(lines)


def render_for_exception(
    failure: Failure, record: str | None, more_facts: dict[str, str] | None = None
) -> str:
    """Write the report with its summary first, where it follows the exception's name."""
    rows = facts(failure, record) | (more_facts or {})
    lines = [failure.summary, *_align(rows, lambda text, style: text)]
    if failure.detail:
        lines += ["", failure.detail]
    return "\n".join(lines)


def describe_restart(
    restart: int | None,
    max_restarts: int,
    kept: Sequence[int],
    replaced: Sequence[int],
    fallback: str,
) -> str:
    """Say what follows a failed attempt. The arguments are those of the event Restarting."""
    if restart is None:
        text = "going on with the other hosts"
    else:
        text = f"restart {restart}"
        if max_restarts != UNLIMITED_RESTARTS:
            text += f" of {max_restarts}"
        if kept and replaced:
            text += f", of {name_ranks(replaced)} alone"
    if fallback:
        text += f"; all ranks restart, as {fallback}"
    return text


def describe_regroup(regroup: str, kept: Sequence[int], fallback: str) -> str:
    """Say why an attempt ends although nothing has failed."""
    if kept:
        return f"regrouping, as {regroup}"
    if fallback:
        return f"restarting the ranks, as {regroup} and {fallback}"
    return f"restarting the ranks, as {regroup}"


def describe_recovery(step: int, seconds: float) -> str:
    return f"recovered in {duration(seconds)}, and going on from step {step}"


def describe_stragglers(stragglers: Sequence[Straggler]) -> list[str]:
    """Say what the slowest ranks have cost. A rank is listed once for each of its attempts."""
    totals: dict[int, tuple[float, float]] = {}
    for rank, cost, seconds in stragglers:
        earlier_cost, earlier_seconds = totals.get(rank, (0, 0))
        totals[rank] = earlier_cost + cost, earlier_seconds + seconds
    worst_first = sorted(totals, key=lambda rank: -totals[rank][0])
    sentences = []
    for rank in worst_first[:_MOST_STRAGGLERS]:
        cost, seconds = totals[rank]
        sentences.append(
            f"{name_ranks([rank])} was a straggler: the others waited for it for about "
            f"{duration(cost)} of {duration(seconds)} ({cost / seconds:.0%})"
        )
    if others := worst_first[_MOST_STRAGGLERS:]:
        sentences.append(f"also often late: {name_ranks(others)}")
    return sentences


def facts(failure: Failure, record: str | None) -> dict[str, str]:
    """Return the rows below a report's summary, by their labels."""
    facts = {}
    if failure.rank is not None:
        facts["process"] = f"pid {failure.pid} on {failure.host}"
        facts["log"] = failure.log or "none was kept; --log-dir keeps one for each rank"
        if record and not failure.log:
            facts["log"] = f"oarlock logs {record} --rank {RankId.from_number(failure.rank).tag}"
    if failure.victims:
        facts["victims"] = name_ranks(failure.victims)
        if failure.call:
            facts["victims"] += f", waiting in {failure.call}"
    if failure.also_failed:
        facts["also failed"] = name_ranks(failure.also_failed)
    if failure.stopped:
        facts["stopped"] = name_ranks(failure.stopped)
    return facts


def _align(facts: dict[str, str], paint: Paint) -> list[str]:
    width = max(map(len, facts), default=0)
    return [f"  {paint(label.ljust(width), _DIM)}  {text}" for label, text in facts.items()]
