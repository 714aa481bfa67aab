"""The launcher's own stdout and stderr, where the ranks' lines appear behind a tag such as [0]."""

import errno
import os
import re
from collections.abc import Callable

from oarlock.env.rank_id import RankId
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.base.loop import Callback, Loop
from oarlock.launcher.output.lines import Block
from oarlock.launcher.output.writer import Writer

UNTAGGED = -1  # This stands in for the rank of lines that another agent has tagged already.

# A function of this type takes text and an ANSI style such as "1;31", and returns the styled text.
Paint = Callable[[str, str], str]

_REDRAW_INTERVAL = 0.03  # seconds
_USUAL_HEIGHT = 24  # rows, for a terminal that does not know its size
_SPARE_ROWS = 2  # which unfinished lines leave free

_BOLD = "1"
_RANK_COLOURS = (36, 32, 33, 35, 34)
_CURSOR_UP = b"\x1b[A"
_ERASE_BELOW = b"\x1b[J"
_RESET_STYLE = b"\x1b[0m"
_WRAPPING_OFF = b"\x1b[?7l"
_WRAPPING_ON = b"\x1b[?7h"
# This matches whatever could move the cursor: control characters, and escapes other than colours.
_CURSOR_MOVES = r"\x1b\[[0-9;?]*[A-Za-ln-z]|\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0a-\x1a\x1c-\x1f]"


class Outlet:
    """The launcher's stdout or its stderr, or both if they lead to the same place.

    A terminal also shows each rank's unfinished line, such as a progress bar or a prompt. Those
    are drawn below the finished lines, erased before each write, and drawn again a moment later.
    """

    def __init__(self, loop: Loop, descriptor: int, writer: Writer, host: str) -> None:
        self.writer = writer
        self.is_terminal = os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
        self.colour = self.is_terminal and not os.environ.get("NO_COLOR")
        self._loop = loop
        self._descriptor = descriptor
        self._host = host
        self._unfinished: dict[tuple[int, int], bytes] = {}  # by rank and stream
        self._rows_drawn = 0
        self._redraw_is_scheduled = False
        self._is_frozen = False

    def write(self, data: bytes) -> None:
        """Write bytes as they are, above any unfinished lines."""
        self.writer.write(self._descriptor, self._erase_rows() + data)
        self._schedule_redraw()

    def write_lines(self, rank: int, block: Block) -> None:
        """Write a rank's whole lines, each behind its tag."""
        lines = block.file
        if self.is_terminal:
            lines = block.terminal
        if not lines:
            return
        tag = self._tag(rank)
        if tag:
            # One replacement tags a whole block quickly, but leaves a tag after the last newline.
            lines = tag + lines.replace(b"\n", b"\n" + tag)[: -len(tag)]
        self.write(lines)

    def show_unfinished(self, rank: int, stream: int, text: bytes) -> None:
        """Show this as the unfinished line of a rank's stream. Blank text removes the line."""
        key = rank, stream
        if text.strip():
            self._unfinished[key] = text
            self._schedule_redraw()
        elif key in self._unfinished:
            del self._unfinished[key]
            self._schedule_redraw()

    def freeze(self, frozen: bool) -> None:
        """Stop or resume drawing unfinished lines, while a shell or a debugger has the terminal."""
        self._is_frozen = frozen
        self.write(b"")

    def _tag(self, rank: int) -> bytes:
        if rank == UNTAGGED:
            return b""
        name = f"[{RankId.from_number(rank).tag}]"
        if self._host:
            name = f"{self._host} {name}"
        tag = name.encode(errors="replace")
        if self.colour:
            colour = _RANK_COLOURS[rank % len(_RANK_COLOURS)]
            return b"\x1b[%dm%s\x1b[39m " % (colour, tag)
        return tag + b" "

    def _erase_rows(self) -> bytes:
        """Return the bytes that erase the unfinished lines. The caller must write them."""
        rows = self._rows_drawn
        if not rows:
            return b""
        self._rows_drawn = 0
        return b"\r" + _CURSOR_UP * (rows - 1) + _ERASE_BELOW

    def _schedule_redraw(self) -> None:
        if (self._unfinished or self._rows_drawn) and not self._redraw_is_scheduled:
            self._redraw_is_scheduled = True
            self._loop.after(_REDRAW_INTERVAL, self._redraw)

    def _redraw(self) -> None:
        if self.writer.full:
            self.writer.when_idle(self._redraw)
            return
        self._redraw_is_scheduled = False
        try:
            height = os.get_terminal_size(self._descriptor).lines or _USUAL_HEIGHT
        except OSError:  # The terminal has hung up.
            return
        rows = self._unfinished_rows(limit=max(1, height - _SPARE_ROWS))
        output = self._erase_rows()
        if rows:
            # Without wrapping, each row takes one line of the screen, so it can be erased again.
            output += _WRAPPING_OFF + b"\n".join(rows) + _WRAPPING_ON
        self._rows_drawn = len(rows)
        self.writer.write(self._descriptor, output)

    def _unfinished_rows(self, limit: int) -> list[bytes]:
        """Return the unfinished lines of the lowest ranks, tagged and safe to draw."""
        if self._is_frozen:
            return []
        rows = []
        for (rank, _), text in sorted(self._unfinished.items())[:limit]:
            safe_text = re.sub(_CURSOR_MOVES, "", text.decode(errors="ignore"))
            rows.append(self._tag(rank) + safe_text.encode() + _RESET_STYLE)
        return rows


class Console:
    """The launcher's stdout and stderr, and oarlock's own messages on them.

    `on_closed` is called when a reader closes its pipe. In a job of several hosts, pass `host`, so
    that every line says where it is from.
    """

    def __init__(self, loop: Loop, on_closed: Callback, host: str = "") -> None:
        self.lost_output = False  # whether some of stdout could not be written
        self._on_closed = on_closed
        self._prefix = f"{host} oarlock:".lstrip()
        stdout = Outlet(loop, STDOUT, Writer(loop, self._on_write_error), host)
        if os.path.sameopenfile(STDOUT, STDERR):
            # One queue for one destination keeps the order, and keeps long lines whole.
            stderr = stdout
        else:
            stderr = Outlet(loop, STDERR, Writer(loop, self._on_write_error), host)
        self.outlets = {STDOUT: stdout, STDERR: stderr}

    def say(self, message: str) -> None:
        """Print a message of oarlock's own on stderr, behind "oarlock:"."""
        self._print(f"{self._paint(self._prefix, _BOLD)} {message}")

    def show(self, compose: Callable[[Paint], str]) -> None:
        """Print the text that `compose` returns on stderr.

        `compose` is given a function that styles text, or leaves it plain if colour is not wanted.
        """
        self._print(compose(self._paint))

    def freeze(self, frozen: bool) -> None:
        """Stop or resume drawing unfinished lines, while a shell or a debugger has the terminal."""
        for outlet in self.outlets.values():
            outlet.freeze(frozen)

    def _print(self, text: str) -> None:
        self.outlets[STDERR].write(text.encode(errors="backslashreplace") + b"\n")

    def _paint(self, text: str, style: str) -> str:
        if self.outlets[STDERR].colour:
            return f"\x1b[{style}m{text}\x1b[0m"
        return text

    def _on_write_error(self, descriptor: int, error: OSError) -> None:
        if error.errno in (errno.EPIPE, errno.ECONNRESET):
            self._on_closed()
        elif descriptor == STDOUT:
            # A terminal that has hung up was not keeping the output anyway.
            self.lost_output = not self.outlets[STDOUT].is_terminal
            self.say(f"cannot write to stdout ({error.strerror}); the job goes on without it")
