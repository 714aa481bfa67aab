"""How a Job shows itself: as text at a prompt, and as HTML in a notebook."""

import contextlib
import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Row(NamedTuple):
    """The fields' names are the columns' headings."""

    rank: str
    pid: str
    state: str
    result: str


class Table(NamedTuple):
    title: str
    rows: Sequence[tuple[str, ...]]
    headings: tuple[str, ...] = Row._fields


def as_text(table: Table) -> str:
    rows = [table.headings, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([table.title, *lines])


def as_html(table: Table, record: str | None) -> str:
    """Below the table come the plots of the record in this folder, if the job has one."""
    body = _html_row("th", table.headings) + "".join(_html_row("td", row) for row in table.rows)
    text = f"<table><caption>{html.escape(table.title)}</caption>{body}</table>"
    if record:
        text += _plots(record)
    # Jupyter would take text between dollar signs for a formula.
    return f"<div class='tex2jax_ignore mathjax_ignore'>{text}</div>"


def _plots(record: str) -> str:
    # Only a notebook needs these, and every spawn() would wait for their import.
    from xml.etree.ElementTree import tostring

    from oarlock import plots
    from oarlock.records.jobs import open_jobs

    text = ""
    with contextlib.suppress(OSError):
        for job in open_jobs([record]):
            samples = job.samples()
            end = job.known_until(samples)
            usage = plots.Usage(samples, job.start["time"], end, job.wait_samples())
            text += tostring(plots.draw(job, job.attempts(), usage, "h4"), "unicode", "html")
    return text


def _html_row(tag: str, cells: Iterable[str]) -> str:
    parts = [f"<{tag} style='text-align:left'>{html.escape(cell)}</{tag}>" for cell in cells]
    return f"<tr>{''.join(parts)}</tr>"
