"""The text that ends the console when a job fails.

It is plain text with a little colour: importing rich would take longer than ending the job.
"""

from collections.abc import Callable

from oarlock.launcher.outcome import Failure
from oarlock.text import name_ranks

_WIDTH = 72


def render(failure: Failure, job_id: str, ending: str, paint: Callable[[str, str], str]) -> str:
    title = f"── oarlock: job {job_id} failed ".ljust(_WIDTH, "─")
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
    rows.append(("result", ending))
    lines = ["", paint(title, "31")]
    if failure.detail:
        lines += [failure.detail.rstrip("\n"), ""]
    lines.append(paint(failure.summary, "1;31"))
    width = max(len(label) for label, _ in rows)
    lines += [f"  {paint(label.ljust(width), '2')}  {text}" for label, text in rows]
    return "\n".join(lines)
