"""Draws a recorded job as SVG, for the report's page and for a Job in a notebook.

A plotting library would cost every user a large dependency and a second of imports for two kinds
of chart. The drawings need no style sheet: text and axes take the colour of the text around them,
and the other colours stand out on both a light and a dark background.
"""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from oarlock.plots import charts, timeline
from oarlock.plots.axes import TimeAxis
from oarlock.plots.markup import add
from oarlock.plots.series import Usage as Usage
from oarlock.records.history import Attempt
from oarlock.records.jobs import RecordedJob


def draw(job: RecordedJob, attempts: Sequence[Attempt], usage: Usage, heading: str) -> Element:
    """Return an HTML element with all plots, each under a `heading` such as "h2"."""
    plots = Element("div", style="max-width: 960px; overflow-x: auto")
    if not any(attempt.ranks for attempt in attempts):
        return plots
    axis = TimeAxis(usage.start, usage.end)
    add(plots, heading, "Attempts and ranks")
    plots.append(timeline.draw(attempts, job.latest.status, axis))
    if not usage.metrics:
        add(plots, "p", "No rank has run long enough for its memory and CPU to be measured.")
    colours = charts.choose_colours(usage.metrics)
    for metric in usage.metrics:
        add(plots, heading, metric.kind.title)
        if findings := metric.findings():
            add(plots, "p", " ".join(findings), style="margin: 0 0 4px")
        plots.append(charts.over_time(metric, axis, colours))
        if metric.is_crowded:
            plots.append(charts.by_rank(metric, colours))
    return plots
