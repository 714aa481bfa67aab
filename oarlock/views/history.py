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
# A narrow terminal does without these columns, in this order, until the command has some room.
_LEAST_NEEDED = ("ranks", "host", "took")
_NARROWEST_COMMAND = 20


def render(jobs: Sequence[Listed]) -> str:
    """The latest job comes last, next to the prompt."""
    if not jobs:
        return "No jobs."
    rows = [_HEADERS, *map(_cells, jobs)]
    if not sys.stdout.isatty():
        return "\n".join(_aligned(rows))
    columns = shutil.get_terminal_size().columns
    # A long id must not push the rest off the screen. The record's key names the job as well.
    rows = [(_fit(row[0], _WIDEST_COLUMN), *row[1:]) for row in rows]
    lines = _aligned(rows)
    for header in _LEAST_NEEDED:
        if lines[0].index("command") + _NARROWEST_COMMAND <= columns:
            break
        index = rows[0].index(header)
        rows = [(*row[:index], *row[index + 1 :]) for row in rows]
        lines = _aligned(rows)
    start = lines[0].index("status")
    lines = [_fit(line, columns) for line in lines]
    if not os.environ.get("NO_COLOR"):
        for index, job in enumerate(jobs, 1):
            end = start + len(rows[index][_STATUS_COLUMN])
            lines[index] = _paint(lines[index], start, end, _COLOURS[job["status"]])
    return "\n".join(lines)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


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


def _paint(line: str, start: int, end: int, colour: int) -> str:
    return f"{line[:start]}\x1b[{colour}m{line[start:end]}\x1b[39m{line[end:]}"
