"""The pipe from one rank's stdout or stderr."""

import os
import time

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.console import Outlet
from oarlock.launcher.output.lines import Block, Lines
from oarlock.launcher.output.logs import Logs

_CHUNK = 64 << 10
_LARGEST_PIPE = 1 << 20
_REMEMBERED = 4096
_FIRST_SNAPSHOT, _LATER_SNAPSHOTS = 1.0, 10.0


class Stream:
    def __init__(
        self, loop: Loop, rank: int, number: int, outlet: Outlet | None, logs: Logs
    ) -> None:
        """`outlet` is None for a stream that is kept off the console."""
        self._loop = loop
        self._rank = rank
        self._number = number
        self._outlet = outlet
        self._logs = logs
        self._writers = [logs.writer, outlet.writer] if outlet else [logs.writer]
        self._lines = Lines()
        self._recent = b""
        self._snapshot_due = False
        self._open = True
        self._held_back = False
        self._heard_at = 0.0
        self._pipe, self.write_end = os.pipe()
        os.set_blocking(self._pipe, False)
        loop.watch(self._pipe, self._on_readable)

    @property
    def active_at(self) -> float:
        """When the rank last wrote. While we are the ones holding it up, that is now."""
        return time.monotonic() if self._held_back else self._heard_at

    def recent(self) -> list[str]:
        """The last few lines, with the unfinished one."""
        text = (self._recent + self._lines.unfinished()).decode(errors="replace")
        return text.splitlines()[len(self._recent) == _REMEMBERED and text.count("\n") > 1 :]

    def drain(self) -> None:
        """Take what is in the pipe now, however far behind the console is."""
        for _ in range(_LARGEST_PIPE // _CHUNK):
            if not self._open or self._read() < _CHUNK:
                return

    def add(self, text: bytes, *, console: bool) -> None:
        """Whole lines that came from the rank by another way."""
        self._logs.write(self._rank, text)
        if console and self._outlet:
            self._outlet.write_lines(self._rank, Block(text, text))

    def close(self) -> None:
        if self._open:
            self._open = False
            self._loop.unwatch(self._pipe)
            os.close(self._pipe)
            self._pass_on(self._lines.finish())

    def _on_readable(self) -> None:
        # Not reading makes the rank wait, as a slow terminal would, and keeps our memory bounded.
        if full := next((writer for writer in self._writers if writer.full), None):
            self._held_back = True
            self._loop.unwatch(self._pipe)
            full.when_idle(self._resume)
        else:
            self._read()

    def _resume(self) -> None:
        self._held_back, self._heard_at = False, time.monotonic()
        if self._open:
            self._loop.watch(self._pipe, self._on_readable)

    def _read(self) -> int:
        try:
            data = os.read(self._pipe, _CHUNK)
        except BlockingIOError:
            return 0
        if not data:
            self.close()
            return 0
        self._heard_at = time.monotonic()
        self._pass_on(self._lines.feed(data))
        if b"\r" in data and not self._snapshot_due:
            self._snapshot_due = True
            self._loop.after(_FIRST_SNAPSHOT, self._snapshot)
        return len(data)

    def _pass_on(self, block: Block) -> None:
        self._recent = (self._recent + block.terminal[-_REMEMBERED:])[-_REMEMBERED:]
        self._logs.write(self._rank, block.file)
        if self._outlet:
            self._outlet.write_lines(self._rank, block)
            if self._outlet.is_terminal:
                self._outlet.show_unfinished(self._rank, self._number, self._lines.unfinished())

    def _snapshot(self) -> None:
        """Let those who follow a file see that a long bar is moving."""
        self._snapshot_due = self._lines.in_bar()
        if self._snapshot_due:
            self._pass_on(Block(file=self._lines.snapshot()))
            self._loop.after(_LATER_SNAPSHOTS, self._snapshot)
