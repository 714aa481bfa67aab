"""The text that ends the console when a job fails.

It is plain text with a little colour: importing rich would take longer than ending the job.
"""

from collections.abc import Callable

from oarlock.env.rank_id import name_ranks
from oarlock.launcher.failure.outcome import Failure

_WIDTH = 72

Paint = Callable[[str, str], str]


def render(failure: Failure, job_id: str, ending: str, paint: Paint) -> str:
    lines = ["", paint(f"── oarlock: job {job_id} failed ".ljust(_WIDTH, "─"), "31")]
    if failure.detail:
        lines += [failure.detail, ""]
    lines.append(paint(failure.summary, "1;31"))
    return "\n".join(lines + _facts(failure, [("result", ending)], paint))


def render_for_exception(failure: Failure) -> str:
    """The summary comes first, as it follows the exception's name."""
    facts = _facts(failure, [], lambda text, _: text)
    return "\n".join([failure.summary, *facts, *(["", failure.detail] if failure.detail else [])])


def _facts(failure: Failure, more: list[tuple[str, str]], paint: Paint) -> list[str]:
    rows = []
    if failure.rank is not None:
        rows.append(("process", f"pid {failure.pid} on {failure.host}"))
        rows.append(("log", failure.log or "none was kept; --log-dir keeps one for each rank"))
    if failure.victims:
        waiting = f", waiting in {failure.call}" if failure.call else ""
        rows.append(("victims", f"{name_ranks(failure.victims)}{waiting}"))
    if failure.also_failed:
        rows.append(("also failed", name_ranks(failure.also_failed)))
    if failure.stopped:
        rows.append(("stopped", name_ranks(failure.stopped)))
    width = max((len(label) for label, _ in rows + more), default=0)
    return [f"  {paint(label.ljust(width), '2')}  {text}" for label, text in rows + more]
