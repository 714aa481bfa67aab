"""Cuts one stream's bytes into whole lines, and tells progress bars from text.

A line in which carriage returns start the text again is a bar, and each part a frame.
"""

import re
from typing import NamedTuple

MAX_LINE = 1 << 20
_COMPACT_FROM = 8 << 10
_OPENING_FRAMES = 2
_FEW_FRAMES = 10
_UP = b"\x1b[A"
_CONTROLS = rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]"


class Block(NamedTuple):
    """Whole lines, each with its newline."""

    terminal: bytes = b""  # a bar is only its last frame
    file: bytes = b""  # a few frames are all kept, so stray carriage returns lose nothing


class Lines:
    def __init__(self) -> None:
        self._pending = bytearray()
        self._is_bar = False  # the pending line is known to be one
        self._snapshot: bytes | None = None  # what files have last seen of it

    def feed(self, data: bytes) -> Block:
        self._pending += data
        whole = b""
        if b"\n" in data:
            # Stacked bars move up a line and down again; treat them as sharing one line.
            while b"\x1b" in self._pending and _UP + b"\n" in self._pending:
                self._pending = self._pending.replace(_UP + b"\n", b"")
            whole = self._take(self._pending.rfind(b"\n") + 1)
        block = self._render(whole) if whole else Block()
        if b"\r" in data and len(self._pending) > _COMPACT_FROM and self.in_bar():
            frames = self._pending.split(b"\r")
            opening = _visible(frames[:-3])[: _FEW_FRAMES + 1]
            self._pending = bytearray(b"\r").join([*opening, *frames[-3:]])
            self._is_bar = True
        if len(self._pending) > MAX_LINE:
            cut = MAX_LINE
            while cut > MAX_LINE - 3 and self._pending[cut] & 0xC0 == 0x80:  # inside a character
                cut -= 1
            piece = self._take(cut) + b"\n"
            return Block(block.terminal + piece, block.file + piece)
        return block

    def finish(self) -> Block:
        """The last line, which may lack its newline."""
        return self._render(self._take(len(self._pending)) + b"\n") if self._pending else Block()

    def in_bar(self) -> bool:
        return self._is_bar or _is_bar(self._pending)

    def unfinished(self) -> bytes:
        """What a terminal would now show of the line in progress."""
        tail = bytes(self._pending[-_COMPACT_FROM:])
        return _last_frame(tail.split(b"\r")) if b"\r" in tail else bytes(self._pending[:1024])

    def snapshot(self) -> bytes:
        """A line for files with the present frame of a running bar, if they have not seen it."""
        frame = self.unfinished()
        if not self.in_bar() or not frame.strip() or frame == self._snapshot:
            return b""
        frames = self._for_files(bytes(self._pending).split(b"\r"))
        self._snapshot = frame
        return b"".join(frame + b"\n" for frame in frames)

    def _take(self, length: int) -> bytes:
        taken = bytes(memoryview(self._pending)[:length])
        del self._pending[:length]
        return taken

    def _render(self, whole: bytes) -> Block:
        if not self._is_bar and (b"\r" not in whole or whole.count(b"\r") == whole.count(b"\r\n")):
            self._snapshot = None
            return Block(whole, whole)
        terminal: list[bytes] = []
        file: list[bytes] = []
        for line in whole[:-1].split(b"\n"):
            if self._is_bar or _is_bar(line):
                frames = line.split(b"\r")
                terminal += _visible([_last_frame(frames)])
                file += self._for_files(frames)
            else:
                terminal.append(line)
                file.append(line)
            self._is_bar, self._snapshot = False, None
        return Block(*(b"\n".join([*lines, b""]) for lines in (terminal, file)))

    def _for_files(self, frames: list[bytes]) -> list[bytes]:
        frames = _visible(frames)
        if self._snapshot is None and len(frames) <= _FEW_FRAMES:
            return frames
        opening = frames[:_OPENING_FRAMES] if self._snapshot is None else []
        return [frame for frame in dict.fromkeys(opening + frames[-1:]) if frame != self._snapshot]


def _is_bar(line: bytes | bytearray) -> bool:
    returns = line.count(b"\r") - line.endswith(b"\r")
    if not returns or returns > 64:  # that many do not happen by chance in binary data
        return bool(returns)
    try:
        return bool(line.decode()) and not re.search(_CONTROLS, line)
    except UnicodeDecodeError:
        return False


def _visible(frames: list[bytes] | list[bytearray]) -> list[bytes]:
    return [text for frame in frames if (text := bytes(frame).replace(_UP, b"")).strip()]


def _last_frame(frames: list[bytes]) -> bytes:
    return next((frame.replace(_UP, b"") for frame in reversed(frames) if frame), b"")
