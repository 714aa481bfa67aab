"""Opens one record, and says how its job stands. It trusts no file to be whole."""

import io
import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from oarlock.records import events, liveness
from oarlock.records.history import History
from oarlock.records.journal import Layout
from oarlock.records.reader import Reader, open_without_waiting

E = TypeVar("E")

Status = Literal["running", "succeeded", "failed", "stopped", "lost"]


class Record(NamedTuple):
    """What a list of jobs shows of one record."""

    path: str
    start: events.Entry
    job_id: str
    instance: str  # The records that several hosts keep of one job have this in common.
    status: Status
    exit_code: int | None
    ended: float | None  # For a lost job, this is when it was last known to run.
    attempts: int
    failure: dict[str, Any] | None
    ranks: list[list[Any]]  # The last attempt's, each as its number, host, pid and return code.
    stragglers: list[int]


def open_record(path: str) -> Record | None:
    """Return None if the record has gone, or if not even its first line can be read.

    Raises LaterFormat.
    """
    try:
        record = _read(path)
        if record is None or record.status != "running":
            return record
        if liveness.is_alive(record.start["agent"], _events_path(path)):
            return record
        # The agent may have written the end, and exited, just after the first look.
        record = _read(path)
        if record is None or record.status != "running":
            return record
        return record._replace(status="lost", ended=os.stat(_events_path(path)).st_mtime)
    except OSError:
        return None


def read_entries(path: str, layout: Layout[E]) -> Iterator[E]:
    """Yield the entries of one of a record's files, which need not exist."""
    return Reader(path, layout).read_on()


def _events_path(path: str) -> str:
    return f"{path}/{events.FILE_NAME}"


def _read(path: str) -> Record | None:
    """Read a record, and take one that has no end for running."""
    with open(_events_path(path), "rb", buffering=0, opener=open_without_waiting) as file:
        data = file.readall() or b""
    start = events.decode_line(data[: data.find(b"\n") + 1])
    if start is None or start["event"] != "start":
        return None
    last = events.decode_line(data[data.rfind(b"\n", 0, -1) + 1 :])
    if last is None or last["event"] != "end":
        last = _find_end(start, data)
    return Record(
        path,
        start,
        last["job_id"],
        last["instance"],
        last["status"],
        last["exit_code"],
        last["time"],
        last["attempts"],
        last["failure"],
        last["ranks"],
        last["stragglers"],
    )


def _find_end(start: events.Entry, data: bytes) -> events.Entry:
    """Go through all events. If there is no end among them, return what it would say so far."""
    history = History()
    names = start
    for entry in events.decode(io.BytesIO(data)):
        if entry["event"] == "end":
            return entry
        if entry["event"] == "attempt":  # Hosts agree on the job's id only when they meet.
            names = entry
        history.add(entry)
    attempts = 0
    ranks = []
    if history.attempts:
        latest = history.attempts[-1]
        attempts = latest.attempt + 1
        ranks = [[run.rank, run.host, run.pid, run.returncode] for run in latest.ranks.values()]
    return {
        "job_id": names["job_id"],
        "instance": names["instance"],
        "status": "running",
        "exit_code": None,
        "time": None,
        "attempts": attempts,
        "failure": None,
        "ranks": ranks,
        "stragglers": [],
    }
