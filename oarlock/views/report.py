"""Prints all that is known of a recorded job, as text or as JSON, for `oarlock report`."""

import json
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from oarlock.env.rank_id import RankId, name_ranks
from oarlock.launcher.failure import report as failure_report
from oarlock.launcher.failure.outcome import Failure
from oarlock.plots.series import Usage
from oarlock.records.events import FORMAT
from oarlock.records.history import Attempt, RankRun
from oarlock.records.jobs import RecordedJob
from oarlock.text import counted, duration, percent, printable, share
from oarlock.views import wording
from oarlock.views.tables import console, memory, table

_MOST_HOSTS = 8  # These bound what the text shows. The JSON has everything.
_MOST_ATTEMPTS = 20
_MOST_RANKS = 16
_MOST_WARNINGS = 5
_STYLES = {"succeeded": "bold green", "failed": "bold red", "running": "bold"}


class Report:
    """Reads a job's records once, for any of the report's forms."""

    def __init__(self, job: RecordedJob) -> None:
        self.job = job
        self.attempts = job.attempts()
        self.warnings = job.warnings()
        self.samples = job.samples()
        self.end = job.known_until(self.samples)
        self.usage = Usage(self.samples, job.start["time"], self.end, job.wait_samples())

    @property
    def hosts(self) -> list[str]:
        names = [host for attempt in self.attempts for host in attempt.hosts]
        return list(dict.fromkeys(names)) or [self.job.start["host"]]

    @property
    def detail(self) -> str:
        """This is the traceback, the stacks or the last lines that explain a failure."""
        if not self.job.latest.failure:
            return ""
        return _printable_lines(self.job.latest.failure["detail"])

    def latest_warnings(self, most: int) -> list[tuple[str, str]]:
        """Return each warning's time with its first line, and its other lines, such as a stack."""
        shown = []
        if len(self.warnings) > most:
            shown.append((f"{counted(len(self.warnings) - most, 'earlier warning')} not shown", ""))
        for warning in self.warnings[-most:]:
            first, _, rest = _printable_lines(warning["text"]).partition("\n")
            shown.append((f"{wording.local_time(warning['time'])}  {first}", rest))
        return shown

    def failure_facts(self) -> dict[str, str]:
        latest = self.job.latest
        if not latest.failure:
            return {}
        known = {name: value for name, value in latest.failure.items() if name in _FAILURE_FIELDS}
        facts = failure_report.facts(Failure(**known), self.job.key)
        return {label: printable(text) for label, text in facts.items()}

    def facts(self) -> dict[str, str]:
        start, latest = self.job.start, self.job.latest
        hosts = ", ".join(self.hosts[:_MOST_HOSTS])
        if len(self.hosts) > _MOST_HOSTS:
            hosts += f" and {len(self.hosts) - _MOST_HOSTS} more"
        facts = {
            "command": wording.full_command(start["command"]),
            "options": wording.options(start["options"]),
            "folder": printable(start["folder"] or ""),
            "hosts": printable(hosts),
            "started": wording.local_time(start["time"], with_zone=True),
        }
        took = duration(self.end - start["time"])
        if latest.status == "running":
            facts["running for"] = took
        elif latest.status == "lost":
            facts["last seen"] = f"{wording.local_time(self.end, with_zone=True)}, after {took}"
        else:
            facts["ended"] = f"{wording.local_time(self.end, with_zone=True)}, after {took}"
        if self.attempts and len(self.attempts[-1].ranks) < self.attempts[-1].size:
            last = self.attempts[-1]
            facts["ranks"] = f"{len(last.ranks)} of {last.size} are in the record"
        if times := [each.recovery["seconds"] for each in self.attempts if each.recovery]:
            facts["recoveries"] = f"{len(times)}, which took {duration(sum(times))}"
        if latest.stragglers:
            facts["stragglers"] = f"{name_ranks(latest.stragglers)} kept the others waiting"
        facts["record"] = self.job.key
        return {label: text for label, text in facts.items() if text}

    def attempt_rows(self, most: int) -> list[list[str]]:
        """Describe the first attempt and the latest ones, under ATTEMPT_HEADERS."""
        shown = self.attempts
        if len(shown) > most:
            shown = [shown[0], *shown[1 - most :]]
        rows = []
        expected = 0
        for attempt in shown:
            if left_out := attempt.attempt - expected:
                rows.append(["…", "", "", "", f"{counted(left_out, 'attempt')} not shown"])
            expected = attempt.attempt + 1
            started = wording.local_time(attempt.started)
            took = duration((attempt.ended or self.end) - attempt.started)
            result = printable(self._result_of(attempt))
            rows.append([str(attempt.attempt), started, took, str(attempt.size), result])
        return rows

    def rank_rows(self) -> dict[int, dict[str, str]]:
        """Describe each rank of the last attempt, by the headers of the columns that have text."""
        if not self.attempts:
            return {}
        runs = self.attempts[-1].ranks
        rows = {rank: self._rank_row(runs[rank]) for rank in sorted(runs)}
        used = {header for row in rows.values() for header in row if row[header]}
        if len(self.hosts) == 1:
            used.discard("host")
        return {
            rank: {header: text for header, text in row.items() if header in used}
            for rank, row in rows.items()
        }

    def _rank_row(self, run: RankRun) -> dict[str, str]:
        summary = self.usage.summaries.get(run.rank)
        exit_code = ""
        if run.returncode is not None:
            exit_code = str(run.returncode)
        return {
            "rank": RankId.from_number(run.rank).tag,
            "host": printable(run.host),
            "pid": str(run.pid),
            "exit code": exit_code,
            "mean cpu": percent(summary and summary.mean_cpu_percent),
            "waits": share(summary and summary.wait_share),
            "peak memory": memory(summary and summary.peak_memory_bytes),
            "peak gpu memory": memory(summary and summary.peak_gpu_memory_bytes),
        }

    def _result_of(self, attempt: Attempt) -> str:
        parts = []
        if attempt.recovery:
            step, seconds = attempt.recovery["step"], attempt.recovery["seconds"]
            parts.append(f"went on from step {step} after {duration(seconds)}")
        if attempt.failure:
            parts.append(attempt.failure["summary"])
        else:
            parts.append(attempt.regroup or self.job.latest.status)
        if attempt.kept:
            parts.append(f"{name_ranks(attempt.kept)} survived")
        elif attempt.fallback:
            parts.append(f"all ranks restarted, as {attempt.fallback}")
        return "; ".join(parts)


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().splitlines()))


ATTEMPT_HEADERS = ["attempt", "started", "took", "ranks", "result"]
_FAILURE_FIELDS = Failure.__dataclass_fields__.keys()


def show_text(report: Report) -> None:
    out = console()
    for part in _text_parts(report):
        out.print(part, soft_wrap=isinstance(part, Text))


def _text_parts(report: Report) -> Iterator[RenderableType]:
    job = report.job
    yield Text(wording.headline(job), _STYLES.get(job.latest.status, "bold yellow"))
    if job.cause:
        yield Text(printable(job.cause), "bold")
    yield from _aligned(report.failure_facts())
    if report.detail:
        yield Text(f"\n{report.detail}")
    if warnings := report.latest_warnings(_MOST_WARNINGS):
        yield Text()
        for headline, _ in warnings:
            yield Text(headline, "yellow")
        if any(rest for _, rest in warnings):
            yield Text(f"oarlock logs {job.key} --rank none has them in full", "dim")
    yield Text()
    yield from _aligned(report.facts())
    if len(report.attempts) > 1:
        yield Text()
        yield table(ATTEMPT_HEADERS, report.attempt_rows(_MOST_ATTEMPTS))
    rows = report.rank_rows()
    if rows:
        shown = [rows[rank] for rank in _ranks_to_show(report, list(rows))]
        yield Text()
        yield table(list(shown[0]), [list(row.values()) for row in shown])
        if len(shown) < len(rows):
            yield Text(f"--json and --html have {counted(len(rows) - len(shown), 'more rank')}")
    if findings := report.usage.findings():
        yield Text("\n" + "\n".join(findings))


def _aligned(facts: dict[str, str]) -> Iterator[Text]:
    width = max(map(len, facts), default=0)
    for label, text in facts.items():
        yield Text.assemble((f"  {label:{width}}  ", "dim"), text)


def _ranks_to_show(report: Report, ranks: list[int]) -> list[int]:
    """Choose the culprit, the ranks that differ from the rest, and then the lowest."""
    wanted = [rank for metric in report.usage.metrics for rank in metric.outliers]
    if failure := report.job.latest.failure:
        wanted.insert(0, failure["rank"])
    chosen = dict.fromkeys(rank for rank in [*wanted, *ranks] if rank in ranks)
    return sorted(list(chosen)[:_MOST_RANKS])


def show_json(report: Report) -> None:
    job, start, latest = report.job, report.job.start, report.job.latest
    fields: dict[str, Any] = {
        "format": FORMAT,
        "job_id": latest.job_id,
        "record": job.key,
        "status": latest.status,
        "exit_code": latest.exit_code,
        "cause": job.cause,
        "failure": latest.failure,
        "command": start["command"],
        "options": start["options"],
        "folder": start["folder"],
        "host": start["host"],
        "pid": start["pid"],
        "hosts": report.hosts,
        "started": start["time"],
        "ended": latest.ended,
        "attempts": [_attempt_as_json(attempt) for attempt in report.attempts],
        "warnings": [{"time": each["time"], "text": each["text"]} for each in report.warnings],
        "stragglers": latest.stragglers,
        "usage": _usage_as_json(report),
    }
    print(json.dumps(fields))


def _attempt_as_json(attempt: Attempt) -> dict[str, Any]:
    return vars(attempt) | {"ranks": [vars(attempt.ranks[rank]) for rank in sorted(attempt.ranks)]}


def _usage_as_json(report: Report) -> list[dict[str, Any]]:
    by_rank: dict[int, dict[str, Any]] = {}
    for rank, summary in sorted(report.usage.summaries.items()):
        by_rank[rank] = {"rank": rank, **summary._asdict(), "samples": []}
    for sample in report.samples:
        fields = sample._asdict()
        by_rank[fields.pop("rank")]["samples"].append(fields)
    return list(by_rank.values())
