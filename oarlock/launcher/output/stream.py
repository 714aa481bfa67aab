"""The pipe from one rank's stdout or stderr."""

import os
import time

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.console import Outlet
from oarlock.launcher.output.lines import Block, Lines
from oarlock.launcher.output.logs import Logs

# These sizes are in bytes.
_READ_SIZE = 64 << 10
_LARGEST_PIPE = 1 << 20
_RECENT_SIZE = 4096

# A running progress bar is written to files after this many seconds, and then at intervals.
_FIRST_SNAPSHOT_DELAY = 1.0
_SNAPSHOT_INTERVAL = 10.0


class Stream:
    """Reads a pipe from a rank, and passes whole lines on to the console and the rank's log.

    The rank gets `write_end`. `number` is STDOUT or STDERR. `outlet` is None for a stream that is
    kept off the console.
    """

    def __init__(
        self, loop: Loop, rank: int, number: int, outlet: Outlet | None, logs: Logs
    ) -> None:
        self._loop = loop
        self._rank = rank
        self._number = number
        self._outlet = outlet
        self._logs = logs
        self._writers = [logs.writer]
        if outlet:
            self._writers.append(outlet.writer)
        self._lines = Lines()
        self._recent = b""  # the end of the finished lines
        self._snapshot_is_scheduled = False
        self._is_open = True
        self._is_paused = False  # because a writer is full
        self._last_read_at = 0.0
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        loop.watch(self._read_end, self._on_readable)

    @property
    def active_at(self) -> float:
        """When the rank last wrote. While the agent keeps it from writing, it counts as active."""
        if self._is_paused:
            return time.monotonic()
        return self._last_read_at

    def recent(self) -> list[str]:
        """Return the last few lines, including the unfinished one."""
        text = (self._recent + self._lines.unfinished()).decode(errors="replace")
        lines = text.splitlines()
        first_line_may_be_cut = len(self._recent) == _RECENT_SIZE
        if first_line_may_be_cut and text.count("\n") > 1:
            return lines[1:]
        return lines

    def drain(self) -> None:
        """Read all that is in the pipe now, however far behind the console is."""
        # The bound matters, because the rank may write as fast as this reads.
        for _ in range(_LARGEST_PIPE // _READ_SIZE):
            if not self._is_open or self._read() < _READ_SIZE:
                return

    def add(self, text: bytes, *, console: bool) -> None:
        """Log whole lines that came from the rank by another way, such as its traceback.

        With `console`, they are shown too.
        """
        self._logs.write(self._rank, text)
        if console and self._outlet:
            self._outlet.write_lines(self._rank, Block(text, text))

    def close(self) -> None:
        """Stop reading, and pass on the last line even if it is unfinished."""
        if self._is_open:
            self._is_open = False
            self._loop.unwatch(self._read_end)
            os.close(self._read_end)
            self._pass_on(self._lines.finish())

    def _on_readable(self) -> None:
        for writer in self._writers:
            if writer.full:
                # Not reading makes the rank wait, as a slow terminal would, and keeps the agent's
                # memory bounded.
                self._is_paused = True
                self._loop.unwatch(self._read_end)
                writer.when_idle(self._resume)
                return
        self._read()

    def _resume(self) -> None:
        self._is_paused = False
        self._last_read_at = time.monotonic()
        if self._is_open:
            self._loop.watch(self._read_end, self._on_readable)

    def _read(self) -> int:
        """Read from the pipe once, and return the number of bytes that came."""
        try:
            data = os.read(self._read_end, _READ_SIZE)
        except BlockingIOError:
            return 0
        if not data:
            self.close()
            return 0
        self._last_read_at = time.monotonic()
        self._pass_on(self._lines.feed(data))
        if b"\r" in data and not self._snapshot_is_scheduled:
            self._snapshot_is_scheduled = True
            self._loop.after(_FIRST_SNAPSHOT_DELAY, self._write_snapshot)
        return len(data)

    def _pass_on(self, block: Block) -> None:
        self._recent = (self._recent + block.terminal[-_RECENT_SIZE:])[-_RECENT_SIZE:]
        self._logs.write(self._rank, block.file)
        if self._outlet:
            self._outlet.write_lines(self._rank, block)
            if self._outlet.is_terminal:
                self._outlet.show_unfinished(self._rank, self._number, self._lines.unfinished())

    def _write_snapshot(self) -> None:
        """Write a running progress bar to files, so that whoever follows one sees it move."""
        self._snapshot_is_scheduled = self._lines.in_bar()
        if self._snapshot_is_scheduled:
            self._pass_on(Block(file=self._lines.snapshot()))
            self._loop.after(_SNAPSHOT_INTERVAL, self._write_snapshot)
