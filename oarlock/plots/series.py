"""Turns a job's samples into what the plots show, and finds the ranks that differ from the rest."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from oarlock.env.rank_id import RankId, name_ranks
from oarlock.records.samples import S, Sample, WaitSample, merge
from oarlock.text import percent, share

COLUMNS = 300  # The job's time is divided into so many equal periods.
MOST_LINES = 8  # With more ranks than this, only the outliers get a line of their own.

_MOST_OUTLIERS = 6
_OUTLIER_SHARE = 0.25  # An outlier differs from the median rank by this share of the median.
_LATE_SHARE = 0.1  # So much of the job's end is also judged by itself, where a leak shows most.

# This has a value for each column, or None where the rank did not run.
Series = list[float | None]


def size(value: float) -> str:
    if value >= 999.5e6:
        return f"{value / 1e9:.3g} GB"
    return f"{value / 1e6:.3g} MB"


class Kind(NamedTuple):
    """Something that is measured."""

    title: str
    noun: str
    field: str  # This is the name of a field of its samples.
    is_mean: bool  # A sample has the mean over its time. Otherwise it has the peak.
    write: Callable[[float], str]
    noise: float  # A smaller difference between ranks means nothing.


_MEMORY = Kind("Memory", "memory", "memory_bytes", False, size, 20e6)
_GPU_MEMORY = Kind("GPU memory", "GPU memory", "gpu_memory_bytes", False, size, 1e8)
_CPU = Kind("CPU (100% is one core)", "CPU", "cpu_percent", True, percent, 15)
_WAITS = Kind("Time spent waiting for other ranks", "waiting", "wait_share", True, share, 0.15)


class RankSummary(NamedTuple):
    """The fields' names are keys of `oarlock report --json`."""

    mean_cpu_percent: float
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int
    wait_share: float | None


class Outlier(NamedTuple):
    value: float
    median: float
    is_late: bool  # It differs at the job's end, and the two figures are of that time.


class Metric:
    """One kind of measurement, for all ranks."""

    def __init__(self, kind: Kind, series: dict[int, Series], totals: dict[int, float]) -> None:
        self.kind = kind
        self.series = series
        self.totals = totals  # These are each rank's peak or mean.
        self.is_crowded = len(series) > MOST_LINES
        # Parameter servers do other work than trainers, so they are not compared with them.
        trainers = [rank for rank in series if not RankId.from_number(rank).is_server]
        self.median = self.across(trainers or list(series), statistics.median)
        self._all_outliers = self._find_outliers(trainers)
        self.outliers = dict(list(self._all_outliers.items())[:_MOST_OUTLIERS])

    def across(self, ranks: Sequence[int], combine: Callable[[list[float]], float]) -> Series:
        """Combine these ranks' values in each column."""
        result: Series = [None] * COLUMNS
        for index, column in enumerate(zip(*(self.series[rank] for rank in ranks), strict=True)):
            if values := [value for value in column if value is not None]:
                result[index] = combine(values)
        return result

    def findings(self) -> list[str]:
        """Say in sentences which ranks differ from the rest."""
        write = self.kind.write
        named = list(self.outliers.items())[:3]
        sentences = []
        for rank, outlier in named:
            when = "on average"
            if outlier.is_late:
                when = "towards the end"
            what = f"used {write(outlier.value)} of {self.kind.noun}"
            if self.kind is _WAITS:
                what = f"waited for others {write(outlier.value)} of the time"
            who = name_ranks([rank]).capitalize()
            sentences.append(f"{who} {what} {when}, and the median rank {write(outlier.median)}.")
        if others := list(self._all_outliers)[len(named) :]:
            who = f"{len(others)} more ranks"
            if len(others) <= 2 * _MOST_OUTLIERS:
                who = name_ranks(others)
            sentences.append(f"Also far from the median: {who}.")
        return sentences

    def _find_outliers(self, ranks: Sequence[int]) -> dict[int, Outlier]:
        """Return the outliers, the furthest first. Of two ranks, neither can be the odd one."""
        if len(ranks) < 3:
            return {}
        found = {}
        for rank in ranks:
            pairs = [
                (value, median)
                for value, median in zip(self.series[rank], self.median, strict=True)
                if value is not None and median is not None
            ]
            late = pairs[-max(1, int(len(pairs) * _LATE_SHARE)) :]
            overall, at_end = _compare(pairs, is_late=False), _compare(late, is_late=True)
            if self._is_far(at_end) and _distance(at_end) > 1.5 * _distance(overall):
                found[rank] = at_end
            elif self._is_far(overall):
                found[rank] = overall
        return dict(sorted(found.items(), key=lambda item: -_distance(item[1])))

    def _is_far(self, outlier: Outlier) -> bool:
        return _distance(outlier) > max(_OUTLIER_SHARE * outlier.median, self.kind.noise)


def _compare(pairs: Sequence[tuple[float, float]], is_late: bool) -> Outlier:
    values, medians = zip(*pairs, strict=True)
    return Outlier(statistics.fmean(values), statistics.fmean(medians), is_late)


def _distance(outlier: Outlier) -> float:
    return abs(outlier.value - outlier.median)


class Usage:
    """What all ranks have used between two times. The samples must be ordered by time."""

    def __init__(
        self,
        samples: Sequence[Sample],
        start: float,
        end: float,
        wait_samples: Sequence[WaitSample] = (),
    ) -> None:
        self.start = start
        self.end = max(end, start + 0.01)
        self.metrics: list[Metric] = []
        used = self._add_metrics(samples, [_MEMORY, _GPU_MEMORY, _CPU])
        waited = self._add_metrics(wait_samples, [_WAITS])
        self.summaries: dict[int, RankSummary] = {}
        for rank, whole in used.items():
            wait_share = None
            if rank in waited:
                wait_share = round(waited[rank].wait_share, 3)
            self.summaries[rank] = RankSummary(
                round(whole.cpu_percent, 1), whole.memory_bytes, whole.gpu_memory_bytes, wait_share
            )

    def findings(self) -> list[str]:
        return [sentence for metric in self.metrics for sentence in metric.findings()]

    def _add_metrics(self, samples: Sequence[S], kinds: Sequence[Kind]) -> dict[int, S]:
        """Return one sample for each rank, which stands for the whole job."""
        groups: defaultdict[int, defaultdict[int, list[S]]] = defaultdict(lambda: defaultdict(list))
        for sample in samples:
            groups[sample.rank][self._column_of(sample.time)].append(sample)
        columns = {
            rank: {column: merge(group) for column, group in groups[rank].items()}
            for rank in sorted(groups)
        }
        wholes = {rank: merge(list(own.values())) for rank, own in columns.items()}
        for kind in kinds:
            totals = {rank: getattr(whole, kind.field) for rank, whole in wholes.items()}
            if any(totals.values()) or (totals and kind.is_mean):
                series = {rank: self._series(own, kind) for rank, own in columns.items()}
                self.metrics.append(Metric(kind, series, totals))
        return wholes

    def _column_of(self, time: float) -> int:
        share = (time - self.start) / (self.end - self.start)
        return min(max(round(share * (COLUMNS - 1)), 0), COLUMNS - 1)

    def _series(self, samples: Mapping[int, S], kind: Kind) -> Series:
        """Join a rank's samples with straight lines, except over a time when it did not run."""
        series: Series = [None] * COLUMNS
        last_column = -1
        last = None
        for column, sample in samples.items():
            value = series[column] = getattr(sample, kind.field)
            # A sample covers the time since the one before, unless the rank has restarted.
            if last and sample.time - last.time < 1.05 * sample.seconds + 0.05:
                slope = (value - getattr(last, kind.field)) / (column - last_column)
                for between in range(last_column + 1, column):
                    series[between] = value - slope * (column - between)
            elif kind.is_mean:
                first_column = max(self._column_of(sample.time - sample.seconds), last_column + 1)
                series[first_column:column] = [value] * (column - first_column)
            last_column, last = column, sample
        return series
