"""Writes a job's record. Every call may block on the disk, so the agent makes it in a thread."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from oarlock.records import events, folders, output
from oarlock.records.journal import Journal
from oarlock.records.samples import USAGE, WAITS, Sample, WaitSample

# These are the largest sizes in bytes of the other files. The user chooses that of the output.
_EVENTS_LIMIT = 4 << 20
_USAGE_LIMIT = 8 << 20
_WAITS_LIMIT = 4 << 20


class Batch(NamedTuple):
    """All that has come since the last write."""

    events: list[events.Entry]
    samples: list[Sample]
    chunks: list[output.Chunk]
    printed: Mapping[int, int]  # These are the bytes that each rank has printed in all.
    output_limit: int
    wait_samples: Sequence[WaitSample] = ()


class RecordWriter:
    """`hosts` is how many hosts each keep a record of this job."""

    def __init__(self, path: str, hosts: int) -> None:
        self.path = path
        self._hosts = hosts
        self._events = Journal(path, events, _EVENTS_LIMIT)
        self._usage = Journal(path, USAGE, max(_USAGE_LIMIT // hosts, _USAGE_LIMIT // 64))
        self._waits = Journal(path, WAITS, _WAITS_LIMIT)
        self._output = Journal(path, output, 0)
        self._has_limited_count = False
        self._room = 0  # Old records have made way for so many bytes of this one.

    def write(self, batch: Batch) -> None:
        """Raises OSError. The events that could not be written are then still in the batch."""
        if not self._events.size:
            folders.create(self.path)
        else:
            # This is the heartbeat. It comes first, because it works even on a full disk.
            os.utime(os.path.join(self.path, events.FILE_NAME))
        self._output.limit = batch.output_limit
        spans = {rank: range(size) for rank, size in batch.printed.items()}
        try:
            self._usage.append(batch.samples, USAGE.shorten)
            self._waits.append(batch.wait_samples, WAITS.shorten)
            self._output.append(batch.chunks, partial(output.shorten, spans=spans))
        finally:
            # Events come last, so that a reader who finds the end has all the output. They are
            # small, and may well fit on a disk that has no room for the rest.
            self._events.append(batch.events, events.shorten)
            batch.events.clear()

    def remove_old_records(self) -> None:
        from oarlock.records import pruning

        root = os.path.dirname(self.path)
        if not self._has_limited_count:
            self._has_limited_count = True
            pruning.limit_count(root)
        journals = self._events, self._usage, self._waits, self._output
        size = sum(journal.size for journal in journals)
        if size * self._hosts > pruning.SMALL_RECORD and size > self._room:
            # A job may never come near its limit, so room is made in steps as its record grows.
            limit = sum(journal.limit for journal in journals)
            self._room = min(size + pruning.ROOM_AHEAD // self._hosts, limit)
            pruning.make_room(root, self._room - size)
