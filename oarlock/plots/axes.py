"""Maps times and values to places in a drawing, and draws the axes with round numbers on them."""

import math
from xml.etree.ElementTree import Element

from oarlock.plots.markup import LEFT, RIGHT, add_label, add_rule

_MOST_TIME_TICKS = 10
# Each of these is a unit's name, its seconds, and the steps that are round in it.
_TIME_UNITS = (
    ("s", 1, (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30)),
    ("min", 60, (1, 2, 5, 10, 15, 30)),
    ("h", 3600, (1, 2, 3, 6, 12)),
    ("d", 86400, (1, 2, 7, 14, 30, 100, 1000, 10_000)),
)


class TimeAxis:
    """The time since the job's start."""

    HEIGHT = 24

    def __init__(self, start: float, end: float) -> None:
        self.start = start
        self.end = max(end, start + 0.01)

    def x(self, time: float) -> float:
        share = (time - self.start) / (self.end - self.start)
        return LEFT + min(max(share, 0), 1) * (RIGHT - LEFT)

    def draw(self, svg: Element, top: float, bottom: float) -> None:
        length = self.end - self.start
        unit, seconds, step = next(
            (unit, seconds, step)
            for unit, seconds, steps in _TIME_UNITS
            for step in steps
            if length / (step * seconds) <= _MOST_TIME_TICKS
        )
        for index in range(int(length / (step * seconds)) + 1):
            x = self.x(self.start + index * step * seconds)
            add_rule(svg, x, top, x, bottom + 4)
            add_label(svg, x, bottom + 14, f"{index * step:g} {unit}", "middle")


class ValueAxis:
    """Begins at zero, so that the heights of two lines can be compared."""

    def __init__(self, highest: float, top: float, bottom: float, ticks: int = 4) -> None:
        rough = highest / ticks
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough)
        self.ticks: list[float] = [step * index for index in range(math.ceil(highest / step) + 1)]
        self._top = top
        self._bottom = bottom

    def y(self, value: float) -> float:
        return self._bottom - value / self.ticks[-1] * (self._bottom - self._top)
