"""Draws a job's attempts, and below them each rank's processes, on the time axis."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from oarlock.env.rank_id import name_rank, name_ranks
from oarlock.plots.axes import TimeAxis
from oarlock.plots.charts import label_step
from oarlock.plots.markup import LEFT, RIGHT, add, add_label, new_drawing
from oarlock.records.history import Attempt, RankRun
from oarlock.text import printable

_COLOURS = {
    "running": "#3987e5",
    "succeeded": "#2f9e63",
    "survived": "#17a2a8",
    "failed": "#e5484d",
    "stopped": "#858d99",
    "lost": "#c98500",
}

_ATTEMPTS_TOP = 6
_ATTEMPTS_HEIGHT = 18
_RANKS_TOP = 34
_TALLEST_ROW = 16
_MOST_HEIGHT = 200  # The rows of many ranks share this.
_LABEL_HEIGHT = 16
_THINNEST_FAILURE = 4


class _Bar(NamedTuple):
    """Neighbouring ranks whose bars are equal are drawn as one."""

    left: int
    right: int
    state: str


def draw(attempts: Sequence[Attempt], status: str, axis: TimeAxis) -> Element:
    """`status` is the job's."""
    ranks = sorted({rank for attempt in attempts for rank in attempt.ranks})
    row = min(_TALLEST_ROW, _MOST_HEIGHT / len(ranks))
    bottom = _RANKS_TOP + row * len(ranks)
    svg = new_drawing(bottom + TimeAxis.HEIGHT, "The attempts and the ranks over time")
    axis.draw(svg, _ATTEMPTS_TOP, bottom)
    add_label(svg, LEFT - 8, _ATTEMPTS_TOP + _ATTEMPTS_HEIGHT / 2, "attempt", "end")
    step = label_step(len(ranks), _MOST_HEIGHT // _LABEL_HEIGHT + 1)
    for index in range(0, len(ranks), step):
        add_label(svg, LEFT - 8, _RANKS_TOP + (index + 0.5) * row, name_rank(ranks[index]), "end")
    states = set()
    for attempt in attempts:
        state = _state_of_attempt(attempt, status)
        _draw_attempt(svg, attempt, state, axis)
        states |= {state} | _draw_ranks(svg, attempt, state, ranks, row, axis)
    _name_culprits(svg, attempts, ranks, row, axis)
    for index, state in enumerate(each for each in _COLOURS if each in states):
        y = _ATTEMPTS_TOP + 8 + index * _LABEL_HEIGHT
        add(svg, "rect", x=RIGHT + 10, y=y - 5, width=10, height=10, fill=_COLOURS[state])
        add_label(svg, RIGHT + 24, y, state)
    return svg


def _state_of_attempt(attempt: Attempt, status: str) -> str:
    if attempt.failure:
        return "failed"
    if attempt.regroup:
        return "stopped"
    return status


def _state_of_rank(run: RankRun, attempt: Attempt, attempt_state: str) -> str:
    failure = attempt.failure
    if failure and run.rank in [failure["rank"], *failure["also_failed"]]:
        return "failed"
    if run.rank in attempt.kept:
        return "survived"
    if attempt_state in ("running", "lost") and run.returncode != 0:
        return attempt_state
    was_stopped = attempt_state == "stopped" or (failure and run.rank in failure["stopped"])
    if run.returncode == 0 and not was_stopped:
        return "succeeded"
    return "stopped"


def _draw_attempt(svg: Element, attempt: Attempt, state: str, axis: TimeAxis) -> None:
    left = axis.x(attempt.started)
    width = max(axis.x(attempt.ended or axis.end) - left - 1, 1)
    colour = _COLOURS[state]
    bar = add(svg, "rect", x=left, y=_ATTEMPTS_TOP, width=width, height=_ATTEMPTS_HEIGHT, rx=2)
    bar.attrib |= {"fill": colour, "fill-opacity": "0.25", "stroke": colour}
    result = attempt.regroup or state
    if attempt.failure:
        result = attempt.failure["summary"]
    add(bar, "title", printable(f"attempt {attempt.attempt}: {result}"))
    if width > 8 * len(str(attempt.attempt)) + 4:
        middle = _ATTEMPTS_TOP + _ATTEMPTS_HEIGHT / 2
        add_label(svg, left + width / 2, middle, str(attempt.attempt), "middle")


def _draw_ranks(
    svg: Element, attempt: Attempt, state: str, ranks: list[int], row: float, axis: TimeAxis
) -> set[str]:
    """Return the states that were drawn."""

    def bar_of(index: int) -> _Bar | None:
        run = attempt.ranks.get(ranks[index])
        if run is None:
            return None
        right = axis.x(run.ended or attempt.ended or axis.end)
        return _Bar(round(axis.x(run.started)), round(right), _state_of_rank(run, attempt, state))

    has_gaps = row >= _TALLEST_ROW / 4
    groups = []
    for bar, members in itertools.groupby(range(len(ranks)), bar_of):
        if bar and has_gaps:
            groups += [(bar, [index]) for index in members]
        elif bar:
            groups.append((bar, list(members)))
    # A failed rank is drawn last and never too thin, so that it shows among hundreds.
    for bar, indexes in sorted(groups, key=lambda group: group[0].state == "failed"):
        top = _RANKS_TOP + indexes[0] * row
        height = len(indexes) * row
        opacity = 0.55
        if has_gaps:
            height *= 0.85
        if bar.state == "failed":
            height = max(height, _THINNEST_FAILURE)
            opacity = 1
        width = max(bar.right - bar.left - 1, 1)
        shape = add(svg, "rect", x=bar.left, y=top, width=width, height=height, opacity=opacity)
        shape.attrib |= {"fill": _COLOURS[bar.state], "shape-rendering": "crispEdges"}
        add(shape, "title", f"{name_ranks(ranks[index] for index in indexes)}: {bar.state}")
    return {bar.state for bar, _ in groups}


def _name_culprits(
    svg: Element, attempts: Sequence[Attempt], ranks: list[int], row: float, axis: TimeAxis
) -> None:
    """Where not every rank has a label, name each attempt's culprit if there is room."""
    if row >= _TALLEST_ROW:
        return
    for attempt in attempts:
        right = axis.x(attempt.ended or axis.end)
        has_room = right - axis.x(attempt.started) > 70
        if has_room and attempt.failure and attempt.failure["rank"] in attempt.ranks:
            rank = attempt.failure["rank"]
            y = _RANKS_TOP + ranks.index(rank) * row - 9
            if y < _RANKS_TOP + 6:
                y += 22
            label = add_label(svg, right - 5, y, name_rank(rank), "end")
            label.attrib |= {"font-weight": "bold", "fill-opacity": "1"}
