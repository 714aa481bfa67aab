"""The rules of a record's files: what is kept when they are full, and how they open after a crash."""

import errno
import os
import random
from collections import defaultdict
from functools import partial
from pathlib import Path

import made_up_job
import pytest
from harness import ROOT

from oarlock.records import events, folders, journal, output
from oarlock.records.jobs import open_jobs
from oarlock.records.output import Backlog, Position
from oarlock.records.record import read_entries
from oarlock.records.samples import USAGE, Sample, merge
from oarlock.records.transcript import Cut, Lines, Transcript
from oarlock.records.writer import Batch, RecordWriter


@pytest.fixture
def record(tmp_path):
    """Return the path of a small record of a failed job."""
    return made_up_job.write(str(tmp_path), ranks=2)


def event(kind, number=0):
    return {"event": kind, "number": number, "time": 1.0}


def random_lines(dice, rank, count):
    lengths = [dice.choice([0, 5, 80, 80, 3000]) for _ in range(count)]
    return b"".join(b"%d %x %s\n" % (rank, dice.getrandbits(32), b"." * n) for n in lengths)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.heavy_after(4)
def test_cut_output_is_bounded_true_and_has_each_ranks_start_and_end(tmp_path, seed):
    dice = random.Random(seed)
    limit = dice.choice([200_000, 600_000])
    weights = [1000, 1, *dice.choices([1, 30, 1000], k=dice.randrange(4))]
    path = str(tmp_path / "record")
    writer, backlog = RecordWriter(path, 1), Backlog(dice.choice([limit // 2, limit]))
    printed = defaultdict(bytes)
    for is_last in [False] * 15 + [True]:
        for _ in range(dice.choice([1, 20, 200])):
            (rank,) = dice.choices(range(len(weights)), weights)
            data = random_lines(dice, rank, dice.choice([1, 1, 9]))
            printed[rank] += data
            backlog.add(0.0, rank, data)
            assert backlog.size <= backlog.limit
        if is_last or dice.random() < 0.7:
            writer.write(Batch([event("x")], [], backlog.take(), backlog.printed, limit))
            assert os.path.getsize(f"{path}/{output.FILE_NAME}") <= limit
    kept, accounted = defaultdict(bytes), defaultdict(int)
    for chunk, bytes_cut in Position().advance(read_entries(path, output)):
        assert printed[chunk.rank][chunk.offset : chunk.end] == chunk.data
        kept[chunk.rank] += chunk.data
        accounted[chunk.rank] += bytes_cut + len(chunk.data)
    for rank, text in printed.items():
        lines = text.splitlines(keepends=True)
        assert accounted[rank] == len(text)
        assert kept[rank].startswith(lines[0])
        assert kept[rank].endswith(lines[-1])
        assert set(kept[rank].splitlines(keepends=True)) <= set(lines)
        if len(text) < limit / 50:  # A quiet rank loses nothing to a loud one.
            assert kept[rank] == text


def test_many_short_chunks_stay_within_the_limit_too(tmp_path):
    writer, backlog = RecordWriter(str(tmp_path), 1), Backlog(1 << 20)
    for _ in range(30):
        for _ in range(200):
            backlog.add(0.0, 0, b"\n")
        writer.write(Batch([event("x")], [], backlog.take(), backlog.printed, 20_000))
        assert os.path.getsize(tmp_path / output.FILE_NAME) <= 20_000
    chunks = list(read_entries(str(tmp_path), output))
    assert (chunks[0].offset, chunks[-1].end) == (0, 6000)


def test_merged_samples_keep_peaks_means_and_the_latest(tmp_path):
    file = journal.Journal(str(tmp_path), USAGE, 100_000)
    for step in range(1, 3001):
        memory = 100 + 900 * (step == 777)
        samples = [Sample(10.0 * step, rank, 10.0, 50.0 * rank, memory, 0) for rank in range(4)]
        file.append(samples, USAGE.shorten)
    assert os.path.getsize(tmp_path / USAGE.FILE_NAME) <= 100_000
    kept = list(read_entries(str(tmp_path), USAGE))
    assert kept[-4:] == samples
    for rank in range(4):
        own = [sample for sample in kept if sample.rank == rank]
        whole = merge(own)
        assert (whole.seconds, whole.memory_bytes) == (30_000, 1000)
        assert whole.cpu_percent == pytest.approx(50 * rank)
        assert max(sample.seconds for sample in own) < 30_000 / 50  # No period is left bare.


def test_endless_restarts_keep_the_first_and_the_latest_events(tmp_path):
    file = journal.Journal(str(tmp_path), events, 10_000)
    for number in range(1000):
        file.append([event("x", number)], events.shorten)
    numbers = [entry["number"] for entry in read_entries(str(tmp_path), events)]
    assert os.path.getsize(tmp_path / events.FILE_NAME) <= 10_000
    assert numbers[:20] + numbers[-20:] == [*range(20), *range(980, 1000)]


@pytest.mark.parametrize("filler", [b"", b"\0" * 300], ids=["cut short", "filled with zeros"])
def test_a_record_opens_up_to_wherever_it_ends(record, filler):
    dice = random.Random(1)
    chunks = [output.Chunk(float(number), 0, 2 * number, b"a\n") for number in range(50)]
    journal.Journal(record, output, 1 << 20).append(chunks, None)
    whole = {path: path.read_bytes() for path in Path(record).iterdir()}
    for _ in range(40):
        for path, data in whole.items():
            first_line = data.index(b"\n") + 1 if path.name == events.FILE_NAME else 0
            path.write_bytes(data[: dice.randrange(first_line, min(len(data), 4000))] + filler)
            os.utime(path, (0, 0))
        (job,) = open_jobs([record])
        lines = Path(record, events.FILE_NAME).read_bytes().count(b"\n")
        assert job.latest.status == "lost"
        assert len(list(read_entries(record, events))) == lines
        assert len(job.attempts()) == job.latest.attempts
        texts = [item.data for item in Transcript().read_on(job) if isinstance(item, Lines)]
        assert set(texts[:-1]) <= {b"a\n"}
        assert all(sample.rank in (0, 1) for sample in job.samples())


def test_a_row_may_have_fields_that_a_later_release_has_added(tmp_path):
    sample = Sample(1.0, 0, 1.0, 50.0, 100, 0)
    (tmp_path / USAGE.FILE_NAME).write_bytes(USAGE.encode((*sample, "more")) + USAGE.encode(sample))
    assert list(read_entries(str(tmp_path), USAGE)) == [sample, sample]


def test_events_are_written_with_the_keys_of_the_stored_sample(record):
    """The launcher's own events may change, but a record's must not change with them."""

    def keys_by_event(paths):
        entries = [entry for path in paths for entry in read_entries(path, events)]
        return {entry["event"]: entry.keys() for entry in entries}

    stored = keys_by_event(ROOT.glob(f"tests/data/records-{events.FORMAT}/jobs/*"))
    written = keys_by_event([record])
    assert len(written) == 6
    assert written == {event: stored[event] for event in written}


def test_a_write_that_stopped_halfway_is_repaired_by_the_next(tmp_path, monkeypatch):
    file = journal.Journal(str(tmp_path), events, 10_000)
    file.append([event("first")], None)
    with open(tmp_path / events.FILE_NAME, "ab") as raw:
        raw.write(b'{"event":"sec')
    file.append([event("third")], None)
    assert [entry["event"] for entry in read_entries(str(tmp_path), events)] == ["first", "third"]


def test_a_failed_cut_loses_nothing_and_leaves_no_draft(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "full")

    file = journal.Journal(str(tmp_path), events, 100)
    file.append([event("first")], events.shorten)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        file.append([event("x")] * 20, events.shorten)
    assert os.listdir(tmp_path) == [events.FILE_NAME]
    assert list(read_entries(str(tmp_path), events)) == [event("first")]


def test_a_follower_sees_each_line_once_although_the_file_is_cut_under_it(record):
    (job,) = open_jobs([record])
    file, backlog, transcript = (
        journal.Journal(record, output, 5000),
        Backlog(1 << 20),
        Transcript(),
    )
    dice = random.Random(2)
    seen, cut = [], 0
    for number in range(2000):
        backlog.add(float(number), 0, b"%04d\n" % number)
        spans = {0: range(backlog.printed[0])}
        file.append(backlog.take(), partial(output.shorten, spans=spans))
        if dice.random() < 0.01 or number == 1999:
            for item in transcript.read_on(job):
                if isinstance(item, Lines):
                    seen += map(int, item.data.split())
                elif isinstance(item, Cut):
                    cut += item.size
    assert seen == sorted(set(seen))
    assert (seen[-1], 5 * len(seen) + cut) == (1999, 10_000)


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"OARLOCK_STATE_DIR": "/a", "XDG_STATE_HOME": "/b"}, "/a/jobs"),
        ({"OARLOCK_STATE_DIR": "~/a"}, "/home/u/a/jobs"),
        ({"OARLOCK_STATE_DIR": "", "XDG_STATE_HOME": "/b"}, "/b/oarlock/jobs"),
        ({"XDG_STATE_HOME": "relative"}, "/home/u/.local/state/oarlock/jobs"),
        ({}, "/home/u/.local/state/oarlock/jobs"),
    ],
)
def test_where_records_lie(environ, expected):
    assert folders.root(environ | {"HOME": "/home/u"}) == expected
