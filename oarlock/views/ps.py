"""Prints the running jobs for `oarlock ps`, as tables or as JSON."""

import json
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from oarlock.env.rank_id import RankId, name_ranks
from oarlock.launcher.jobs.listing import Lister
from oarlock.text import duration, percent, printable, share
from oarlock.views import history, wording
from oarlock.views.tables import Cell, console, memory, table

# This is a job or a rank, with the keys that `oarlock ps --json` shows.
Status = dict[str, Any]

_STYLES = {"running": "green", "waiting": "yellow", "failed": "red", "exited": "dim"}
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LONGEST_LAST_LINE = 120


def show(*, watch: bool, as_json: bool, with_ended: bool) -> None:
    """Print the user's jobs once, or with `watch`, every second until the user interrupts."""
    lister = Lister()
    readings = _readings(lister.running, watch)
    if with_ended:
        readings = _readings(lister.all, watch)
    out = console()
    if as_json:
        for jobs in readings:
            print(json.dumps({"jobs": jobs}), flush=True)
    elif watch and out.is_terminal:
        with Live(console=out, auto_refresh=False) as live:
            for jobs in readings:
                if with_ended:  # Only the latest jobs fit on the screen.
                    live.update(Text.from_ansi(history.render(jobs[2 - out.height :])))
                else:
                    live.update(_render(jobs))
                live.refresh()
    elif with_ended:
        for jobs in readings:
            print(history.render(jobs), flush=True)
    else:
        for jobs in readings:
            out.print(_render(jobs))


def _readings(read: Callable[[], list[Status]], watch: bool) -> Iterator[list[Status]]:
    yield read()
    while watch:
        time.sleep(1)
        yield read()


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
    heading.append(f"  {wording.short_command(job['command'])}", style="dim")
    return heading


def _rank_table(job: Status) -> RenderableType:
    """Build a job's table, which has a row for each rank and no empty columns."""
    if not job["ranks"]:
        return Text("starting its ranks, or waiting for other hosts", "dim")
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
        "cpu": percent(rank["cpu_percent"]),
        "memory": memory(rank["memory_bytes"]),
        "gpu memory": memory(rank["gpu_memory_bytes"]),
        "waits": share(rank["wait_share"]),
        "collective": _collective(rank),
        "age": _age(rank["last_line_age"]),
        "last line": _ESCAPE_SEQUENCE.sub("", rank["last_line"])[:_LONGEST_LAST_LINE],
    }


def _age(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return duration(seconds)


def _collective(rank: Status) -> str:
    """Say which collective a rank is in, and which ranks it is waiting for."""
    if not rank["collective"]:
        return ""
    if rank["waiting_for"]:
        return f"{rank['collective']}, for {name_ranks(rank['waiting_for'])}"
    return str(rank["collective"])
