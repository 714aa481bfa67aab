"""A small terminal emulator, which turns the output of a rank that moves its cursor into lines.

The ranks share one real terminal, so none of them may move the real cursor. Each draws on a
`Screen` of its own instead. A row of it is *unfinished* while the rank is likely to draw there
again, and then becomes a finished line. That is a guess: if the cursor does return to a finished
line, the screen *takes it back*, and the console erases it. A wrong guess therefore never shows on
a terminal, and costs a file one more line.

A row does not wrap, so that a file gets a long line whole.
"""

import codecs
import os
import re
from collections.abc import Callable

from oarlock.launcher.output import rows
from oarlock.launcher.output.lines import FEW_FRAMES, MAX_LINE, Block, Unfinished, choose_frames
from oarlock.launcher.output.rows import Row

_REMEMBERED = 32 << 10  # Lines can be taken back from this many bytes at the end.
_LONGEST_SEQUENCE = 4096  # An escape sequence that has not ended by then is taken for text.
# A display has ended once it has stood still for so many calls of `tick`. The second number is for
# one that has been mistaken for ended before.
_PATIENCE, _LONGER_PATIENCE = 1, 10

_TOKEN = re.compile(
    r"(?P<text>[^\x00-\x08\x0a-\x1f\x7f]+)"
    rf"|(?P<style>{rows.STYLE})"
    r"|\x1b\[(?P<arguments>[0-?]*)[ -/]*(?P<command>[@-~])"
    r"|\x1b[\]P_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # This is a window title or an image.
    r"|\x1b[ -/]*[0-~]|\x08+|.",
    re.DOTALL,
)
_CUT_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*|[\]P_][^\x07\x1b\n]*\x1b?|[ -/]*)\Z")
_TEXT_BYTES = b"\t\n\x1b" + bytes(range(0x20, 0x7F)) + bytes(range(0x80, 0x100))
_COLOUR_OR_NEWLINE = re.compile(rb"\x1b\[[0-9;]*m|\n")


class Screen:
    """It is used like `Lines`. `size` returns the size that the rank takes its terminal to have.

    A bar that tqdm has drawn further down ends by drawing itself at the top, and leaves its old row
    under the cursor. With `is_tidy`, `finish` drops such rows.
    """

    def __init__(self, size: Callable[[], os.terminal_size], is_tidy: bool = False) -> None:
        self._size = size
        self._is_tidy = is_tidy
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._cut_sequence = ""
        self._finished = b""  # the end of the finished lines
        self._taken_back: list[bytes] = []  # since the last block, and the latest line first

        # Rows are numbered from the first that the rank wrote.
        self._rows = [Row()]  # the unfinished ones
        self._top = 0  # the number of the first of them
        self._row = 0  # the cursor's
        self._column = 0
        self._style = ""
        self._hides_cursor = False
        self._saved_cursor = 0, 0
        self._home: int | None = None  # Positions on the screen count from this row.
        self._alternate_top: int | None = None  # The alternate screen, if in use, begins here.

        # These say where the rank is likely to draw again.
        self._reach = 0  # The cursor has gone up to so many rows above the last one.
        self._drawn_down_to = 0  # This was the last row then.
        self._frame_top = 0  # The latest frame began in this row.
        self._frame_begins = False
        self._still_ticks = 0
        self._ended_at: int | None = None  # The cursor was in this row when a display last ended.
        self._patience = _PATIENCE

    def feed(self, data: bytes) -> Block:
        """Take more bytes, and return the lines that they finish or take back."""
        start, end = data.find(b"\n") + 1, data.rfind(b"\n") + 1
        lines = data[start:end]
        if b"\r" in lines:
            lines = lines.replace(b"\r\n", b"\n")
        if not lines or not _is_simple(lines):
            return self._emulate(data)
        # Most output is simple lines, which need no emulation once the line before them has ended.
        first = self._emulate(data[:start])
        if not self.is_idle():
            return self._join(first, self._emulate(data[start:]))
        self._remember(lines)
        self._top = self._row = self._row + lines.count(b"\n")
        block = self._join(first, Block(lines, rows.plain(lines)))
        return self._join(block, self._emulate(data[end:]))

    def finish(self) -> Block:
        """At the end of the stream or of a notebook's cell, return all the rows that are left."""
        self._write(self._decoder.decode(b"", final=True))
        self._hides_cursor = False
        is_on_old_row = self._current.is_frame and not self._column and not self._frame_begins
        if self._is_tidy and (is_on_old_row or (self._reach and not self._current.cells)):
            self._erase_below()
        while self._rows and self._rows[-1].is_blank():
            self._rows.pop()
        block = self._finish_above(self._top + len(self._rows))
        self._rows = [Row()]
        self._row, self._column = self._top, 0
        self._reach = 0
        self._finished = b""  # These can no longer be taken back.
        return block

    def is_idle(self) -> bool:
        """Return whether the rank is at the start of a new line, with nothing else going on."""
        has_text = len(self._rows) > 1 or self._rows[0].cells or self._column
        is_drawing = self._reach or self._hides_cursor or self._alternate_top is not None
        is_cut_off = self._cut_sequence or self._decoder.getstate()[0]
        return not (has_text or is_drawing or is_cut_off or self._style)

    def is_drawing(self) -> bool:
        """Return whether `tick` and `snapshot` have anything to do."""
        return len(self._rows) > 1 or self._reach > 0 or self._rows[0].is_frame

    def seems_to_have_ended(self) -> bool:
        """Return whether the cursor has left a display for a new line below it."""
        return self._reach > 0 and self._could_have_ended() and not self._current.cells

    def tick(self) -> Block:
        """Call this every second or so. It finishes the rows of a display that has ended."""
        self._still_ticks += 1
        if self._reach and self._could_have_ended() and self._still_ticks > self._patience:
            return self.end_display()
        return Block()

    def end_display(self) -> Block:
        """Finish all rows above the cursor."""
        self._ended_at = self._row
        self._reach = 0
        self._frame_top = self._row
        return self._finish_above(self._first_unfinished())

    def unfinished(self) -> Unfinished:
        """Return what a terminal would now show below the finished lines."""
        shown = list(self._rows)
        while shown and shown[-1].is_blank():
            shown.pop()
        columns, lines = self._size()
        texts = [row.render(max(0, len(row.cells) - columns * lines)) for row in shown]
        cursor_left = 0
        if shown and shown[-1] is self._current and len(self._current.cells) < columns:
            cursor_left = max(0, len(self._current.cells) - self._column)
        return Unfinished(texts, cursor_left, self._hides_cursor)

    def snapshot(self) -> bytes:
        """Return the lines that bring a file up to date with the unfinished rows."""
        lines = []
        for row in self._rows:
            is_being_written = row is self._current and not row.is_frame
            if not is_being_written and not row.is_blank():
                lines.append(self._log(row, row.render()))
        return b"".join(lines)

    @property
    def _current(self) -> Row:
        return self._rows[self._row - self._top]

    @property
    def _bottom(self) -> int:
        return self._top + len(self._rows) - 1

    def _emulate(self, data: bytes) -> Block:
        text = self._cut_sequence + self._decoder.decode(data)
        self._cut_sequence = ""
        if cut := _CUT_SEQUENCE.search(text, max(0, len(text) - _LONGEST_SEQUENCE)):
            text, self._cut_sequence = text[: cut.start()], cut.group()
        was_hidden = self._hides_cursor or "\x1b[?25l" in text
        for token in _TOKEN.finditer(text):
            if token["text"]:
                self._write(token["text"])
            elif token["style"]:
                self._style = rows.restyle(self._style, token["style"])
            elif token["command"]:
                self._obey(token["command"], token["arguments"])
            else:
                self._control(token.group())
        while self._bottom > self._row and self._rows[-1].is_blank():
            self._rows.pop()
        # A display shows the cursor again when it ends, though some do so after every frame.
        has_shown_cursor = was_hidden and self._could_have_ended()
        if has_shown_cursor and self._patience == _PATIENCE:
            return self.end_display()
        return self._finish_above(self._first_unfinished())

    def _could_have_ended(self) -> bool:
        return not self._hides_cursor and self._row == self._bottom

    def _write(self, text: str) -> None:
        if not text:
            return
        if self._frame_begins:
            self._frame_begins = False
            self._frame_top = self._row
            self._current.is_frame = True
        if self._column == 0 and len(self._current.cells) > self._size().columns:
            self._current.delete(0)  # The frame before was too wide, and would leave its end.
        if self._column + len(text) > MAX_LINE:
            self._control("\n")
        self._column = self._current.write(self._column, text, self._style)

    def _control(self, code: str) -> None:
        """Act on a control character or a short escape sequence. Unknown ones are dropped."""
        if code == "\n":
            self._move_to(self._row + 1, 0)
            self._frame_begins = False
        elif code == "\r":
            self._keep_frame()
            self._column = 0
            self._frame_begins = True
        elif code.startswith("\b"):
            self._column = max(0, self._column - len(code))
        elif code == "\x1bM":
            self._move_to(self._row - 1, self._column)
        elif code == "\x1b7":
            self._saved_cursor = self._row, self._column
        elif code == "\x1b8":
            self._move_to(*self._saved_cursor)

    def _keep_frame(self) -> None:
        """Note the text that a carriage return may overwrite, so that files lose no stray line."""
        row = self._current
        is_display = self._reach or self._hides_cursor
        if is_display or not self._column or len(row.first_frames) >= FEW_FRAMES:
            return
        if frame := rows.plain(row.render()).rstrip(b" "):
            row.first_frames.append(frame)

    def _obey(self, command: str, arguments: str) -> None:
        """Act on a control sequence, which ECMA-48 defines. Unknown ones are dropped."""
        if not re.fullmatch("[0-9;]*", arguments):
            self._set_mode(arguments, is_on=command == "h")
            return
        first, second, *_ = [int(number[:9] or 0) for number in f"{arguments};".split(";")]
        size = self._size()
        down = min(first or 1, size.lines)
        across = min(first or 1, size.columns)
        row, column = self._row, self._column
        match command:
            case "A":
                self._move_to(row - down, column)
            case "B":
                self._move_to(row + down, column)
            case "C":
                self._column = max(column, min(column + across, size.columns - 1))
            case "D":
                self._column = max(0, column - across)
            case "E":
                self._move_to(row + down, 0)
            case "F":
                self._move_to(row - down, 0)
            case "G":
                self._column = across - 1
            case "H" | "f":
                self._move_to(self._find_home() + down - 1, min(second or 1, size.columns) - 1)
            case "d":
                self._move_to(self._find_home() + down - 1, column)
            case "J" if first == 0:
                self._erase_below()
            case "J" if first == 2:
                self._move_to(self._find_home(), 0)
                self._erase_below()
            case "K" if first == 0:
                self._current.delete(column)
            case "K" if first == 1:
                self._current.write(0, " " * (column + 1), "")
            case "K":
                self._current.delete(0)
            case "P":
                self._current.delete(column, column + across)
            case "X":
                self._current.write(column, " " * across, "")
            case "@":
                self._current.insert(column, across)
            case "s":
                self._control("\x1b7")
            case "u":
                self._control("\x1b8")

    def _set_mode(self, mode: str, is_on: bool) -> None:
        if mode == "?25":
            self._hides_cursor = not is_on
            self._frame_top = self._row
        elif mode == "?1049" and is_on:
            if self._current.cells:
                self._control("\n")
            self._home = self._alternate_top = self._row
        elif mode == "?1049" and self._alternate_top is not None:
            self._move_to(self._alternate_top, 0)
            self._erase_below()
            self._home = self._alternate_top = None
            self._reach = 0

    def _find_home(self) -> int:
        """Return the rank's top row. That is where it first asked for it, until that scrolls away.

        A rank that clears its screen thus erases only what it has written since it last did so.
        """
        if self._home is None:
            self._home = self._row
        return max(self._home, self._bottom + 1 - self._size().lines)

    def _erase_below(self) -> None:
        self._current.delete(self._column)
        del self._rows[self._row - self._top + 1 :]

    def _move_to(self, row: int, column: int) -> None:
        row = max(row, self._bottom + 1 - self._size().lines)
        if row < self._top and self._top == self._ended_at:
            self._patience = _LONGER_PATIENCE
        if row < self._row:
            self._reach = max(self._reach, self._bottom - row)
            self._drawn_down_to = self._bottom
            self._frame_begins = True
            self._still_ticks = 0
        while row < self._top:
            self._take_back()
        while row > self._bottom:
            self._rows.append(Row())
        self._row, self._column = row, column

    def _take_back(self) -> None:
        """Make the last finished line an unfinished row again."""
        row = Row()
        if self._finished:
            start = self._finished.rfind(b"\n", 0, -1) + 1
            self._finished, line = self._finished[:start], self._finished[start:-1]
            self._taken_back.append(line)
            row = rows.parse(line)
            row.logged = rows.plain(line).rstrip(b" ")
        self._rows.insert(0, row)
        self._top -= 1

    def _first_unfinished(self) -> int:
        """Return the highest row that the rank is likely to draw in again."""
        if self._bottom - self._reach > self._drawn_down_to and not self._hides_cursor:
            self._reach = 0  # Other text has pushed the whole display out of reach.
        first = self._row
        if self._reach:
            first = min(first, self._drawn_down_to - self._reach)
        # A display hides the cursor, and its next frame may be higher than all before it.
        if self._hides_cursor:
            first = min(first, self._frame_top)
        if self._alternate_top is not None:
            first = min(first, self._alternate_top)
        highest = min(self._row, self._bottom + 1 - self._size().lines)
        return max(first, highest, self._top)

    def _finish_above(self, first_unfinished: int) -> Block:
        count = first_unfinished - self._top
        for_terminal = []
        for_files = []
        for row in self._rows[:count]:
            line = row.render()
            for_terminal.append(line + b"\n")
            for_files.append(self._log(row, line))
        del self._rows[:count]
        self._top = first_unfinished
        block = Block(
            b"".join(for_terminal), b"".join(for_files), tuple(reversed(self._taken_back))
        )
        self._taken_back.clear()
        self._remember(block.terminal)
        return block

    def _log(self, row: Row, line: bytes) -> bytes:
        """Return the row's lines for files, or nothing if they have them already."""
        line = rows.plain(line)
        # tqdm leaves its cursor behind a bar that ends with "]" in the last column but one, and
        # what is printed meanwhile goes there. A file gets that text without the bar.
        bar_end = self._size().columns - 1
        if row.is_frame and 0 < bar_end < len(row.cells) and row.cells[bar_end - 1] == "]":
            line = rows.plain(row.render(bar_end))
        trimmed = line.rstrip(b" ")
        if trimmed == row.logged:
            return b""
        frames = [line]
        if row.is_frame:  # The spaces at its end have only covered an earlier frame.
            frames = [trimmed]
            if row.logged is None:
                earlier = [frame for frame in row.first_frames if frame != trimmed]
                frames = choose_frames([*earlier, trimmed])
        row.logged = trimmed
        return b"\n".join(frames) + b"\n"

    def _remember(self, lines: bytes) -> None:
        if lines:
            self._finished = (self._finished + lines)[-_REMEMBERED:]

    @staticmethod
    def _join(first: Block, second: Block) -> Block:
        """Return one block for two. The second may take back lines of the first."""
        terminal = first.terminal
        taken_back = list(second.taken_back)
        while terminal and taken_back:
            terminal = terminal[: -len(taken_back.pop()) - 1]
        files = first.file + second.file
        return Block(terminal + second.terminal, files, [*taken_back, *first.taken_back])


def _is_simple(lines: bytes) -> bool:
    """Return whether whole lines have only text, and colours that end in the same line."""
    if lines.translate(None, _TEXT_BYTES):
        return False
    if b"\x1b" not in lines:
        return True
    colours = b"".join(_COLOUR_OR_NEWLINE.findall(lines))
    if colours.count(b"\x1b") != lines.count(b"\x1b"):
        return False
    return not any(rows.restyle("", each.decode()) for each in set(colours.split(b"\n")))
