"""Metrics, as in `paddle.metric`. The classes add up over batches, and count on the host."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from oarlock.graph.devices import as_numpy
from oarlock.graph.ops.metrics import area_under_curve, bucket_counts
from oarlock.graph.ops.selection import topk
from oarlock.graph.tensor import Tensor, as_array

__all__ = ["Accuracy", "Auc", "Metric", "accuracy"]


def accuracy(input: Any, label: Any, k: int = 1) -> Any:
    """Return the share of rows whose label is among their `k` best classes, in either mode."""
    if input.ndim != 2 or label.shape[1:] not in ([], [1]) or label.dtype.kind not in "iu":
        raise ValueError(
            f"accuracy needs scores [samples, classes] and a class number for each sample, not "
            f"{input.shape} and {label.dtype}{label.shape}"
        )
    _, best = topk(input, k)
    return (best == label.reshape([-1, 1])).astype("float32").sum(1).mean()


def _on_host(value: Any) -> Any:
    return as_numpy(as_array(value))


class Metric:
    """The base of metrics. A subclass defines `update`, `accumulate`, `reset` and `name`."""

    def compute(self, *args: Any) -> Any:
        """Turn a model's outputs and the labels into the arguments of `update`."""
        return args


class _Counter(Metric):
    """A metric whose state is some arrays of counts."""

    _counts: dict[str, Any]

    def reset(self) -> None:
        """Forget all batches."""
        self._counts = {name: np.zeros_like(each) for name, each in self._counts.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the counts. Those of several ranks can be added up, and then set again."""
        return copy.deepcopy(self._counts)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        given = {name: _on_host(each) for name, each in state_dict.items()}
        shapes = {name: each.shape for name, each in self._counts.items()}
        if {name: each.shape for name, each in given.items()} != shapes:
            raise ValueError(f"the state is not that of this {type(self).__name__}")
        self._counts = {name: each.astype(np.int64) for name, each in given.items()}

    def _rank_state(self) -> dict[str, Any]:
        """Return what a checkpoint keeps for each rank."""
        return self.state_dict()


class Accuracy(_Counter):
    """For each `k` in `topk`, the share of samples whose label is among the `k` best classes."""

    def __init__(self, topk: Sequence[int] = (1,), name: str | None = None) -> None:
        if not np.iterable(topk) or min(topk, default=0) < 1:
            raise ValueError(f"topk lists numbers of at least 1, as in (1, 5), not {topk!r}")
        self.topk = topk
        self._name = name or "acc"
        self._counts = {"correct": np.zeros(len(topk), np.int64), "samples": np.zeros(1, np.int64)}

    def compute(self, pred: Any, label: Any) -> Tensor:
        """Return 1 where a sample's best, second best, ... class is its label, and else 0.

        `pred` has the classes on its last axis. `label` holds class numbers, or is one-hot.
        """
        scores = _on_host(pred)
        labels = _on_host(label)
        if labels.shape == scores.shape and scores.shape[-1] > 1:
            labels = labels.argmax(-1)
        if scores.ndim < 2 or labels.size != scores[..., 0].size:
            raise ValueError(
                f"predictions of the shape {list(scores.shape)} need a label for each row of "
                f"classes, not the shape {list(labels.shape)}"
            )
        if max(self.topk) == 1:
            best = scores.argmax(-1, keepdims=True)
        else:
            best = np.argsort(-scores, axis=-1, kind="stable")[..., : max(self.topk)]
        return Tensor((best == labels.reshape(*scores.shape[:-1], 1)).astype(np.float32))

    def update(self, correct: Any) -> float | list[float]:
        """Count what `compute` has returned, and return the accuracy of that batch alone."""
        hits = _on_host(correct)
        counts = np.array([np.count_nonzero(hits[..., :k]) for k in self.topk])
        samples = hits[..., 0].size
        self._counts = {
            "correct": self._counts["correct"] + counts,
            "samples": self._counts["samples"] + samples,
        }
        return _shares(counts, samples)

    def accumulate(self) -> float | list[float]:
        """Return the accuracy so far, or a list of them if `topk` has several numbers."""
        return _shares(self._counts["correct"], self._counts["samples"].item())

    def name(self) -> list[str]:
        if max(self.topk) == 1:
            return [self._name]
        return [f"{self._name}_top{k}" for k in self.topk]


def _shares(counts: Any, total: int) -> float | list[float]:
    shares: list[float] = (counts / max(total, 1)).tolist()
    if len(shares) == 1:
        return shares[0]
    return shares


class Auc(_Counter):
    """The area under the ROC curve of a classifier of two classes, from buckets of its scores."""

    def __init__(self, curve: str = "ROC", num_thresholds: int = 4095, name: str = "auc") -> None:
        if curve != "ROC":
            raise ValueError(f"the only curve is 'ROC', not {curve!r}")
        if num_thresholds < 1:
            raise ValueError(f"num_thresholds must be at least 1, not {num_thresholds}")
        self._num_thresholds = num_thresholds
        self._name = name
        self._counts = {
            "positives": np.zeros(num_thresholds + 1, np.int64),
            "negatives": np.zeros(num_thresholds + 1, np.int64),
        }

    def update(self, preds: Any, labels: Any) -> None:
        """Count a batch. Column 1 of `preds` is each sample's chance of being positive."""
        scores = _on_host(preds)
        if scores.ndim < 2 or scores.shape[1] < 2:
            raise ValueError(
                f"preds needs a column for each class, not the shape {list(scores.shape)}; "
                "pass concat([1 - p, p], axis=1)"
            )
        chances = scores[:, 1].reshape(-1).astype(np.promote_types(scores.dtype, np.float32))
        is_positive = _on_host(labels).reshape(-1) != 0
        if len(chances) != len(is_positive):
            raise ValueError(f"there are {len(chances)} predictions, but {len(is_positive)} labels")
        positives, negatives = bucket_counts(np, chances, is_positive, self._num_thresholds)
        self._counts = {
            "positives": self._counts["positives"] + positives,
            "negatives": self._counts["negatives"] + negatives,
        }

    def accumulate(self) -> float:
        """Return the area for all batches so far."""
        return float(area_under_curve(np, self._counts["positives"], self._counts["negatives"]))

    def name(self) -> str:
        return self._name
