"""Cuts a flood of output, which would freeze the browser and fill the notebook's file.

Each rank may show a good deal at once, and a little more with every second. Of anything beyond
that, the cell gets a count and the last few lines once a second, and the last display at the end.
"""

from collections import deque
from collections.abc import Callable

from oarlock.env.spec import STDERR
from oarlock.launcher.notebook.merging import Item, Line
from oarlock.launcher.output.messages import Displayed, Printed
from oarlock.text import counted

# These sizes are in bytes. The ranks share the first of a pair, but each gets at least the second.
_TEXT_AT_ONCE, _LEAST_TEXT_AT_ONCE = 2 << 20, 128 << 10
_TEXT_PER_SECOND = 4000
_TAG_SIZE = 10
_DISPLAYS_AT_ONCE, _LEAST_DISPLAYS_AT_ONCE = 128 << 20, 8 << 20
_DISPLAYS_PER_SECOND = 128 << 10
_LEAST_DISPLAY_SIZE = 64 << 10  # Even the smallest display is much work for a browser.
_LONGEST_LAST_LINE = 1000

_LAST_LINES = 10
_INTERVAL = 1.0  # seconds


class _Allowance:
    def __init__(self, at_once: int, per_second: int) -> None:
        self._at_once = at_once
        self._per_second = per_second
        self._left = float(at_once)
        self._counted_at = 0.0

    def spend(self, size: int, now: float) -> bool:
        """Return False if nothing is left. An item of any size passes while something is."""
        earned = (now - self._counted_at) * self._per_second
        self._left = min(self._left + earned, self._at_once)
        self._counted_at = now
        if self._left <= 0:
            return False
        self._left -= size
        return True


class FloodGate:
    """Lets one of `size` ranks' output through. `advice` says where the user can find the rest."""

    def __init__(self, rank: int, size: int, advice: Callable[[], str]) -> None:
        self._rank = rank
        self._advice = advice
        self._text = _Allowance(max(_TEXT_AT_ONCE // size, _LEAST_TEXT_AT_ONCE), _TEXT_PER_SECOND)
        displays_at_once = max(_DISPLAYS_AT_ONCE // size, _LEAST_DISPLAYS_AT_ONCE)
        self._displays = _Allowance(displays_at_once, _DISPLAYS_PER_SECOND)
        self._last_lines: deque[Line] = deque(maxlen=_LAST_LINES)
        self._last_display: Displayed | None = None
        self._lines_held = 0  # Both counts are since the gate closed.
        self._displays_dropped = 0
        self._closed_at = 0.0

    @property
    def is_closed(self) -> bool:
        return bool(self._lines_held or self._displays_dropped)

    def pass_lines(self, printed: Printed, now: float) -> list[Item]:
        count = printed.lines.count(b"\n")
        if not self._lines_held and self._text.spend(len(printed.lines) + count * _TAG_SIZE, now):
            lines = printed.lines.split(b"\n")[:-1]
            return [Line(self._rank, printed.stream, line) for line in lines]
        for line in printed.lines.rsplit(b"\n", _LAST_LINES + 1)[-_LAST_LINES - 1 : -1]:
            if len(line) > _LONGEST_LAST_LINE:
                line = line[:_LONGEST_LAST_LINE] + b"..."
            self._last_lines.append(Line(self._rank, printed.stream, line))
        self._close(now)
        self._lines_held += count
        return []

    def pass_display(self, displayed: Displayed, now: float) -> list[Item]:
        if displayed.is_update:  # It adds nothing to the cell.
            return [displayed]
        if self._last_display:
            self._close(now)
            self._displays_dropped += 1
        self._last_display = displayed
        if self._displays.spend(max(len(displayed.bundle), _LEAST_DISPLAY_SIZE), now):
            return self.empty()
        return []

    def reopen(self, now: float) -> list[Item]:
        """If the gate has been closed for long enough, return what stands for all that it held."""
        if not self.is_closed or now < self._closed_at + _INTERVAL:
            return []
        items: list[Item] = []
        lines_dropped = self._lines_held - len(self._last_lines)
        for count, noun in (lines_dropped, "line"), (self._displays_dropped, "display"):
            if count:
                text = f"oarlock: too much output, so {counted(count, noun)} left out"
                items.append(Line(self._rank, STDERR, f"{text}{self._advice()}".encode()))
        items += self._last_lines
        self._last_lines.clear()
        self._lines_held = self._displays_dropped = 0
        return items

    def empty(self) -> list[Item]:
        """Reopen at once, and give up the last display too, which may be the cell's value."""
        items = self.reopen(float("inf"))
        if self._last_display:
            items.append(self._last_display)
            self._last_display = None
        return items

    def _close(self, now: float) -> None:
        if not self.is_closed:
            self._closed_at = now
