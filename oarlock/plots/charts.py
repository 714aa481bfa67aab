"""Draws one kind of measurement: over time, and for a job of many ranks also by rank."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from oarlock.env.rank_id import RankId, name_rank
from oarlock.plots.axes import TimeAxis, ValueAxis
from oarlock.plots.markup import LEFT, RIGHT, add, add_label, add_rule, new_drawing
from oarlock.plots.series import COLUMNS, Metric, Series

_COLOURS = ("#3987e5", "#d95926", "#199e70", "#9a6fe0", "#b39500", "#e0559a", "#22a5bd", "#a3714b")
_GREY = "#858d99"

_TOP = 10
_BOTTOM = 190
_BARS_TOP = 24
_BARS_BOTTOM = 84
_LABEL_HEIGHT = 15


class _Label(NamedTuple):
    y: float
    text: str
    colour: str


def choose_colours(metrics: Sequence[Metric]) -> dict[int, str]:
    """Give each rank that gets a line one colour for all charts."""
    ranks = dict.fromkeys(rank for metric in metrics for rank in _ranks_with_lines(metric))
    return dict(zip(ranks, itertools.cycle(_COLOURS)))


def _ranks_with_lines(metric: Metric) -> list[int]:
    if metric.is_crowded:
        return list(metric.outliers)
    return list(metric.series)


def over_time(metric: Metric, time_axis: TimeAxis, colours: Mapping[int, str]) -> Element:
    """Draw a line for each rank. Many ranks become a band, with lines for the outliers."""
    svg = new_drawing(_BOTTOM + TimeAxis.HEIGHT, f"{metric.kind.title} of each rank over time")
    highest = max(value or 0 for value in metric.across(list(metric.series), max))
    axis = ValueAxis(max(highest, metric.kind.noise), _TOP, _BOTTOM)
    time_axis.draw(svg, _TOP, _BOTTOM)
    _draw_values(svg, axis, metric)
    labels = []
    if metric.is_crowded:
        rest = [rank for rank in metric.series if rank not in metric.outliers]
        _draw_band(svg, axis, metric.across(rest, min), metric.across(rest, max))
        line = _draw_line(svg, axis, metric.median, _GREY, "median")
        labels += [line, _Label(line.y + 0.1, f"{len(rest)} ranks", "")]
    for rank in _ranks_with_lines(metric):
        labels.append(_draw_line(svg, axis, metric.series[rank], colours[rank], name_rank(rank)))
    _draw_labels(svg, labels)
    return svg


def by_rank(metric: Metric, colours: Mapping[int, str]) -> Element:
    """Draw a bar for each rank, which shows a pattern such as one slow host."""
    kind = metric.kind
    caption = f"Peak {kind.noun} by rank"
    if kind.is_mean:
        caption = f"Mean {kind.noun} by rank"
    svg = new_drawing(_BARS_BOTTOM + TimeAxis.HEIGHT, caption)
    add_label(svg, LEFT, _BARS_TOP - 12, caption)
    axis = ValueAxis(max(*metric.totals.values(), kind.noise), _BARS_TOP, _BARS_BOTTOM, ticks=2)
    _draw_values(svg, axis, metric)
    width = (RIGHT - LEFT) / len(metric.totals)
    for index, (rank, value) in enumerate(metric.totals.items()):
        x = LEFT + index * width
        top = min(axis.y(value), _BARS_BOTTOM - 2)  # The bar of an idle rank is still to be seen.
        bar = add(svg, "rect", x=x, y=top, width=width * 0.8, height=_BARS_BOTTOM - top)
        if rank in metric.outliers:
            bar.set("fill", colours[rank])
        else:
            bar.attrib |= {"fill": _GREY, "fill-opacity": "0.55"}
        add(bar, "title", f"{name_rank(rank)}: {kind.write(value)}")
        if index % label_step(len(metric.totals), 16) == 0:
            add_label(
                svg, x + width * 0.4, _BARS_BOTTOM + 12, RankId.from_number(rank).tag, "middle"
            )
    return svg


def label_step(count: int, most: int) -> int:
    """Return at every how many ranks to put a label. Jobs' sizes are usually powers of two."""
    step = 1
    while count > step * most:
        step *= 2
    return step


def _draw_values(svg: Element, axis: ValueAxis, metric: Metric) -> None:
    for value in axis.ticks:
        y = axis.y(value)
        add_rule(svg, LEFT, y, RIGHT, y)
        add_label(svg, LEFT - 8, y, metric.kind.write(value), "end")


def _stretches(axis: ValueAxis, series: Series) -> Iterator[list[str]]:
    """Yield the points of each part of a series that has no gap."""
    points = []
    for column, value in enumerate([*series, None]):
        if value is not None:
            x = LEFT + column * (RIGHT - LEFT) / (COLUMNS - 1)
            points.append(f"{x:.1f},{axis.y(value):.1f}")
        elif points:
            yield points
            points = []


def _draw_line(svg: Element, axis: ValueAxis, series: Series, colour: str, name: str) -> _Label:
    # The step of no length at the end makes a dot of a part that has only one point.
    path = "".join(f"M{' '.join(points)}h0" for points in _stretches(axis, series))
    line = add(svg, "path", d=path, fill="none", stroke=colour, stroke_width=2)
    line.attrib |= {"stroke-linejoin": "round", "stroke-linecap": "round"}
    add(line, "title", name)
    last = next(value for value in reversed(series) if value is not None)
    return _Label(axis.y(last), name, colour)


def _draw_band(svg: Element, axis: ValueAxis, lowest: Series, highest: Series) -> None:
    path = ""
    for low, high in zip(_stretches(axis, lowest), _stretches(axis, highest), strict=True):
        path += f"M{' '.join([*high, *reversed(low)])}Z"
    add(add(svg, "path", d=path, fill=_GREY, fill_opacity=0.3), "title", "lowest to highest")


def _draw_labels(svg: Element, labels: list[_Label]) -> None:
    """Name each line at its end, and move the names apart where they would overlap."""
    labels = sorted(labels, key=lambda label: label.y)
    heights = [label.y for label in labels]
    for index in range(1, len(heights)):
        heights[index] = max(heights[index], heights[index - 1] + _LABEL_HEIGHT)
    lowest: float = _BOTTOM
    for index in reversed(range(len(heights))):
        heights[index] = min(heights[index], lowest)
        lowest = heights[index] - _LABEL_HEIGHT
    for label, y in zip(labels, heights, strict=True):
        if label.colour:
            add(svg, "rect", x=RIGHT + 8, y=y - 1.5, width=12, height=3, fill=label.colour)
        else:  # This names the band.
            add(svg, "rect", x=RIGHT + 8, y=y - 5, width=12, height=10, fill=_GREY, opacity=0.3)
        add_label(svg, RIGHT + 24, y, label.text)
