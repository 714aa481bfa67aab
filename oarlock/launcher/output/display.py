"""Shares one terminal among the ranks: finished lines scroll, and unfinished rows stay below."""

import os
from collections import deque
from collections.abc import Callable, Sequence

from oarlock.launcher.output import rows
from oarlock.launcher.output.lines import Unfinished

_REMEMBERED_WRITES = 200  # Lines can be taken back from so many writes,
_LONGEST_REMEMBERED = 16 << 10  # if none of them has more bytes than this.

_ERASE_BELOW = b"\x1b[J"
_WRAPPING_OFF = b"\x1b[?7l"
_WRAPPING_ON = b"\x1b[?7h"
_HIDE_CURSOR = b"\x1b[?25l"
_SHOW_CURSOR = b"\x1b[?25h"

Key = tuple[int, int]  # a rank and the number of its stream


class Display:
    """Knows what is at the bottom of a terminal, and returns the bytes that change it."""

    def __init__(self, size: os.terminal_size) -> None:
        self._size = size
        self._sources: dict[Key, tuple[bytes, Callable[[], Unfinished]]] = {}
        self._unfinished: dict[Key, Unfinished] = {}  # These are tagged and wrapped.
        self._written: deque[tuple[int | None, bytes]] = deque(maxlen=_REMEMBERED_WRITES)
        self._drawn = b""  # the unfinished rows that are on the terminal
        self._hides_cursor = False
        self._is_frozen = False

    def resize(self, size: os.terminal_size) -> None:
        self._size = size
        self._unfinished.clear()
        self._written.clear()

    def freeze(self, frozen: bool) -> None:
        """While it is frozen, others write to the terminal too, so only whole lines are safe."""
        self._is_frozen = frozen
        self._written.clear()

    def forget_rows(self) -> None:
        """Leave the unfinished rows on the terminal, because others have written below them."""
        self._drawn = b""

    def set_unfinished(self, key: Key, tag: bytes, source: Callable[[], Unfinished]) -> None:
        """Note that a stream's unfinished rows have changed. `source` will be asked for them."""
        self._sources[key] = tag, source
        self._unfinished.pop(key, None)

    def update(
        self, rank: int | None = None, lines: bytes = b"", taken_back: Sequence[bytes] = ()
    ) -> bytes:
        """Return the bytes that erase and add a rank's tagged lines, and redraw the rows below."""
        rows_up, moved_lines = self._take_back(rank, taken_back)
        picture, hides_cursor = self._picture()
        if self._is_frozen or len(lines) > _LONGEST_REMEMBERED:
            self._written.clear()
        elif lines:
            self._written.append((rank, lines))

        drawn, self._drawn = self._drawn, picture
        output = b""
        if not rows_up and self._can_extend(drawn, lines, picture):
            # Only adding to what is there leaves alone the answer that was typed behind a prompt.
            picture = picture[max(0, len(drawn) - len(lines)) :]
            output += lines[len(drawn) :]
        else:
            rows_up += drawn.count(b"\n")
            output += b"\r" + b"\x1b[A" * rows_up + _ERASE_BELOW + moved_lines + lines
        if picture:
            # Without wrapping, each row takes one line of the screen, so it can be erased again.
            output += _WRAPPING_OFF + picture + _WRAPPING_ON
        if hides_cursor != self._hides_cursor:
            self._hides_cursor = hides_cursor
            output += _HIDE_CURSOR if hides_cursor else _SHOW_CURSOR
        return output

    def _can_extend(self, drawn: bytes, lines: bytes, picture: bytes) -> bool:
        """Return whether the terminal shows the start of what it is to show next."""
        if not (lines + picture).startswith(drawn):
            return False
        if not drawn or lines[len(drawn) : len(drawn) + 1] in (b"", b"\n"):
            return True
        # In a row that is full, the cursor is on the last character instead of behind it.
        last_row = drawn.rpartition(b"\n")[2]
        return len(rows.wrap(last_row + b" ", self._size.columns)) == 1

    def _take_back(self, rank: int | None, taken_back: Sequence[bytes]) -> tuple[int, bytes]:
        """Forget those of a rank's last lines that are still on the terminal.

        Return how many rows that reaches up, and the lines of others that are among those rows.
        """
        if not taken_back:
            return 0, b""
        wanted = list(taken_back)
        written = [(who, line) for who, text in self._written for line in text.split(b"\n")[:-1]]
        room = self._size.lines - 1 - self._drawn.count(b"\n")
        rows_up = height = 0
        start = len(written)
        for index in reversed(range(len(written))):
            who, line = written[index]
            height += len(rows.wrap(line, self._size.columns))
            if not wanted or height > room:
                break
            if who == rank and line == wanted[-1]:
                wanted.pop()
                del written[index]
                rows_up, start = height, index
        self._written.clear()
        self._written.extend((who, line + b"\n") for who, line in written)
        return rows_up, b"".join(line + b"\n" for _, line in written[start:])

    def _picture(self) -> tuple[bytes, bool]:
        """Return the unfinished rows of the lowest ranks, and whether one hides the cursor."""
        if self._is_frozen:
            return b"", False
        shown: list[bytes] = []
        cursor_left = 0
        hides_cursor = False
        for key in sorted(self._sources):
            room = self._size.lines - len(shown)
            if room <= 0:
                break
            unfinished = self._unfinished_of(key)
            hides_cursor |= unfinished.hides_cursor
            if unfinished.rows:
                shown += unfinished.rows[-room:]
                cursor_left = unfinished.cursor_left
        return b"\n".join(shown) + b"\b" * cursor_left, hides_cursor

    def _unfinished_of(self, key: Key) -> Unfinished:
        if key in self._unfinished:
            return self._unfinished[key]
        tag, source = self._sources[key]
        unfinished = source()
        if not unfinished.rows and not unfinished.hides_cursor:
            del self._sources[key]
            return unfinished
        wrapped = []
        for row in unfinished.rows:
            wrapped += rows.wrap(tag + rows.expand_tabs(row), self._size.columns)
        self._unfinished[key] = unfinished._replace(rows=wrapped)
        return self._unfinished[key]
