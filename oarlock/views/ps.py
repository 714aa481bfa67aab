"""What `oarlock ps` prints."""

import contextlib
import json
import os
import re
import shlex
import time
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text

from oarlock.env.rank_id import RankId, name_ranks
from oarlock.launcher.jobs.usage import Meter
from oarlock.text import duration, printable
from oarlock.views.tables import console, table

_STYLES = {"running": "green", "waiting": "yellow", "failed": "red", "exited": "dim"}
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def show(*, watch: bool, as_json: bool) -> None:
    meter, out = Meter(), console()
    live = (
        Live(console=out, auto_refresh=False) if watch and not as_json and out.is_terminal else None
    )
    with live or contextlib.nullcontext():
        while True:
            jobs = meter.read()
            if as_json:
                print(json.dumps({"jobs": jobs}), flush=True)
            elif live:
                live.update(_render(jobs), refresh=True)
            else:
                out.print(_render(jobs))
            if not watch:
                return
            time.sleep(1)


def _render(jobs: list[dict[str, Any]]) -> RenderableType:
    return (
        Group(*(part for job in jobs for part in _job(job))) if jobs else Text("No running jobs.")
    )


def _job(job: dict[str, Any]) -> list[RenderableType]:
    heading = Text.assemble(
        (printable(f"job {job['job_id']}"), "bold"),
        f"  pid {job['pid']}  up {duration(time.time() - job['started'])}",
        f"  restart {job['attempt']}" if job["attempt"] else "",
        (f"  {printable(_command(job))}", "dim"),
    )
    ranks = job["ranks"]
    spread = any(rank["host"] != job["host"] for rank in ranks)
    columns: dict[str, list[str | Text]] = {
        "rank": [RankId.from_number(rank["rank"]).tag for rank in ranks],
        "host": [printable(rank["host"]) if spread else "" for rank in ranks],
        "pid": [str(rank["pid"]) for rank in ranks],
        "state": [Text(rank["state"], _STYLES.get(rank["state"], "cyan")) for rank in ranks],
        "cpu": [
            "" if rank["cpu_percent"] is None else f"{rank['cpu_percent']:.0f}%" for rank in ranks
        ],
        "memory": [_size(rank["memory_bytes"]) for rank in ranks],
        "gpu memory": [_size(rank["gpu_memory_bytes"]) for rank in ranks],
        "collective": [_collective(rank) for rank in ranks],
        "last line": [_COLOURS.sub("", rank["last_line"])[:120] for rank in ranks],
    }
    if not ranks:
        return [heading, Text("waiting for other hosts", "dim"), Text()]
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    return [heading, table(list(filled), zip(*filled.values(), strict=True)), Text()]


def _command(job: dict[str, Any]) -> str:
    program, *args = job["command"]
    return f"{os.path.basename(program)} {shlex.join(args)}"


def _size(count: int | None) -> str:
    return decimal(count, precision=1 if count >= 10**9 else 0) if count else ""


def _collective(rank: dict[str, Any]) -> str:
    absent = f", for {name_ranks(rank['waiting_for'])}" if rank["waiting_for"] else ""
    return f"{rank['collective']}{absent}" if rank["collective"] else ""
