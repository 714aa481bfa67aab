"""Cuts a flood of output, which would freeze the browser and fill the notebook's file.

Each rank may show a good deal at once, and a little more with every second. Of anything beyond
that, the cell gets a count and the last few items once a second.
"""

from collections import deque
from collections.abc import Callable

from oarlock.env.spec import STDERR
from oarlock.launcher.notebook.merging import Item, Line
from oarlock.launcher.output.messages import Displayed, Printed
from oarlock.text import counted

# These sizes are in bytes. The ranks share the first, but each gets at least the second.
_TEXT_AT_ONCE, _LEAST_TEXT_AT_ONCE = 2 << 20, 128 << 10
_TEXT_PER_SECOND = 4000
_TAG_SIZE = 10
_DISPLAYS_AT_ONCE = 64 << 20
_DISPLAYS_PER_SECOND = 1 << 20
_LEAST_DISPLAY_SIZE = 64 << 10  # Even the smallest display is much work for a browser.
_LONGEST_LAST_LINE = 1000

_LAST_ITEMS = 10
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
        self._displays = _Allowance(_DISPLAYS_AT_ONCE, _DISPLAYS_PER_SECOND)
        self._last: deque[Item] = deque(maxlen=_LAST_ITEMS)
        self._count = 0  # So many items have come since the gate closed.
        self._closed_at = 0.0

    @property
    def is_closed(self) -> bool:
        return bool(self._count)

    def pass_lines(self, printed: Printed, now: float) -> list[Item]:
        count = printed.lines.count(b"\n")
        if not self.is_closed and self._text.spend(len(printed.lines) + count * _TAG_SIZE, now):
            lines = printed.lines.split(b"\n")[:-1]
            return [Line(self._rank, printed.stream, line) for line in lines]
        for line in printed.lines.rsplit(b"\n", _LAST_ITEMS + 1)[-_LAST_ITEMS - 1 : -1]:
            if len(line) > _LONGEST_LAST_LINE:
                line = line[:_LONGEST_LAST_LINE] + b"..."
            self._last.append(Line(self._rank, printed.stream, line))
        self._hold(count, now)
        return []

    def pass_display(self, displayed: Displayed, now: float) -> list[Item]:
        if displayed.is_update:  # It adds nothing to the cell.
            return [displayed]
        size = max(len(displayed.bundle), _LEAST_DISPLAY_SIZE)
        is_flood = any(isinstance(item, Displayed) for item in self._last)
        if not is_flood and self._displays.spend(size, now):  # It may pass a flood of lines.
            return [*self.reopen(float("inf")), displayed]
        self._last.append(displayed)
        self._hold(1, now)
        return []

    def reopen(self, now: float) -> list[Item]:
        """If the gate has been closed for long enough, return what stands for all that it held."""
        if not self.is_closed or now < self._closed_at + _INTERVAL:
            return []
        items = list(self._last)
        if skipped := self._count - len(items):
            text = f"oarlock: too much output, so {counted(skipped, 'line')} left out"
            items.insert(0, Line(self._rank, STDERR, f"{text}{self._advice()}".encode()))
        self._last.clear()
        self._count = 0
        return items

    def _hold(self, count: int, now: float) -> None:
        if not self.is_closed:
            self._closed_at = now
        self._count += count
