"""The console of a job that was started in a notebook.

Each of a rank's streams is a pseudo-terminal, so that progress bars draw themselves. The kernel is
sent the finished lines and the unfinished rows as messages, and decides how to show them.
"""

import os
from collections.abc import Callable
from functools import partial

from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output import messages
from oarlock.launcher.output.console import UNTAGGED, Console, Outlet
from oarlock.launcher.output.lines import Block, Unfinished
from oarlock.launcher.output.writer import Writer

_SIZE = os.terminal_size((100, 50))  # So many columns fit a cell of the usual width.
_REDRAW_INTERVAL = 0.1  # seconds


class NotebookOutlet(Outlet):
    """Stands for stdout or stderr. Messages about either go to stdout, which keeps their order."""

    def __init__(self, loop: Loop, descriptor: int, writer: Writer, sender: str) -> None:
        super().__init__(loop, descriptor, writer, host="")
        self.gives_ptys = True
        self._sender = sender
        self._changed: dict[int, Callable[[], Unfinished]] = {}  # All three are by rank.
        self._sent_rows: dict[int, list[bytes]] = {}
        self._has_printed: set[int] = set()  # since the last redraw

    def send(self, message: messages.Message) -> None:
        self.writer.write(STDOUT, messages.as_lines(self._sender, message))

    def write_lines(self, rank: int, block: Block) -> None:
        if rank == UNTAGGED:
            self.write(block.file)
        elif block.terminal or block.taken_back:
            self._has_printed.add(rank)
            taken_back = list(block.taken_back)
            self.send(messages.Printed(rank, self._descriptor, block.terminal, taken_back))

    def show_unfinished(self, rank: int, stream: int, source: Callable[[], Unfinished]) -> None:
        if rank != UNTAGGED:
            if not self._changed:
                self._loop.after(_REDRAW_INTERVAL, self._redraw)
            self._changed[rank] = source

    def size_for(self, rank: int) -> os.terminal_size:
        return _SIZE

    def _redraw(self) -> None:
        if self.writer.full:
            self.writer.when_idle(self._redraw)
            return
        changed, self._changed = self._changed, {}
        for rank, source in changed.items():
            unfinished = source()
            rows = list(unfinished.rows)
            sent = self._sent_rows.get(rank, [])
            is_new_row = len(rows) == 1 and not sent and not unfinished.hides_cursor
            if is_new_row and rank in self._has_printed:
                # Most likely this is a line like those before it, and its newline is on the way.
                self.show_unfinished(rank, self._descriptor, source)
            elif rows != sent:
                self._sent_rows[rank] = rows
                self.send(messages.Drawn(rank, self._descriptor, rows))
        self._has_printed.clear()


class NotebookConsole(Console):
    def send(self, message: messages.Message) -> None:
        self._stdout.send(message)

    def _open_outlets(self, new_writer: Callable[[], Writer], host: str) -> dict[int, Outlet]:
        new_outlet = partial(
            NotebookOutlet, self._loop, writer=new_writer(), sender=os.urandom(4).hex()
        )
        self._stdout = new_outlet(STDOUT)
        return {STDOUT: self._stdout, STDERR: new_outlet(STDERR)}
