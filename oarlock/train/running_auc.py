"""Adds an AUC to a program, with counts that stay in the scope from run to run."""

from typing import Any

from oarlock.graph import program
from oarlock.graph.dispatch import apply
from oarlock.graph.ops.arithmetic import ADD
from oarlock.graph.ops.metrics import AUC, BUCKET_COUNTS, SLIDE
from oarlock.graph.program import Variable
from oarlock.train.initializers import Constant
from oarlock.train.parameter import make_state


def auc(
    input: Any,
    label: Any,
    curve: str = "ROC",
    num_thresholds: int = 4095,
    topk: int = 1,
    slide_steps: int = 1,
) -> tuple[Variable, Variable, list[Variable]]:
    """Return the AUC of all runs so far, that of the last `slide_steps` runs, and their counts.

    The last column of `input` is the probability that the label is positive. The counts are four
    variables in the scope: the positive and the negative samples of the last runs, and then those
    of all runs. Set them to zero to begin again. As in Paddle, `topk` has no effect.
    """
    _check(input, label, curve, num_thresholds, slide_steps)
    block = program.default_main_program().global_block()
    name = program.unique_name("auc")
    buckets = num_thresholds + 1
    recent = []
    totals = []
    recent_rows = []
    total_rows = []
    with program.static_guard():
        counts = apply(BUCKET_COUNTS, input[:, -1], label.reshape([-1]), thresholds=num_thresholds)
        for row, kind in enumerate(["pos", "neg"]):
            batch = counts[row]
            total = _counter(f"{name}.stat_{kind}", [1, buckets])
            block.append(ADD, [total, batch], {}, output=total)
            totals.append(total)
            total_rows.append(total[0])

            window = _counter(f"{name}.batch_stat_{kind}", [(slide_steps + 1) * buckets + 1])
            block.append(SLIDE, [window, batch], {}, output=window)
            recent.append(window)
            recent_rows.append(window[slide_steps * buckets : -1])
        return apply(AUC, *total_rows), apply(AUC, *recent_rows), recent + totals


def _counter(name: str, shape: list[int]) -> Any:
    return make_state(name, shape, "int64", Constant())


def _check(input: Any, label: Any, curve: str, num_thresholds: int, slide_steps: int) -> None:
    if not isinstance(input, Variable) or not isinstance(label, Variable):
        raise TypeError("static.auc takes a program's variables; in eager mode, use metric.Auc")
    if input.ndim != 2 or input.dtype.kind != "f":
        raise ValueError(
            f"input must have a row of probabilities for each sample, unlike {input!r}"
        )
    if label.shape[1:] not in ([], [1]) or label.dtype.kind not in "iu":
        raise ValueError(f"label must have one integer for each sample, unlike {label!r}")
    if curve != "ROC":
        raise ValueError(f"the only curve is 'ROC', not {curve!r}")
    if num_thresholds < 1 or slide_steps < 0:
        raise ValueError("num_thresholds must be at least 1, and slide_steps at least 0")
