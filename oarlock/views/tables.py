"""Gives all tables one style. Their text comes from users and ranks, so none of it is markup."""

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from oarlock.text import printable

Cell = str | Text


def console() -> Console:
    """Return a console that prints to stdout, and takes all text literally."""
    width = None
    if not sys.stdout.isatty():
        width = 100_000  # Nothing is folded in a pipe, so that grep finds whole values.
    return Console(markup=False, emoji=False, highlight=False, width=width)


class _Trimmed:
    """Draws a table without the spaces that would fill each of its lines up to the longest."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for segments in console.render_lines(self._table, options.update(height=None), pad=False):
            line = Text.assemble(*((each.text, each.style or "") for each in segments))
            line.rstrip()
            yield line


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> _Trimmed:
    """Build a table. A cell that is a string has its control characters escaped."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        result.add_column(Text(header), overflow="fold")
    for row in rows:
        result.add_row(*map(_as_text, row))
    return _Trimmed(result)


def memory(count: int | None) -> str:
    if not count:
        return ""
    if count >= 10**9:
        return decimal(count, precision=1)
    return decimal(count, precision=0)


def _as_text(cell: Cell) -> Text:
    if isinstance(cell, str):
        return Text(printable(cell))
    return cell
