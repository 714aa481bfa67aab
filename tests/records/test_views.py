"""What the list of jobs and the report show, and what they leave out."""

import json
import re
import sys

import made_up_job
import pytest

from oarlock.launcher import events
from oarlock.launcher.agent.record_entries import Translator
from oarlock.launcher.description import JobDescription
from oarlock.launcher.failure.outcome import Outcome
from oarlock.records.history import Attempt
from oarlock.records.jobs import open_jobs
from oarlock.views import history, logs, report_page, wording
from oarlock.views.report import Report, show_json, show_text


@pytest.mark.parametrize(("job_id", "columns"), [("a1b2c3", 80), ("x" * 255, 100), ("a1b2c3", 140)])
def test_a_terminal_has_room_for_the_key_the_status_and_the_command(monkeypatch, job_id, columns):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.delenv("NO_COLOR", raising=False)
    job = {"job_id": job_id, "record": "5f3a9c01", "status": "stopped", "exit_code": 143}
    job |= {
        "started": 1.0,
        "ended": 9.0,
        "ranks": [],
        "stragglers": [],
        "host": "login-1.cluster.example",
    }
    _, line = history.render([job | {"command": ["python", "train.py"]}]).splitlines()
    assert "5f3a9c01  \x1b[33mstopped (143)\x1b[39m" in line
    assert line.endswith("python train.py")
    assert ("login-1" in line) == (columns == 140)


def test_a_table_of_attempts_says_how_many_it_leaves_out(tmp_path):
    (job,) = open_jobs([made_up_job.write(str(tmp_path), ranks=1)])
    report = Report(job)
    report.attempts = [Attempt(number, 1.0, 2.0) for number in range(101)]
    rows = report.attempt_rows(3)
    assert [row[0] for row in rows] == ["0", "…", "99", "100"]
    assert rows[1][-1] == "98 attempts not shown"


def test_the_report_has_the_latest_warnings(tmp_path, capsys):
    path = made_up_job.write(str(tmp_path), ranks=1)
    texts = [f"on a: warning: wait {number}\n  File <job.py>" for number in range(7)]
    with open(f"{path}/events.jsonl", "a") as file:
        for text in *texts, "note: no warning":
            notice = {"event": "notice", "number": 99, "time": 1.0, "is_job_wide": True}
            print(json.dumps(notice | {"text": text}), file=file)
    report = Report(*open_jobs([path]))
    show_text(report)
    text = capsys.readouterr().out
    assert re.findall(r"warning: wait (\d)\n", text) == list("23456")
    assert "2 earlier warnings not shown" in text
    assert "wait 6</summary><pre>  File &lt;job.py&gt;" in report_page.render(report)
    show_json(report)
    assert [each["text"] for each in json.loads(capsys.readouterr().out)["warnings"]] == texts


def test_an_option_that_spawn_passes_twice_is_shown_once():
    given = [["nprocs", "2"], ["env", "A=..."], ["env", "B=..."], ["nprocs", "2"]]
    assert wording.options(given) == "-n 2 --env A=... --env B=..."


def test_late_news_of_an_earlier_attempt_is_not_taken_for_the_last_ones():
    translator = Translator(JobDescription([], [], "/nowhere", None, None, None))
    changes = [
        events.RankStarted(1, 0, "a", 200),
        events.RankStarted(0, 1, "b", 101),
        events.RankExited(0, 0, -9),
        events.JobEnded(Outcome("id", "stopped", 143, 2, [], None, [], [])),
    ]
    *_, end = (translator.translate(events.Event(1.0, change)) for change in changes)
    assert end["ranks"] == [[0, "a", 200, None]]


def test_logs_of_no_rank_are_only_oarlocks_messages(tmp_path, capsys):
    (job,) = open_jobs([made_up_job.write(str(tmp_path), ranks=1)])
    logs.show(job, ranks=logs.parse_ranks("none"), tail=None, follow=False, timestamps=False)
    out, err = capsys.readouterr()
    assert (out, "restart 2 of 2" in err) == ("", True)
