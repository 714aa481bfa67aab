"""What each kind of event in a record must hold. docs/records.md has the same table.

A disk or an editor can damage a line and leave it valid JSON. Lines are checked once as they are
read, so that the rest of the code can rely on their keys, and one bad record cannot break a list
of all jobs. Further keys and kinds are allowed, because a later release may add them.
"""

import signal
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any

Check = Callable[[Any], bool]

_LATEST_TIME = 1e10  # This is in the year 2286.
_RANK_ROWS = ([int, str, int, int], [int, str, int, NoneType])
_STOP_CODES = {128 + number for number in signal.Signals}


def is_time(value: Any) -> bool:
    return type(value) in (float, int) and 0 <= value < _LATEST_TIME


def is_valid(entry: Mapping[str, Any]) -> bool:
    if not _EVERY_EVENT(entry) or not _INT(entry.get("attempt", 0)):
        return False
    if entry["event"] not in _EVENTS:
        return True
    if not _EVENTS[entry["event"]](entry):
        return False
    if entry["event"] == "end" and entry["status"] == "stopped":
        return entry["exit_code"] in _STOP_CODES
    return True


def _of_type(*types: type) -> Check:
    return lambda value: type(value) in types


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _list_of(check: Check) -> Check:
    return lambda value: type(value) is list and all(map(check, value))


def _object(**checks: Check) -> Check:
    def has_all(value: Any) -> bool:
        if type(value) is not dict:
            return False
        return all(key in value and check(value[key]) for key, check in checks.items())

    return has_all


_INT = _of_type(int)
_BOOL = _of_type(bool)
_TEXT = _of_type(str)
_INTS = _list_of(_INT)
_TEXTS = _list_of(_TEXT)
_FAILURE = _object(
    kind=_TEXT,
    summary=_TEXT,
    detail=_TEXT,
    exit_code=_INT,
    rank=_optional(_INT),
    log=_optional(_TEXT),
    victims=_INTS,
    also_failed=_INTS,
    stopped=_INTS,
)
_EVERY_EVENT = _object(event=_TEXT, number=_INT, time=is_time)
_EVENTS = {
    "start": _object(
        job_id=_TEXT,
        instance=_TEXT,
        host=_TEXT,
        pid=_INT,
        command=lambda words: _TEXTS(words) and len(words) > 0,
        options=_list_of(lambda pair: _TEXTS(pair) and len(pair) == 2),
        folder=_optional(_TEXT),
        agent=_object(
            machine=_TEXT,
            boot=_TEXT,
            pid_namespace=_TEXT,
            pid=_INT,
            started=_optional(is_time),
            socket=_TEXT,
        ),
    ),
    "attempt": _object(attempt=_INT, job_id=_TEXT, instance=_TEXT, hosts=_TEXTS, size=_INT),
    "rank_started": _object(attempt=_INT, rank=_INT, host=_TEXT, pid=_INT, is_kept=_BOOL),
    "rank_exited": _object(attempt=_INT, rank=_INT, returncode=_INT),
    "notice": _object(text=_TEXT, is_job_wide=_BOOL),
    "restart": _object(
        attempt=_INT,
        failure=_optional(_FAILURE),
        restart=_optional(_INT),
        max_restarts=_INT,
        regroup=_TEXT,
        kept=_INTS,
        replaced=_INTS,
        fallback=_TEXT,
    ),
    "recovered": _object(attempt=_INT, step=_INT, seconds=is_time),
    "end": _object(
        job_id=_TEXT,
        instance=_TEXT,
        status=lambda status: status in ("succeeded", "failed", "stopped", "lost"),
        exit_code=_optional(_INT),
        attempts=_INT,
        failure=_optional(_FAILURE),
        ranks=_list_of(lambda row: type(row) is list and list(map(type, row)) in _RANK_ROWS),
        stragglers=_INTS,
    ),
}
