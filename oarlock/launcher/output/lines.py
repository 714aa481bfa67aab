r"""Cuts a pipe's bytes into whole lines, and tells progress bars from text.

A progress bar is a line in which carriage returns start the text again, and each of its versions is
a frame. For example, b"\r0%\r50%\r100%\n" is a bar with three frames.

A terminal gets only a finished bar's last frame. A file gets each frame as a line of its own if
there are only a few, so that a stray carriage return loses no text. Of a long bar, a file gets the
first frames, an occasional snapshot, and the last frame.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# These sizes are in bytes.
MAX_LINE = 1 << 20  # A longer line is cut into pieces.
_LONGEST_BAR = 8 << 10  # An unfinished bar that is longer loses the frames in its middle.
_LONGEST_PREVIEW = 1024  # A terminal shows this much of an unfinished line of text.

FEW_FRAMES = 10  # A file gets the whole of a bar that has no more frames than this.
_OPENING_FRAMES = 2  # Of a longer bar, it gets this many from the start.
_CLOSING_FRAMES = 3  # This many are kept at the end when a bar is shortened.
_MOST_RETURNS_BY_CHANCE = 64  # A line of binary data has no more carriage returns than this.

_CURSOR_UP = b"\x1b[A"
# This matches whatever could move the cursor: control characters, and escapes other than colours.
_CURSOR_MOVES = r"\x1b\[[0-9;?]*[A-Za-ln-z]|\x1b(?!\[[0-9;]*m)|[\x00-\x08\x0a-\x1a\x1c-\x1f]"
_BINARY_BYTES = rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]"  # control characters that text does not use


class Block(NamedTuple):
    """The same output for a terminal and for a file, as whole lines with their newlines."""

    terminal: bytes = b""
    file: bytes = b""
    taken_back: Sequence[bytes] = ()  # A terminal first erases these lines, which were the last.


class Unfinished(NamedTuple):
    """What a terminal shows of a stream below its finished lines."""

    rows: Sequence[bytes] = ()  # They have only text and styles, and leave no style in force.
    cursor_left: int = 0  # The cursor is so many columns before the end of the last row.
    hides_cursor: bool = False


_NO_LINES = Block()


class Lines:
    """Collects a stream's bytes, and hands each line out once it is whole."""

    def __init__(self) -> None:
        self._pending = bytearray()  # the unfinished line
        self._is_known_bar = False  # it has been shortened, so it may not look like a bar any more
        self._last_snapshot: bytes | None = None  # its latest frame that files have been given

    def feed(self, data: bytes) -> Block:
        """Take more bytes, and return the lines that they complete."""
        self._pending += data
        block = _NO_LINES
        if b"\n" in data:
            self._merge_stacked_bars()
            if finished := self._take(self._pending.rfind(b"\n") + 1):
                block = self._render(finished)
        if b"\r" in data and len(self._pending) > _LONGEST_BAR and self.is_drawing():
            self._shorten_bar()
        if len(self._pending) > MAX_LINE:
            piece = self._take(_character_boundary(self._pending, MAX_LINE)) + b"\n"
            return Block(block.terminal + piece, block.file + piece)
        return block

    def finish(self) -> Block:
        """At the end of the stream, return the unfinished line as if it had its newline."""
        if not self._pending:
            return _NO_LINES
        return self._render(self._take(len(self._pending)) + b"\n")

    def is_drawing(self) -> bool:
        """Return whether the unfinished line is a progress bar."""
        return self._is_known_bar or _is_bar(self._pending)

    def unfinished(self) -> Unfinished:
        """Return what a terminal would now show of the unfinished line."""
        text = re.sub(_CURSOR_MOVES, "", self._current_frame().decode(errors="ignore"))
        if not text.strip():
            return Unfinished()
        if "\x1b" in text:
            text += "\x1b[0m"
        return Unfinished([text.encode()])

    def _current_frame(self) -> bytes:
        tail = bytes(self._pending[-_LONGEST_BAR:])
        if b"\r" in tail:
            return _last_frame(tail.split(b"\r"))
        return bytes(self._pending[:_LONGEST_PREVIEW])

    def snapshot(self) -> bytes:
        """Return the lines that bring a file up to date with a running bar, if it has moved."""
        current = self._current_frame()
        if not self.is_drawing() or not current.strip() or current == self._last_snapshot:
            return b""
        frames = self._frames_for_files(bytes(self._pending).split(b"\r"))
        self._last_snapshot = current
        return _join_lines(frames)

    def _merge_stacked_bars(self) -> None:
        """Treat stacked bars as one line. They keep moving the cursor up and down again."""
        # Looking for one byte first is much faster, and most output has no escape sequence.
        while b"\x1b" in self._pending and _CURSOR_UP + b"\n" in self._pending:
            self._pending = self._pending.replace(_CURSOR_UP + b"\n", b"")

    def _take(self, length: int) -> bytes:
        """Remove the first bytes from those that are pending, and return them."""
        taken = bytes(memoryview(self._pending)[:length])
        del self._pending[:length]
        return taken

    def _shorten_bar(self) -> None:
        """Drop the frames in the middle of the running bar, which nobody will be shown."""
        frames = self._pending.split(b"\r")
        # Keeping more than a few frames lets `_frames_for_files` see that the bar is a long one.
        opening = _visible(frames[:-_CLOSING_FRAMES])[: FEW_FRAMES + 1]
        self._pending = bytearray(b"\r").join([*opening, *frames[-_CLOSING_FRAMES:]])
        self._is_known_bar = True

    def _render(self, finished: bytes) -> Block:
        """Return whole lines as a terminal and a file should get them."""
        # Nearly all output takes this way, which copies nothing.
        if not self._is_known_bar and _has_no_bare_return(finished):
            self._last_snapshot = None
            return Block(finished, finished)

        for_terminal: list[bytes] = []
        for_file: list[bytes] = []
        for line in finished[:-1].split(b"\n"):
            if self._is_known_bar or _is_bar(line):
                frames = line.split(b"\r")
                for_terminal += _visible([_last_frame(frames)])
                for_file += self._frames_for_files(frames)
            else:
                for_terminal.append(line)
                for_file.append(line)
            # These two were about the line that had been pending, which is the first.
            self._is_known_bar = False
            self._last_snapshot = None
        return Block(_join_lines(for_terminal), _join_lines(for_file))

    def _frames_for_files(self, frames: list[bytes]) -> list[bytes]:
        """Return those of a bar's frames that a file should get, and has not got already."""
        frames = _visible(frames)
        if self._last_snapshot is not None:
            return [frame for frame in frames[-1:] if frame != self._last_snapshot]
        return choose_frames(frames)


def choose_frames(frames: list[bytes]) -> list[bytes]:
    """Return the frames that a file gets of a whole bar."""
    if len(frames) <= FEW_FRAMES:
        return frames
    chosen = frames[:_OPENING_FRAMES] + frames[-1:]
    return list(dict.fromkeys(chosen))  # This drops repeats, and keeps the order.


def _has_no_bare_return(text: bytes) -> bool:
    """Return whether every carriage return in the text is part of a Windows line ending."""
    return b"\r" not in text or text.count(b"\r") == text.count(b"\r\n")


def _is_bar(line: bytes | bytearray) -> bool:
    """Return whether a line is a progress bar. Binary data may have carriage returns too."""
    returns = line.count(b"\r")
    if line.endswith(b"\r"):  # That one may belong to a Windows line ending.
        returns -= 1
    if returns == 0:
        return False
    if returns > _MOST_RETURNS_BY_CHANCE:
        return True
    try:
        line.decode()
    except UnicodeDecodeError:
        return False
    return not re.search(_BINARY_BYTES, line)


def _visible(frames: Iterable[bytes | bytearray]) -> list[bytes]:
    """Return the frames that are not blank, without their movements of the cursor."""
    texts = [bytes(frame).replace(_CURSOR_UP, b"") for frame in frames]
    return [text for text in texts if text.strip()]


def _last_frame(frames: list[bytes]) -> bytes:
    """Return the last frame that is not empty. It may be blank, which is how a bar is erased."""
    for frame in reversed(frames):
        if frame:
            return frame.replace(_CURSOR_UP, b"")
    return b""


def _join_lines(lines: list[bytes]) -> bytes:
    """Join lines so that each one, including the last, ends with a newline."""
    return b"\n".join([*lines, b""])


def _character_boundary(text: bytearray, position: int) -> int:
    """Return `position`, or if that is inside a UTF-8 character, where the character starts."""
    earliest = position - 3
    while position > earliest and text[position] & 0xC0 == 0x80:
        position -= 1
    return position
