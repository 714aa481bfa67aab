"""The losses, and the ops that they need."""

import math
from typing import Any

import numpy as np

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, checked
from oarlock.graph.ops import reductions
from oarlock.graph.ops.indexing import LOOKUP, check_ids, check_integers, one_hot
from oarlock.graph.ops.layout import cast, squeeze, unsqueeze
from oarlock.graph.ops.neural import LOG_SOFTMAX, SOFTMAX, log_softmax
from oarlock.graph.ops.unary import abs, log, softplus, square
from oarlock.graph.rules import Rule, Shape
from oarlock.graph.table import Fraction, Ids, define, example
from oarlock.kernels.fused import gpu_ops

# Adding this keeps the logarithm of a probability of 0 finite. Paddle's softmax gives no less.
_SMALLEST_PROBABILITY = math.exp(-64)


def _cross_entropy(xp: Any, x: Any, labels: Any, *, ignore: int) -> Any:
    """Return each sample's loss, from its logits and its class. An ignored label's loss is 0."""
    if labels.shape != x.shape[:-1]:
        raise ValueError("the labels do not fit")
    if xp is not np:
        check_integers(labels, "label")
        if gpu_ops.can_fuse(x):
            return gpu_ops.cross_entropy(x, labels, ignore)
        return gpu_ops.cross_entropy(x.astype("float32"), labels, ignore).astype(x.dtype)
    is_counted = labels != ignore
    labels = labels * is_counted  # An ignored label may be out of range, so class 0 replaces it.
    check_ids(labels, x.shape[-1], "label")
    chosen = xp.take_along_axis(LOG_SOFTMAX.kernel(xp, x, axis=(-1,)), labels[..., None], -1)
    return xp.where(is_counted, -chosen[..., 0], xp.zeros((), x.dtype))


def _cross_entropy_gradient(
    xp: Any, grad: Any, out: Any, x: Any, labels: Any, *, ignore: int
) -> Any:
    if gpu_ops.can_fuse(x):
        return gpu_ops.cross_entropy_gradient(grad, x, labels, ignore)
    is_label = labels[..., None] == xp.arange(x.shape[-1])
    is_counted = labels != ignore
    return (SOFTMAX.kernel(xp, x, axis=(-1,)) - is_label) * (grad * is_counted)[..., None]


def _cross_entropy_rule(x: Shape, labels: Shape, **_: object) -> Rule:
    samples = rules.factors(len(x) - 1)
    return Rule(((*samples, "class"), samples), samples)


CROSS_ENTROPY = define(
    "softmax_with_cross_entropy",
    _cross_entropy,
    _cross_entropy_gradient,
    None,
    rule=_cross_entropy_rule,
    examples=[example((5, 3), Ids((5,), 3), ignore=1)],
)


def _reduced(losses: Any, reduction: str) -> Any:
    if reduction == "mean":
        return reductions.mean(losses)
    if reduction == "sum":
        return reductions.sum(losses)
    if reduction == "none":
        return losses
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")


def cross_entropy(
    input: Any,
    label: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
) -> Any:
    """Return the cross entropy of logits, or of probabilities without `use_softmax`.

    The last axis runs over the classes. `label` holds each sample's class, with or without a last
    axis of length 1. With `soft_label`, it holds a probability for each class instead.
    `label_smoothing` spreads that share of each label evenly over the classes. `weight` has a
    factor for each class, and makes the mean a weighted one.
    """
    classes = checked(input).shape[-1]
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}")
    if weight is not None and checked(weight).shape != [classes]:
        raise ValueError(f"weight must have the shape [{classes}], not {weight.shape}")
    # As in Paddle, smoothing takes a label that has the input's shape for probabilities.
    is_soft = soft_label or (label_smoothing > 0 and checked(label).shape == input.shape)
    has_last_axis = checked(label).ndim == input.ndim
    if has_last_axis and not is_soft:
        label = squeeze(label, -1)

    shares = None  # of each sample in the mean, unless they are equal
    if is_soft:
        losses, shares = _soft_losses(input, label, weight, use_softmax, label_smoothing)
    elif label_smoothing or not use_softmax:
        is_counted = label != ignore_index
        targets = cast(one_hot(label * is_counted, classes), input.dtype)
        losses, shares = _soft_losses(input, targets, weight, use_softmax, label_smoothing)
        losses = losses * is_counted
        if shares is not None:
            shares = shares * is_counted
    else:
        losses = apply(CROSS_ENTROPY, input, label, ignore=ignore_index)
        if weight is not None:
            is_counted = label != ignore_index
            shares = apply(LOOKUP, weight, label * is_counted) * is_counted

    if shares is not None:
        losses = losses * shares
    elif reduction == "mean" and ignore_index >= 0 and not is_soft:
        # If `ignore_index` is negative, Paddle counts the ignored labels in the mean too.
        shares = cast(label != ignore_index, input.dtype)
    if reduction == "mean" and shares is not None:
        total = shares.sum()
        return losses.sum() / (total + (total == 0))
    if reduction == "none" and (has_last_axis or label_smoothing):
        losses = unsqueeze(losses, -1)
    return _reduced(losses, reduction)


def _soft_losses(
    input: Any, targets: Any, weight: Any, use_softmax: bool, smoothing: float
) -> tuple[Any, Any]:
    """Return each sample's loss against probabilities, and its weight or None."""
    if smoothing:
        targets = (1 - smoothing) * targets + smoothing / input.shape[-1]
    if use_softmax:
        logarithms = log_softmax(input)
    else:
        logarithms = log(input + _SMALLEST_PROBABILITY)
    losses = -(targets * logarithms).sum(-1)
    if weight is None:
        return losses, None
    return losses, (targets * weight).sum(-1)


def square_error_cost(input: Any, label: Any) -> Any:
    """Return the squared difference of each element, with no reduction."""
    return square(input - label)


def mse_loss(input: Any, label: Any, reduction: str = "mean") -> Any:
    """Return the squared differences, by default as their mean."""
    return _reduced(square_error_cost(input, label), reduction)


def l1_loss(input: Any, label: Any, reduction: str = "mean") -> Any:
    """Return the absolute differences, by default as their mean."""
    return _reduced(abs(input - label), reduction)


def _binary_cross_entropy(xp: Any, x: Any, label: Any) -> Any:
    if x.shape != label.shape:
        raise ValueError("the labels do not fit")
    if xp is np and not ((x >= 0) & (x <= 1)).all():
        raise ValueError(
            f"binary_cross_entropy takes probabilities from 0 to 1, not {x.min()} to {x.max()}; "
            "for logits use binary_cross_entropy_with_logits"
        )
    # The limits on the logarithms here, and on the divisor in the gradient, are Paddle's.
    with np.errstate(divide="ignore"):
        return (label - 1) * xp.maximum(xp.log(1 - x), -100) - label * xp.maximum(xp.log(x), -100)


def _same_shapes(x: Shape, label: Shape) -> Rule:
    dims = rules.factors(len(x))
    return Rule((dims, dims), dims)


BINARY_CROSS_ENTROPY = define(
    "bce_loss",
    _binary_cross_entropy,
    lambda xp, grad, out, x, label: grad * (x - label) / xp.maximum((1 - x) * x, 1e-12),
    rule=_same_shapes,
    examples=[example(Fraction((4, 3)), Fraction((4, 3)))],
)


def binary_cross_entropy(
    input: Any, label: Any, weight: Any = None, reduction: str = "mean"
) -> Any:
    """Return the cross entropy of probabilities and labels of one shape, times any weights."""
    losses = apply(BINARY_CROSS_ENTROPY, input, cast(label, checked(input).dtype))
    if weight is not None:
        losses = losses * weight
    return _reduced(losses, reduction)


def binary_cross_entropy_with_logits(logit: Any, label: Any, *, reduction: str = "mean") -> Any:
    return _reduced(softplus(logit) - logit * label, reduction)


def log_loss(input: Any, label: Any, epsilon: float = 1e-4) -> Any:
    """Return each probability's negative log likelihood. `epsilon` keeps the logarithms finite."""
    return -label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)
