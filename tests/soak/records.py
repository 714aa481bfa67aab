"""Checks that `ps --all`, `logs`, `report` and `wait` agree with what has happened to a job."""

import contextlib
import io
import json
from typing import NamedTuple

from oarlock import cli
from oarlock.errors import UsageError

# The commands import these on use. Here that happens once, rather than in each trial's process.
from oarlock.views import logs, ps, report_page  # noqa: F401

JOB_ID = "soak"


class Loss(NamedTuple):
    """This is a failure of an attempt, as oarlock must report it."""

    kind: str
    rank: int | None
    exit_code: int = 1

    def check(self, failure):
        assert failure, f"there is no failure, where {self} has happened"
        reported = Loss(failure["kind"], failure["rank"], failure["exit_code"])
        assert reported == self, f"{self} was reported as {reported}: {failure['summary']}"


class Record:
    """Runs the commands in this process, as a new Python for each would cost more than a fault."""

    def __init__(self, trial):
        self._trial = trial

    def command(self, *words, code=0):
        """Run `oarlock WORDS`, and return what it has printed on both streams."""
        output = io.TextIOWrapper(io.BytesIO(), write_through=True)
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            exit_code = cli.main([str(word) for word in words])
        text = output.buffer.getvalue().decode()
        assert exit_code == code, f"{words} gave {exit_code}: {text}"
        return text

    def messages(self):
        """Return what oarlock itself has said of the job."""
        return self.command("logs", "--rank=none", JOB_ID)

    def report(self):
        """Return the report of the job, or None if its record has yet to be written."""
        try:
            return json.loads(self.command("report", "--json", JOB_ID))
        except UsageError as error:
            if "no record of a job" in str(error):
                return None
            raise

    def await_report(self, condition):
        """A thread of the agent writes the record, so that comes a little after the events."""

        def accepted_report():
            report = self.report()
            if report and condition(report):
                return report
            return None

        return self._trial.wait_for(accepted_report, interval=0.1)

    def check_running(self, attempt, pids, line):
        """The job must be in this attempt, with these pids by rank, and have printed the line.

        Returns the record's attempts.
        """

        def is_up_to_date(report):
            attempts = report["attempts"]
            return len(attempts) > attempt and len(attempts[attempt]["ranks"]) >= len(pids)

        report = self.await_report(is_up_to_date)
        assert (report["status"], report["exit_code"]) == ("running", None), report["cause"]
        assert len(report["attempts"]) == attempt + 1, "the record has a further attempt"
        listed = self._listed()
        assert (listed["status"], listed["attempt"]) == ("running", attempt), listed
        for ranks in report["attempts"][attempt]["ranks"], listed["ranks"]:
            assert {rank["rank"]: rank["pid"] for rank in ranks} == pids, (ranks, pids)
        self._trial.wait_for(lambda: line in self.command("logs", JOB_ID), interval=0.1)
        return report["attempts"]

    def check_ended(self, status, exit_code, loss=None):
        """Return the report. `exit_code` is None for a job that is lost."""
        self.command("wait", JOB_ID, code=137 if exit_code is None else exit_code)
        report = self.report()
        for view in report, self._listed():
            seen = view["status"], view["exit_code"]
            assert seen == (status, exit_code), f"recorded as {seen}: {view['cause']}"
        if loss:
            loss.check(report["failure"])
            assert report["failure"]["summary"] in report["cause"]
        if status == "succeeded":
            assert report["failure"] is None
        self.check_opens()
        return report

    def check_opens(self):
        """Show the record in the forms that are meant for people."""
        self.command("logs", "--timestamps", JOB_ID)
        assert JOB_ID in self.command("ps", "--all")
        assert JOB_ID in self.command("report", JOB_ID)
        self.command("report", "--html", "report.html", JOB_ID)

    def _listed(self):
        jobs = json.loads(self.command("ps", "--all", "--json"))["jobs"]
        assert len(jobs) == 1, f"ps lists {[(job['job_id'], job['status']) for job in jobs]}"
        return jobs[0]
