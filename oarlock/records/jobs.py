"""Finds recorded jobs, and reads all that is known of one.

A job usually has one record. If the user or a scheduler has started a launcher on each host, then
each keeps a record of its own ranks, and those that are found in one folder are read together.
"""

import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from oarlock.errors import MachineError, SettingError
from oarlock.records import events, folders
from oarlock.records.history import Attempt, History
from oarlock.records.record import Record, open_record, read_entries
from oarlock.records.samples import USAGE, WAITS, S, Sample, SampleFile, WaitSample
from oarlock.text import counted, did_you_mean, printable


class RecordedJob:
    """A job as its records showed it when they were opened. They are ordered by age."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.start = records[0].start
        self.key = folders.key_of(records[0].path)
        # A host that has left an elastic job early does not know how the job went on.
        self.latest = max(records, key=_how_much_it_knows)

    @property
    def cause(self) -> str:
        """Say in a sentence why the job has not succeeded. It is empty if there is no cause."""
        latest = self.latest
        if latest.failure:
            return str(latest.failure["summary"])
        if latest.status == "lost":
            return "the launcher was killed, or its machine went down"
        if latest.status == "stopped" and latest.exit_code:
            return f"the launcher got {signal.Signals(latest.exit_code - 128).name}"
        if latest.status == "failed":
            return "the job failed on other hosts, while this one waited for a place in it"
        return ""

    def is_called(self, name: str) -> bool:
        """Say whether this is the key of one of the job's records, or the pid of a launcher."""
        for record in self.records:
            if name in (folders.key_of(record.path), str(record.start["pid"])):
                return True
        return False

    def reopened(self) -> "RecordedJob":
        """Return the job as it stands now. Raises SettingError if its records have gone."""
        paths = [record.path for record in self.records]
        if folders.hosts_of(paths[0]) > 1:  # More hosts may have joined.
            paths = [path for path in _paths() if folders.hosts_of(path) > 1]
        own = {record.path for record in self.records}
        for job in open_jobs(paths):
            if any(record.path in own for record in job.records):
                return job
        raise SettingError(f"the record of job {printable(self.latest.job_id)} has been removed")

    def attempts(self) -> list[Attempt]:
        history = History()
        for record in self.records:
            for entry in read_entries(record.path, events):
                history.add(entry)
        return history.attempts

    def events_of(self, record: Record, entries: Iterable[events.Entry]) -> list[events.Entry]:
        """Leave out those of a record's events that another record has too."""
        if record is self.latest:  # Each host has its own copy of what concerns them all.
            return list(entries)
        return [each for each in entries if each["event"] == "notice" and not each["is_job_wide"]]

    def warnings(self) -> list[events.Entry]:
        """Return the notices that are warnings, such as of a hang, ordered by time."""
        found = []
        for record in self.records:
            for entry in self.events_of(record, read_entries(record.path, events)):
                if entry["event"] == "notice" and "warning: " in entry["text"].partition("\n")[0]:
                    found.append(entry)
        return sorted(found, key=lambda entry: entry["time"])

    def samples(self) -> list[Sample]:
        return self._read_by_time(USAGE)

    def wait_samples(self) -> list[WaitSample]:
        return self._read_by_time(WAITS)

    def _read_by_time(self, file: SampleFile[S]) -> list[S]:
        return sorted(each for record in self.records for each in read_entries(record.path, file))

    def known_until(self, samples: Sequence[Sample]) -> float:
        """Return the job's end, or else the present. Hosts' clocks may put a sample after that."""
        times = [self.start["time"], self.latest.ended or time.time()]
        times += [sample.time for sample in samples[-1:]]
        return float(max(times))


def _how_much_it_knows(record: Record) -> tuple[bool, int, bool, float]:
    return record.status == "running", record.attempts, record.status != "lost", record.ended or 0


def all_jobs() -> list[RecordedJob]:
    """Return this user's recorded jobs, the oldest first."""
    return open_jobs(_paths())


def find(name: str | None, also_known: Iterable[str] = ()) -> RecordedJob:
    """Return the latest job with this id, record key or launcher's pid; by default, the latest.

    `also_known` are ids of jobs without a record, which the user may have meant to type.
    """
    jobs = all_jobs()[::-1]
    for job in jobs:
        if name in (None, job.latest.job_id):
            return job
    if name is None:
        raise SettingError(f"no job has been recorded in {folders.root()}", "launch one first")
    for job in jobs:
        if job.is_called(name):
            return job
    hint = did_you_mean(name, [*also_known, *(job.latest.job_id for job in jobs)])
    raise SettingError(
        f"there is no record of a job {printable(name)}",
        printable(hint) or "oarlock ps --all lists the jobs",
    )


def open_jobs(paths: Iterable[str]) -> list[RecordedJob]:
    by_instance: defaultdict[str, list[Record]] = defaultdict(list)
    too_new = 0
    for path in paths:
        try:
            record = open_record(path)
        except events.LaterFormat:
            too_new += 1
            continue
        if record:
            by_instance[record.instance].append(record)
    if too_new:
        print(
            f"oarlock: warning: leaving out {counted(too_new, 'record')} of a later release of "
            "oarlock; upgrade to see those jobs",
            file=sys.stderr,
        )
    return [RecordedJob(records) for records in by_instance.values()]


def _paths() -> list[str]:
    root = folders.root()
    try:
        return folders.list_all(root)
    except OSError as error:
        raise MachineError(
            f"cannot read the job records in {root} ({error.strerror})",
            f"set {folders.VARIABLE} to a folder of your own",
        ) from None
