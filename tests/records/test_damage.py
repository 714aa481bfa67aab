"""Records that an editor, a bad disk or a file server has changed under their readers."""

import errno
import json
import os
import random
import shutil
from pathlib import Path

import pytest
from harness import ROOT

from oarlock.errors import MachineError
from oarlock.launcher.jobs import registry
from oarlock.launcher.jobs.listing import Lister
from oarlock.records import folders, jobs, output
from oarlock.records.transcript import Transcript
from oarlock.views import history, logs, report_page
from oarlock.views.report import Report, show_json, show_text

MISSING = object()
WRONG_VALUES = [MISSING, None, "text", "", -1, 1e300, [], [[]], {}]


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Return the folder of a failed job's record, beside which lies that of a job "killed"."""
    shutil.copytree(ROOT / "tests/data/records-1", tmp_path / "state")
    monkeypatch.setenv(folders.VARIABLE, str(tmp_path / "state"))
    monkeypatch.setattr(registry, "running", lambda **options: {})
    return Path(folders.list_all(folders.root())[0])


def show_everything():
    assert "killed" in history.render(Lister().all())
    for job in jobs.all_jobs():
        report = Report(job)
        assert "<h1" in report_page.render(report)
        show_text(report)
        show_json(report)
        logs.show(job, ranks=None, tail=None, follow=False, timestamps=True)


def places_in(value):
    """Yield each object or list inside a value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


@pytest.mark.parametrize("rounds", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_an_edited_event_breaks_no_command(record, rounds):
    dice = random.Random(rounds)
    lines = (record / "events.jsonl").read_text().splitlines()
    for _ in range(rounds):
        entries = list(map(json.loads, lines))
        holder, key = dice.choice(list(places_in(entries)))
        holder[key] = dice.choice(WRONG_VALUES)
        if holder[key] is MISSING:
            del holder[key]
        (record / "events.jsonl").write_text("".join(json.dumps(each) + "\n" for each in entries))
        show_everything()


@pytest.mark.parametrize("rounds", [6, pytest.param(100, marks=pytest.mark.slow)])
def test_changed_bytes_break_no_command(record, rounds, capsysbinary):
    dice = random.Random(rounds)
    whole = {path: path.read_bytes() for path in sorted(record.glob("*.msgpack"))}
    for _ in range(rounds):
        for path, data in whole.items():
            changed = bytearray(data)
            changed[dice.randrange(100)] = dice.choice([0, 0x7F, 0xFF, dice.randrange(256)])
            path.write_bytes(changed)
        show_everything()


@pytest.mark.parametrize("last_line", ['{"event":"en', "\0" * 99, "[" * 99_999], ids=len)
def test_a_record_is_read_up_to_a_damaged_line(record, last_line):
    path = record / "events.jsonl"
    path.write_text(path.read_text().rstrip().rpartition("\n")[0] + "\n" + last_line)
    assert len(jobs.all_jobs()[0].attempts()) == 2
    show_everything()


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_something_else_in_a_files_place_holds_up_no_command(record, make):
    (record / "usage.msgpack").unlink()
    make(record / "usage.msgpack")
    with pytest.raises(MachineError, match=r"cannot read .*usage\.msgpack"):
        Report(jobs.all_jobs()[0])
    (record / "events.jsonl").unlink()
    make(record / "events.jsonl")
    assert [job.latest.job_id for job in jobs.all_jobs()] == ["killed", "slow", "recovered"]


def test_logs_go_on_when_nfs_takes_a_rewritten_file_away(record, monkeypatch):
    job = jobs.all_jobs()[0]
    expected = list(Transcript().read_on(job))
    decode = output.decode

    def fail_halfway(file):
        monkeypatch.setattr(output, "decode", decode)
        yield next(decode(file))
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(output, "decode", fail_halfway)
    assert list(Transcript().read_on(job)) == expected
    assert output.decode is decode
