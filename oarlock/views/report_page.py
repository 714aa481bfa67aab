"""Writes a job's report as one web page, for `oarlock report --html`.

The page has no script and loads nothing, so it can be mailed or attached to a ticket. It is built
as a tree of elements, so no text of a job can become markup.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from oarlock import plots
from oarlock.errors import SettingError
from oarlock.plots.markup import add
from oarlock.text import counted, printable
from oarlock.views import wording
from oarlock.views.report import ATTEMPT_HEADERS, Report

_MOST_ATTEMPTS = 100
_MOST_WARNINGS = 10
_RANKS_SHOWN_OPEN = 16  # A longer table of ranks is folded, as is a longer traceback.
_LINES_SHOWN_OPEN = 30
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"

_STYLE = """
:root { color-scheme: light dark; --page: #fff; --panel: #f4f5f7; --text: #1c2026; --dim: #596270;
  --rule: #dde0e5; --running: #1f66c1; --succeeded: #13753c; --failed: #c4262e; --other: #8a5a00 }
@media (prefers-color-scheme: dark) {
  :root { --page: #14171c; --panel: #1e232b; --text: #e6e9ee; --dim: #9aa4b2; --rule: #303742;
    --running: #74b0ff; --succeeded: #5fd08a; --failed: #ff8585; --other: #e6b450 } }
body { max-width: 960px; margin: 0 auto; padding: 24px 16px; background: var(--page);
  color: var(--text); font: 15px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 24px; color: var(--other) }
h1.running { color: var(--running) } h1.succeeded { color: var(--succeeded) }
h1.failed { color: var(--failed) }
h2 { margin: 28px 0 4px; font-size: 17px }
.cause { margin: 4px 0 10px; font-size: 17px; font-weight: 600 }
pre { margin: 8px 0; padding: 10px 12px; border-radius: 6px; background: var(--panel);
  font-size: 13px; white-space: pre-wrap }
dl { display: grid; grid-template-columns: 7em 1fr; gap: 1px 12px; margin: 8px 0; font-size: 14px }
dt, th { color: var(--dim) } dd { margin: 0 } summary { cursor: pointer }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 20px 3px 0; border-bottom: 1px solid var(--rule); text-align: left;
  vertical-align: top; white-space: nowrap; font-weight: normal }
td:last-child { white-space: normal } .wide { overflow-x: auto }
"""


def write(report: Report, path: str) -> None:
    """Write the page to a file, or for "-" to stdout."""
    data = render(report).encode()
    if path == "-":
        sys.stdout.buffer.write(data)
        return
    try:
        # The page holds what the record does, so a new file is as private as that is.
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
    except OSError as error:
        problem = f"cannot write {printable(path)} ({error.strerror})"
        raise SettingError(problem, "give --html a file that you can write to") from None


def render(report: Report) -> str:
    job = report.job
    headline = wording.headline(job)
    page = Element("html", lang="en")
    head = add(page, "head")
    add(head, "meta", charset="utf-8")
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "meta", http_equiv="Content-Security-Policy", content=_POLICY)
    add(head, "title", f"oarlock: {headline}")
    add(head, "style", _STYLE)

    body = add(page, "body")
    add(body, "h1", headline[0].upper() + headline[1:], class_=job.latest.status)
    if job.cause:
        add(body, "p", printable(job.cause), class_="cause")
    _add_detail(body, report.detail)
    _add_facts(body, report.failure_facts() | report.facts())
    if report.warnings:
        add(body, "h2", "Warnings")
    for headline, rest in report.latest_warnings(_MOST_WARNINGS):
        if rest:
            add(_add_fold(body, headline), "pre", rest)
        else:
            add(body, "div", headline)
    body.append(plots.draw(job, report.attempts, report.usage, heading="h2"))
    if report.attempts:
        add(body, "h2", "Attempts")
        _add_table(body, ATTEMPT_HEADERS, report.attempt_rows(_MOST_ATTEMPTS))
    if rows := list(report.rank_rows().values()):
        add(body, "h2", "Ranks")
        parent = body
        if len(rows) > _RANKS_SHOWN_OPEN:
            parent = _add_fold(body, f"Show {counted(len(rows), 'rank')}")
        _add_table(parent, list(rows[0]), [row.values() for row in rows])
    return f"<!DOCTYPE html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _add_detail(body: Element, detail: str) -> None:
    lines = detail.count("\n") + 1
    if lines > _LINES_SHOWN_OPEN:
        add(_add_fold(body, f"Show {lines} lines of detail"), "pre", detail)
    elif detail:
        add(body, "pre", detail)


def _add_fold(parent: Element, label: str) -> Element:
    fold = add(parent, "details")
    add(fold, "summary", label)
    return fold


def _add_facts(parent: Element, facts: dict[str, str]) -> None:
    terms = add(parent, "dl")
    for label, text in facts.items():
        add(terms, "dt", label)
        add(terms, "dd", text)


def _add_table(parent: Element, headers: Sequence[str], rows: Iterable[Iterable[str]]) -> None:
    table = add(add(parent, "div", class_="wide"), "table")
    header_row = add(table, "tr")
    for header in headers:
        add(header_row, "th", header)
    for cells in rows:
        row = add(table, "tr")
        for cell in cells:
            add(row, "td", cell)
