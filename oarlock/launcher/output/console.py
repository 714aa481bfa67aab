"""The launcher's own stdout and stderr, where the ranks' lines appear behind a tag such as [0]."""

import contextlib
import errno
import fcntl
import os
import struct
import termios
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from oarlock.env.rank_id import RankId
from oarlock.env.spec import STDERR, STDOUT
from oarlock.launcher.base.loop import Callback, Loop
from oarlock.launcher.output.lines import Block, Unfinished
from oarlock.launcher.output.rows import expand_tabs
from oarlock.launcher.output.writer import Writer, advice

if TYPE_CHECKING:
    from oarlock.launcher.output.display import Display

UNTAGGED = -1  # This stands in for the rank of lines that another agent has tagged already.

# A function of this type takes text and an ANSI style such as "1;31", and returns the styled text.
Paint = Callable[[str, str], str]

_REDRAW_INTERVAL = 0.03  # seconds
_LAST_FLUSH = 2.0  # Once the job's time is up, its readers get this many seconds more.
_LAST_WORDS = 0.5  # After that, stderr gets this many to say what has been lost.
_USUAL_SIZE = 80, 24  # columns and rows, for a terminal that does not know its size

_BOLD = "1"
_RANK_COLOURS = (36, 32, 33, 35, 34)


class Outlet:
    """The launcher's stdout or its stderr, or both if they lead to the same place.

    A terminal also shows each rank's unfinished rows, such as progress bars or a prompt.
    """

    def __init__(self, loop: Loop, descriptor: int, writer: Writer, host: str) -> None:
        self.writer = writer
        self.is_terminal = os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
        self.gives_ptys = self.is_terminal
        self.colour = self.is_terminal and not os.environ.get("NO_COLOR")
        self._loop = loop
        self._descriptor = descriptor
        self._host = host
        self._size = self._measure()
        self._ptys: dict[int, int] = {}  # This maps our end of each pseudo-terminal to its rank.
        self._redraw_is_scheduled = False
        self._display: Display | None = None
        if self.is_terminal:
            from oarlock.launcher.output import display

            self._display = display.Display(self._size)

    def write(self, data: bytes) -> None:
        """Write whole lines as they are, above any unfinished rows."""
        if self._display:
            data = self._display.update(None, data)
        self.writer.write(self._descriptor, data)

    def write_lines(self, rank: int, block: Block) -> None:
        """Write a rank's whole lines, each behind its tag."""
        if not self._display:
            self.write(self._tagged(rank, block.file))
        elif block.terminal or block.taken_back:
            taken_back = [self._tag(rank) + expand_tabs(line) for line in block.taken_back]
            lines = self._tagged(rank, expand_tabs(block.terminal))
            self.writer.write(self._descriptor, self._display.update(rank, lines, taken_back))

    def show_unfinished(self, rank: int, stream: int, source: Callable[[], Unfinished]) -> None:
        """Have a terminal show what `source` returns, with the next lines or in a moment."""
        if not self._display:
            return
        self._display.set_unfinished((rank, stream), self._tag(rank), source)
        if not self._redraw_is_scheduled:
            self._redraw_is_scheduled = True
            self._loop.after(_REDRAW_INTERVAL, self._redraw)

    def freeze(self, frozen: bool, erase: bool) -> None:
        if self._display:
            if not erase:
                self._display.forget_rows()
            self._display.freeze(frozen)
            self.write(b"")

    def open_pty(self, rank: int) -> tuple[int, int] | None:
        """Return our end and the rank's end of a pseudo-terminal, or None if a pipe must do."""
        if not self.gives_ptys:
            return None
        try:
            ours, theirs = os.openpty()
        except OSError:  # The host has run out of them, or a container has no /dev/pts.
            return None
        modes = termios.tcgetattr(theirs)
        modes[1] &= ~termios.OPOST  # Otherwise each newline would get a carriage return.
        termios.tcsetattr(theirs, termios.TCSANOW, modes)
        self._ptys[ours] = rank
        self._set_size(ours)
        return ours, theirs

    def forget_pty(self, ours: int) -> None:
        self._ptys.pop(ours, None)

    def size_for(self, rank: int) -> os.terminal_size:
        """Return the room that a rank has beside its tag."""
        columns = self._size.columns - len(self._name(rank)) - 1
        return os.terminal_size((max(1, columns), self._size.lines))

    def follow_resize(self) -> None:
        """If the terminal has a new size, give it to the ranks' pseudo-terminals."""
        size = self._measure()
        if self._display and size != self._size:
            self._size = size
            self._display.resize(size)
            for ours in self._ptys:
                self._set_size(ours)

    def _measure(self) -> os.terminal_size:
        columns = lines = 0
        with contextlib.suppress(OSError):  # It is no terminal, or has hung up.
            columns, lines = os.get_terminal_size(self._descriptor)
        return os.terminal_size((columns or _USUAL_SIZE[0], lines or _USUAL_SIZE[1]))

    def _set_size(self, ours: int) -> None:
        columns, lines = self.size_for(self._ptys[ours])
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))

    def _name(self, rank: int) -> str:
        return f"{self._host} [{RankId.from_number(rank).tag}]".lstrip()

    def _tag(self, rank: int) -> bytes:
        if rank == UNTAGGED:
            return b""
        tag = self._name(rank).encode(errors="replace")
        if self.colour:
            colour = _RANK_COLOURS[rank % len(_RANK_COLOURS)]
            return b"\x1b[%dm%s\x1b[39m " % (colour, tag)
        return tag + b" "

    def _tagged(self, rank: int, lines: bytes) -> bytes:
        tag = self._tag(rank)
        if not lines or not tag:
            return lines
        # One replacement tags a whole block quickly, but leaves a tag after the last newline.
        return tag + lines.replace(b"\n", b"\n" + tag)[: -len(tag)]

    def _redraw(self) -> None:
        if self.writer.full:
            self.writer.when_idle(self._redraw)
            return
        self._redraw_is_scheduled = False
        self.write(b"")


class Console:
    """The launcher's stdout and stderr, and oarlock's own messages on them.

    `on_closed` is called when a reader closes its pipe. In a job of several hosts, pass `host`, so
    that every line says where it is from.
    """

    def __init__(self, loop: Loop, on_closed: Callback, host: str = "") -> None:
        self.lost_output = False  # whether some of stdout could not be written
        self._on_closed = on_closed
        self._prefix = f"{host} oarlock:".lstrip()
        self._loop = loop
        self._time_limit: tuple[float, float] | None = None  # when it began, and its length
        new_writer = partial(Writer, loop, self._on_write_error, of_lines=True)
        self.outlets = self._open_outlets(new_writer, host)

    def _open_outlets(self, new_writer: Callable[[], Writer], host: str) -> dict[int, Outlet]:
        stdout = Outlet(self._loop, STDOUT, new_writer(), host)
        if os.path.sameopenfile(STDOUT, STDERR):
            # One queue for one destination keeps the order, and keeps long lines whole.
            return {STDOUT: stdout, STDERR: stdout}
        return {STDOUT: stdout, STDERR: Outlet(self._loop, STDERR, new_writer(), host)}

    def say(self, message: str) -> None:
        """Print a message of oarlock's own on stderr, behind "oarlock:"."""
        self._print(f"{self._paint(self._prefix, _BOLD)} {message}")

    def show(self, compose: Callable[[Paint], str]) -> None:
        """Print the text that `compose` returns on stderr.

        `compose` is given a function that styles text, or leaves it plain if colour is not wanted.
        """
        self._print(compose(self._paint))

    def freeze(self, frozen: bool, erase: bool = True) -> None:
        """Stop or resume drawing unfinished rows, while a shell or a debugger has the terminal.

        Without `erase` the rows stay, which is for a shell that may have printed below them.
        """
        for outlet in self.outlets.values():
            outlet.follow_resize()  # A job that is suspended is not told of a new size.
            outlet.freeze(frozen, erase)

    def follow_resize(self) -> None:
        for outlet in self.outlets.values():
            outlet.follow_resize()

    def limit_waiting(self, seconds: float) -> None:
        """Let readers hold the launcher up only for so much more of the job's time."""
        self._time_limit = self._loop.clock.now(), seconds

    @property
    def is_out_of_time(self) -> bool:
        return self._time_left() == 0

    def flush(self, writers: Sequence[Writer], is_stopped: Callable[[], object]) -> bool:
        """Wait until the writers are done, however slow they are, unless the job is stopped.

        Return False if some output had to be left unwritten.
        """
        self.freeze(True)
        loop = self._loop
        for _ in range(2):  # A write that fails prints a message, which must be flushed in turn.
            loop.run_until(lambda: _are_idle(writers) or is_stopped(), self._time_left())
            loop.turn(0)
        if loop.run_until(partial(_are_idle, writers), _LAST_FLUSH):
            return True
        stderr = self.outlets[STDERR].writer
        if stderr.idle:
            if self.outlets[STDOUT].writer.idle:
                self.say("the end of the logs may be missing, as writing it took too long")
            else:
                self.say("the end of stdout is missing, as its reader did not take it in time")
            loop.run_until(partial(_are_idle, [stderr]), _LAST_WORDS)
        return False

    def _time_left(self) -> float | None:
        if self._time_limit is None:
            return None
        began, seconds = self._time_limit
        return max(0, seconds - self._loop.clock.since(began))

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
            self.say(
                f"cannot write to stdout ({error.strerror}), so the job goes on without it; "
                f"{advice(error)}"
            )


def _are_idle(writers: Sequence[Writer]) -> bool:
    """Return whether all writers are idle. If they are not, the loop will turn when they are."""
    busy = [writer for writer in writers if not writer.idle]
    for writer in busy:
        writer.wake_when_idle()
    return not busy
