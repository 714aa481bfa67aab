"""The events in a record: one JSON object on each line, whose kind is under the key "event".

The first line is the "start", and the last line of a job that has ended is the "end". Those two
hold all that a list of jobs shows, so that listing a thousand jobs decodes only two lines of each.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from oarlock.records import schema

FORMAT = 1
FILE_NAME = "events.jsonl"

# docs/records.md lists each kind's keys. A reader ignores the kinds and keys that it does not know.
Entry = dict[str, Any]


class LaterFormat(Exception):
    """A later release of oarlock has written the record."""


def encode(entry: Entry) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def size_of(entry: Entry) -> int:
    return len(encode(entry))


def decode(file: BinaryIO) -> Iterator[Entry]:
    """Yield the whole lines' entries. Afterwards the file's position is behind the last of them."""
    end = file.tell()
    for line in file:
        entry = decode_line(line)
        if entry is None:
            break
        end += len(line)
        yield entry
    file.seek(end)


def decode_line(line: bytes) -> Entry | None:
    """Return None for a line that is cut short or damaged. Raises LaterFormat."""
    try:
        entry = json.loads(line.decode())
    except (ValueError, RecursionError):
        return None
    if not line.endswith(b"\n") or not isinstance(entry, dict):
        return None
    if isinstance(entry.get("format"), int) and entry["format"] > FORMAT:
        raise LaterFormat
    if not schema.is_valid(entry):
        return None
    return entry


def shorten(entries: Iterable[Entry], size: int) -> list[Entry]:
    """Keep the first and the latest events of a job that has restarted very often."""
    first: list[Entry] = []
    first_size = 0
    latest: deque[tuple[Entry, int]] = deque()
    latest_size = 0
    for entry in entries:
        length = size_of(entry)
        if first_size < size // 4:
            first.append(entry)
            first_size += length
            continue
        latest.append((entry, length))
        latest_size += length
        while first_size + latest_size > size and len(latest) > 1:
            latest_size -= latest.popleft()[1]
    return first + [entry for entry, _ in latest]
