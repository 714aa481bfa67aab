"""The pipe or pseudo-terminal from one rank's stdout or stderr."""

import contextlib
import errno
import os
import time
from functools import partial
from typing import TYPE_CHECKING

from oarlock.launcher.base.loop import Loop
from oarlock.launcher.output.console import Outlet
from oarlock.launcher.output.lines import Block, Lines
from oarlock.launcher.output.logs import Logs
from oarlock.launcher.output.rows import plain

if TYPE_CHECKING:
    from oarlock.launcher.output.screen import Screen

# These sizes are in bytes.
_READ_SIZE = 64 << 10
_LARGEST_PIPE = 1 << 20
_RECENT_SIZE = 4096

# While a rank draws, its stream is looked at every second, and every tenth time the drawing is
# written to files. A simple bar in a pipe is also written the first time.
_TICK = 1.0
_TICKS_PER_SNAPSHOT = 10


class Stream:
    """Reads a rank's output, and passes whole lines on to the console and the rank's log.

    The rank gets `write_end`. `number` is STDOUT or STDERR. `outlet` is None for a stream that is
    kept off the console. With `pty`, the rank gets a pseudo-terminal if the outlet is a terminal.
    """

    def __init__(
        self,
        loop: Loop,
        rank: int,
        number: int,
        outlet: Outlet | None,
        logs: Logs,
        pty: bool = False,
    ) -> None:
        self._loop = loop
        self._rank = rank
        self._number = number
        self._outlet = outlet
        self._logs = logs
        self._lines: Lines | Screen = Lines()
        self.sibling: Stream | None = None  # This is the rank's other stream, if it has two.
        self._recent = b""  # the end of the finished lines
        self._is_ticking = False
        self._is_open = True
        self._is_paused = False  # because a writer is full
        self._last_read_at = 0.0
        ends = None
        if pty and outlet and (ends := outlet.open_pty(rank)):
            from oarlock.launcher.output import screen

            self._lines = screen.Screen(partial(outlet.size_for, rank), not outlet.is_terminal)
        self.is_pty = ends is not None
        self._read_end, self.write_end = ends or os.pipe()
        os.set_blocking(self._read_end, False)
        loop.watch(self._read_end, self._on_readable)

    @property
    def active_at(self) -> float:
        """When the rank last wrote. While the agent keeps it from writing, it counts as active."""
        if self._is_paused:
            return time.monotonic()
        return self._last_read_at

    @property
    def is_shown(self) -> bool:
        return self._outlet is not None

    @property
    def is_drawing(self) -> bool:
        return self._lines.is_drawing()

    def recent(self) -> list[str]:
        """Return the last few lines, including the unfinished one."""
        unfinished = b"\n".join(self._lines.unfinished().rows)
        text = plain(self._recent + unfinished).decode(errors="replace")
        lines = text.splitlines()
        first_line_may_be_cut = len(self._recent) == _RECENT_SIZE
        if first_line_may_be_cut and text.count("\n") > 1:
            return lines[1:]
        return lines

    def forget_recent(self) -> None:
        """Keep the lines so far out of any report. In a pool, they belong to an earlier call."""
        self._recent = b""

    def drain(self) -> None:
        """Read all that is in the pipe now, however far behind the console is."""
        # The bound matters, because the rank may write as fast as this reads.
        total = 0
        while self._is_open and total < _LARGEST_PIPE and (count := self._read()):
            total += count

    def add(self, text: bytes, *, console: bool) -> None:
        """Log whole lines that came from the rank by another way, such as its traceback.

        With `console`, they are shown too.
        """
        if not isinstance(self._lines, Lines):  # What the rank has drawn came before this text.
            self._pass_on(self._lines.end_display())
        self._logs.write(self._rank, text)
        if console and self._outlet:
            self._outlet.write_lines(self._rank, Block(text, text))

    def renumber(self, rank: int, outlet: Outlet | None) -> None:
        """Go on as the stream of another rank."""
        if self._outlet:
            self._outlet.show_unfinished(self._rank, self._number, Lines().unfinished)
            if outlet is None:
                self._outlet.forget_pty(self._read_end)
        self._rank = rank
        self._outlet = outlet

    def finish_lines(self) -> None:
        """Pass on whatever is unfinished, as if its line had ended. The stream goes on."""
        if isinstance(self._lines, Lines) or not self._lines.is_idle():
            self._pass_on(self._lines.finish())

    def settle(self) -> None:
        """Finish the rows of a display that seems to have ended, as other output follows it."""
        if not isinstance(self._lines, Lines) and self._lines.seems_to_have_ended():
            self._pass_on(self._lines.end_display())

    def close(self) -> None:
        """Stop reading, and pass on the last line even if it is unfinished."""
        if self._is_open:
            self._is_open = False
            self._loop.unwatch(self._read_end)
            if self._outlet:
                self._outlet.forget_pty(self._read_end)
            os.close(self._read_end)
            self._pass_on(self._lines.finish())

    def _on_readable(self) -> None:
        writers = [self._logs.writer]
        if self._outlet:
            writers.append(self._outlet.writer)
        for writer in writers:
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
        except OSError as error:
            if error.errno != errno.EIO:  # That is how a pseudo-terminal ends.
                raise
            data = b""
        if not data:
            self.close()
            return 0
        if self.is_pty:
            # It gives at most 4 KiB at a time, and large blocks are passed on much faster.
            with contextlib.suppress(OSError):
                while len(data) < _READ_SIZE and (more := os.read(self._read_end, _READ_SIZE)):
                    data += more
        self._last_read_at = time.monotonic()
        if self.sibling:
            self.sibling.settle()
        self._pass_on(self._lines.feed(data))
        may_draw = self.is_pty or b"\r" in data
        if may_draw and not self._is_ticking:
            self._is_ticking = True
            self._loop.after(_TICK, partial(self._tick, 1))
        return len(data)

    def _pass_on(self, block: Block) -> None:
        for line in reversed(block.taken_back):
            self._recent = self._recent.removesuffix(line + b"\n")
        self._recent = (self._recent + block.terminal[-_RECENT_SIZE:])[-_RECENT_SIZE:]
        self._logs.write(self._rank, block.file)
        if self._outlet:
            self._outlet.show_unfinished(self._rank, self._number, self._lines.unfinished)
            self._outlet.write_lines(self._rank, block)

    def _tick(self, count: int) -> None:
        """Write what the rank is drawing to files, so that whoever follows one sees it move."""
        if not self._is_open:
            return
        if not isinstance(self._lines, Lines):
            self._pass_on(self._lines.tick())
        self._is_ticking = self._lines.is_drawing()
        if self._is_ticking:
            is_new_bar = count == 1 and not self.is_pty
            if is_new_bar or count % _TICKS_PER_SNAPSHOT == 0:
                self._pass_on(Block(file=self._lines.snapshot()))
            self._loop.after(_TICK, partial(self._tick, count + 1))
