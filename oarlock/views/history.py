"""Prints a line for each job, for `oarlock ps --all`.

This does without rich, which would take seconds to lay out a thousand rows.
"""

import os
import shutil
import sys
import time
from collections.abc import Sequence

from oarlock.launcher.jobs.listing import Listed
from oarlock.text import duration, printable
from oarlock.views import wording

_HEADERS = ("job", "record", "status", "started", "took", "ranks", "host", "command")
_STATUS_COLUMN = _HEADERS.index("status")
_COLOURS = {"running": 36, "succeeded": 32, "failed": 31, "stopped": 33, "lost": 33}
_WIDEST_COLUMN = 32  # A longer cell moves the rest of its own line, rather than that of all lines.


def render(jobs: Sequence[Listed]) -> str:
    """The latest job comes last, next to the prompt."""
    if not jobs:
        return "No jobs."
    rows = [_HEADERS, *map(_cells, jobs)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if not sys.stdout.isatty():
        return "\n".join(lines)
    columns = shutil.get_terminal_size().columns
    lines = [_fit(line, columns) for line in lines]
    if not os.environ.get("NO_COLOR"):
        for index, job in enumerate(jobs, 1):
            lines[index] = _paint_status(lines[index], rows[index], widths, job["status"])
    return "\n".join(lines)


def _cells(job: Listed) -> tuple[str, ...]:
    status = job["status"]
    if job["exit_code"]:
        status += f" ({job['exit_code']})"
    return (
        printable(job["job_id"]),
        job["record"] or "",
        status,
        wording.local_time(job["started"]),
        duration(max((job["ended"] or time.time()) - job["started"], 0)),
        str(len(job["ranks"])),
        printable(job["host"]),
        wording.short_command(job["command"]),
    )


def _fit(line: str, columns: int) -> str:
    if len(line) <= columns:
        return line
    return line[: columns - 1] + "…"


def _paint_status(line: str, row: Sequence[str], widths: Sequence[int], status: str) -> str:
    start = sum(max(len(row[index]), widths[index]) + 2 for index in range(_STATUS_COLUMN))
    end = start + len(row[_STATUS_COLUMN])
    return f"{line[:start]}\x1b[{_COLOURS[status]}m{line[start:end]}\x1b[39m{line[end:]}"
