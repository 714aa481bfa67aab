"""The launcher's own stdout and stderr: tagged lines, and on a terminal the unfinished ones."""

import errno
import os
import re
from collections.abc import Callable

from oarlock.env.rank_id import RankId
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.base.loop import Callback, Loop
from oarlock.launcher.output.lines import Block
from oarlock.launcher.output.writer import Writer

UNTAGGED = -1  # in place of a rank, for lines that another agent has tagged

_REDRAW_EVERY = 0.03
_RANK_COLOURS = (36, 32, 33, 35, 34)
# Escape sequences other than colours, and control characters: they could move the cursor.
_MOVES = r"\x1b\[[0-9;?]*[A-Za-ln-z]|\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0a-\x1a\x1c-\x1f]"


class Outlet:
    """One destination. On a terminal, unfinished lines are redrawn below the finished ones."""

    def __init__(self, loop: Loop, descriptor: int, writer: Writer, host: str) -> None:
        self._host = f"{host} " if host else ""
        self.writer = writer
        self.is_terminal = os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
        self.colour = self.is_terminal and not os.environ.get("NO_COLOR")
        self._loop = loop
        self._descriptor = descriptor
        self._unfinished: dict[tuple[int, int], bytes] = {}
        self._drawn = 0
        self._redraw_due = False
        self._frozen = False

    def write(self, data: bytes) -> None:
        self.writer.write(self._descriptor, self._erase() + data)
        self._redraw_soon()

    def write_lines(self, rank: int, block: Block) -> None:
        if lines := block.terminal if self.is_terminal else block.file:
            tag = self._tag(rank)
            self.write(tag + lines.replace(b"\n", b"\n" + tag)[: -len(tag)] if tag else lines)

    def show_unfinished(self, rank: int, stream: int, text: bytes) -> None:
        if text.strip():
            self._unfinished[rank, stream] = text
        elif not self._unfinished.pop((rank, stream), None):
            return
        self._redraw_soon()

    def freeze(self, frozen: bool) -> None:
        """Stop drawing while a shell or a debugger has the terminal."""
        self._frozen = frozen
        self.write(b"")

    def _tag(self, rank: int) -> bytes:
        if rank == UNTAGGED:
            return b""
        tag = f"{self._host}[{RankId.from_number(rank).tag}]".encode(errors="replace")
        if self.colour:
            return b"\x1b[%dm%s\x1b[39m " % (_RANK_COLOURS[rank % len(_RANK_COLOURS)], tag)
        return tag + b" "

    def _erase(self) -> bytes:
        drawn, self._drawn = self._drawn, 0
        return b"\r" + b"\x1b[A" * (drawn - 1) + b"\x1b[J" if drawn else b""

    def _redraw_soon(self) -> None:
        if (self._unfinished or self._drawn) and not self._redraw_due:
            self._redraw_due = True
            self._loop.after(_REDRAW_EVERY, self._redraw)

    def _redraw(self) -> None:
        if self.writer.full:
            self.writer.when_idle(self._redraw)
            return
        self._redraw_due = False
        try:
            room = max(1, (os.get_terminal_size(self._descriptor).lines or 24) - 2)
        except OSError:  # it has hung up
            return
        shown = [] if self._frozen else sorted(self._unfinished.items())[:room]
        rows = [
            self._tag(rank) + re.sub(_MOVES, "", text.decode(errors="ignore")).encode() + b"\x1b[0m"
            for (rank, _), text in shown
        ]
        erase = self._erase()
        self._drawn = len(rows)
        # Without wrapping each row takes one line, so we know how many to erase.
        drawing = b"\x1b[?7l" + b"\n".join(rows) + b"\x1b[?7h" if rows else b""
        self.writer.write(self._descriptor, erase + drawing)


class Console:
    def __init__(self, loop: Loop, on_closed: Callback, host: str = "") -> None:
        """With a host's name, which is for a job of several, every line says where it is from."""
        self._speaker = f"{host} oarlock:".lstrip()
        self.lost_output = False
        self._on_closed = on_closed
        out = Outlet(loop, STDOUT, Writer(loop, self._on_error), host)
        # One queue for one destination keeps the order, and keeps long lines whole.
        shared = os.path.sameopenfile(STDOUT, STDERR)
        err = out if shared else Outlet(loop, STDERR, Writer(loop, self._on_error), host)
        self.outlets = {STDOUT: out, STDERR: err}

    def say(self, message: str) -> None:
        """A message of oarlock's own."""
        self.show(lambda paint: f"{paint(self._speaker, '1')} {message}")

    def show(self, compose: Callable[[Callable[[str, str], str]], str]) -> None:
        """`compose` is given a function that paints text in an ANSI style, where that is wanted."""
        outlet = self.outlets[STDERR]
        text = compose(lambda text, style: f"\x1b[{style}m{text}\x1b[0m" if outlet.colour else text)
        outlet.write(text.encode(errors="backslashreplace") + b"\n")

    def freeze(self, frozen: bool) -> None:
        for outlet in self.outlets.values():
            outlet.freeze(frozen)

    def _on_error(self, descriptor: int, error: OSError) -> None:
        if error.errno in (errno.EPIPE, errno.ECONNRESET):
            self._on_closed()
        elif descriptor == STDOUT:
            self.lost_output = not self.outlets[STDOUT].is_terminal  # a terminal may just hang up
            self.say(f"cannot write to stdout ({error.strerror}); the job goes on without it")
