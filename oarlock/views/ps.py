"""Prints the running jobs for `oarlock ps`, as tables or as JSON."""

import json
import os
import re
import shlex
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text

from oarlock.env.rank_id import RankId, name_ranks
from oarlock.launcher.jobs.usage import Meter
from oarlock.text import duration, printable
from oarlock.views.tables import Cell, console, table

# This is a job or a rank, with the keys that `oarlock ps --json` shows.
Status = dict[str, Any]

_STYLES = {"running": "green", "waiting": "yellow", "failed": "red", "exited": "dim"}
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_LAST_LINE = 120


def show(*, watch: bool, as_json: bool) -> None:
    """Print the user's jobs once, or with `watch`, every second until the user interrupts."""
    out = console()
    if as_json:
        for jobs in _readings(watch):
            print(json.dumps({"jobs": jobs}), flush=True)
    elif watch and out.is_terminal:
        with Live(console=out, auto_refresh=False) as live:
            for jobs in _readings(watch):
                live.update(_render(jobs), refresh=True)
    else:
        for jobs in _readings(watch):
            out.print(_render(jobs))


def _readings(watch: bool) -> Iterator[list[Status]]:
    meter = Meter()
    yield meter.read()
    while watch:
        time.sleep(1)
        yield meter.read()


def _render(jobs: list[Status]) -> RenderableType:
    if not jobs:
        return Text("No running jobs.")
    parts: list[RenderableType] = []
    for job in jobs:
        parts += [_heading(job), _rank_table(job), Text()]
    return Group(*parts)


def _heading(job: Status) -> Text:
    heading = Text()
    heading.append(printable(f"job {job['job_id']}"), style="bold")
    heading.append(f"  pid {job['pid']}  up {duration(time.time() - job['started'])}")
    if job["attempt"]:
        heading.append(f"  restart {job['attempt']}")
    program, *args = job["command"]
    heading.append(printable(f"  {os.path.basename(program)} {shlex.join(args)}"), style="dim")
    return heading


def _rank_table(job: Status) -> RenderableType:
    """Build a job's table, which has a row for each rank and no empty columns."""
    if not job["ranks"]:
        return Text("waiting for other hosts", "dim")
    rows = [_cells(rank) for rank in job["ranks"]]
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    if all(rank["host"] == job["host"] for rank in job["ranks"]):
        headers = [header for header in headers if header != "host"]
    return table(headers, [[row[header] for header in headers] for row in rows])


def _cells(rank: Status) -> dict[str, Cell]:
    """Return a rank's cells by the headers of their columns."""
    return {
        "rank": RankId.from_number(rank["rank"]).tag,
        "host": rank["host"],
        "pid": str(rank["pid"]),
        "state": Text(rank["state"], _STYLES.get(rank["state"], "cyan")),
        "cpu": _percent(rank["cpu_percent"]),
        "memory": _size(rank["memory_bytes"]),
        "gpu memory": _size(rank["gpu_memory_bytes"]),
        "collective": _collective(rank),
        "last line": _ESCAPE_SEQUENCE.sub("", rank["last_line"])[:_LONGEST_LAST_LINE],
    }


def _percent(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}%"


def _size(count: int | None) -> str:
    if not count:
        return ""
    if count >= 10**9:
        return decimal(count, precision=1)
    return decimal(count, precision=0)


def _collective(rank: Status) -> str:
    """Say which collective a rank is in, and which ranks it is waiting for."""
    if not rank["collective"]:
        return ""
    if rank["waiting_for"]:
        return f"{rank['collective']}, for {name_ranks(rank['waiting_for'])}"
    return str(rank["collective"])
