"""The ops that measure the area under the ROC curve, or AUC.

Samples are counted in buckets by their predicted probability, the positive and the negative ones
apart. Counts can be added up over batches and over ranks, and give the AUC of all those samples.
"""

from typing import Any

import numpy as np

from oarlock.graph import rules
from oarlock.graph.rules import Rule, Shape
from oarlock.graph.table import Ids, define, example


def bucket_counts(xp: Any, probabilities: Any, labels: Any, thresholds: int) -> Any:
    """Return the number of samples in each bucket: a row of positive ones, and one of negative.

    There are `thresholds + 1` buckets. As in Paddle, a label below 0 is in neither row.
    """
    is_probability = (probabilities >= 0) & (probabilities <= 1)
    if not is_probability.all():
        wrong = probabilities[~is_probability][0]
        raise ValueError(f"an AUC needs probabilities from 0 to 1, not {wrong}")
    buckets = (probabilities * thresholds).astype(np.int64)
    counts = xp.zeros((2, thresholds + 1), np.int64)
    for row, is_counted in enumerate([labels > 0, labels == 0]):
        if is_counted.any():  # CuPy cannot count an empty array.
            counts[row] = xp.bincount(buckets[is_counted], minlength=thresholds + 1)
    return counts


def area_under_curve(xp: Any, positives: Any, negatives: Any) -> Any:
    """Return the AUC, given two rows of counts. As in Paddle, it is 0 if either has no samples.

    The AUC is the share of the pairs of a positive and a negative sample in which the positive one
    has the higher probability. A pair within one bucket counts half.
    """
    positives = positives.astype(np.float64)
    negatives = negatives.astype(np.float64)
    negatives_below = negatives.cumsum() - negatives / 2
    pairs = positives.sum() * negatives.sum()
    return (positives * negatives_below).sum() / xp.maximum(pairs, 1)


def _counts_rule(probabilities: Shape, labels: Shape, *, thresholds: int) -> Rule:
    return Rule((("sample",), ("sample",)), (2, thresholds + 1), summed=["sample"])


BUCKET_COUNTS = define(
    "auc_buckets",
    bucket_counts,
    rule=_counts_rule,
    dtype=lambda *_, thresholds: np.int64,
    examples=[example(Ids((6,), 2), Ids((6,), 3), thresholds=3)],
)
AUC = define(
    "auc",
    area_under_curve,
    rule=lambda positives, negatives: Rule((("bucket",), ("bucket",)), ()),
    dtype=lambda *_: np.float64,
    examples=[example(Ids((5,), 4), Ids((5,), 7))],
)


def _slide(xp: Any, window: Any, counts: Any) -> Any:
    """Return a window in which a batch's counts have replaced those of the oldest batch.

    A window is flat, and laid out as in Paddle. It has a row of counts for each of the last
    batches, then the sum of those rows, and then one element that counts all batches so far.
    """
    window = window.copy()
    rows = window[:-1].reshape(-1, len(counts))
    if len(rows) == 1:  # A window with no rows but the sum never forgets a batch.
        rows[-1] += counts
        return window
    oldest = int(window[-1]) % (len(rows) - 1)
    rows[-1] += counts - rows[oldest]
    rows[oldest] = counts
    window[-1] += 1
    return window


SLIDE = define(
    "auc_window",
    _slide,
    rule=rules.unchanged,
    examples=[example(Ids((10,), 5), Ids((3,), 5))],
)
