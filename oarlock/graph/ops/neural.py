"""The ops and functions that layers and losses are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, as_shape, checked
from oarlock.graph.ops import reductions
from oarlock.graph.ops.arithmetic import matmul, maximum
from oarlock.graph.ops.indexing import LOOKUP, check_ids, check_integers
from oarlock.graph.ops.layout import axes_of, cast, squeeze, unsqueeze
from oarlock.graph.ops.sources import rand_like
from oarlock.graph.ops.unary import abs, as_float, log, softplus, square
from oarlock.graph.rules import Rule, Shape
from oarlock.graph.table import Ids, Positive, define, example
from oarlock.kernels.fused import gpu_ops


def _softmax(xp: Any, x: Any, *, axis: Shape) -> Any:
    powers = xp.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _softmax_gradient(xp: Any, grad: Any, out: Any, x: Any, *, axis: Shape) -> Any:
    return out * (grad - (grad * out).sum(axis, keepdims=True))


def _log_softmax(xp: Any, x: Any, *, axis: Shape) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))


def _log_softmax_gradient(xp: Any, grad: Any, out: Any, x: Any, *, axis: Shape) -> Any:
    return grad - xp.exp(out) * grad.sum(axis, keepdims=True)


SOFTMAX = define(
    "softmax",
    _softmax,
    _softmax_gradient,
    rule=rules.along,
    examples=[example((3, 4), axis=(1,))],
)
LOG_SOFTMAX = define(
    "log_softmax",
    _log_softmax,
    _log_softmax_gradient,
    rule=rules.along,
    examples=[example((3, 4), axis=(0,))],
)


def softmax(x: Any, axis: int = -1) -> Any:
    return apply(SOFTMAX, as_float(x), axis=axes_of(x, axis))


def log_softmax(x: Any, axis: int = -1) -> Any:
    return apply(LOG_SOFTMAX, as_float(x), axis=axes_of(x, axis))


def _standard_deviation(xp: Any, x: Any, axis: Shape, epsilon: float) -> Any:
    return xp.sqrt(x.var(axis, keepdims=True) + epsilon)


def _normalize(xp: Any, x: Any, *, axis: Shape, epsilon: float) -> Any:
    return (x - x.mean(axis, keepdims=True)) / _standard_deviation(xp, x, axis, epsilon)


def _normalize_gradient(
    xp: Any, grad: Any, out: Any, x: Any, *, axis: Shape, epsilon: float
) -> Any:
    centred = grad - grad.mean(axis, keepdims=True) - out * (grad * out).mean(axis, keepdims=True)
    return centred / _standard_deviation(xp, x, axis, epsilon)


LAYER_NORM = define(
    "layer_norm",
    _normalize,
    _normalize_gradient,
    rule=rules.along,
    examples=[example((3, 2, 4), axis=(1, 2), epsilon=1e-5)],
)


def layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    epsilon: float = 1e-5,
) -> Any:
    """Give the last axes of `x` mean 0 and variance 1, and then apply the weight and the bias."""
    shape = list(as_shape(normalized_shape))
    if checked(x).shape[-len(shape) :] != shape:
        raise ValueError(f"layer_norm over {shape} cannot take the shape {x.shape}")
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    result = apply(LAYER_NORM, x, axis=axes, epsilon=epsilon)
    if weight is not None:
        result = result * weight.reshape(shape)
    if bias is not None:
        result = result + bias.reshape(shape)
    return result


def _dropout(xp: Any, x: Any, noise: Any, *, p: float, training: bool) -> Any:
    if not training:
        return x
    scale = 0.0
    if p < 1:
        scale = 1 / (1 - p)
    if gpu_ops.can_fuse(x):
        return gpu_ops.dropout(x, noise, p, scale)
    is_kept = noise >= p
    return x * is_kept * scale


# The random numbers are an input, so that the gradient drops the same elements.
DROPOUT = define(
    "dropout",
    _dropout,
    lambda xp, grad, out, x, noise, **attrs: _dropout(xp, grad, noise, **attrs),
    None,
    when_testing={"training": False},
    examples=[example((4, 3), Positive((4, 3)), p=0.7, training=True)],
)


def dropout(x: Any, p: float = 0.5, *, training: bool = True) -> Any:
    """In training, zero each element with probability `p`, and divide the others by 1 - p."""
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p!r}")
    if not training or p == 0:
        return x
    return apply(DROPOUT, x, rand_like(x), p=float(p), training=True)


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """Return `x @ weight + bias`."""
    if bias is None:
        return matmul(x, weight)
    return matmul(x, weight) + bias


def embedding(x: Any, weight: Any, padding_idx: int | None = None) -> Any:
    """Return the rows of `weight` for the ids in `x`, with zeros for the id `padding_idx`."""
    rows = apply(LOOKUP, weight, x)
    if padding_idx is None:
        return rows
    return without_padding(rows, x, padding_idx % weight.shape[0])


def without_padding(rows: Any, ids: Any, padding_id: int) -> Any:
    """Zero the looked-up rows whose id is `padding_id`, which also zeroes their gradient."""
    is_real = unsqueeze(ids != padding_id, -1)
    return rows * is_real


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
    chosen = xp.take_along_axis(_log_softmax(xp, x, axis=(-1,)), labels[..., None], -1)
    return xp.where(is_counted, -chosen[..., 0], xp.zeros((), x.dtype))


def _cross_entropy_gradient(
    xp: Any, grad: Any, out: Any, x: Any, labels: Any, *, ignore: int
) -> Any:
    if gpu_ops.can_fuse(x):
        return gpu_ops.cross_entropy_gradient(grad, x, labels, ignore)
    one_hot = labels[..., None] == xp.arange(x.shape[-1])
    is_counted = labels != ignore
    return (_softmax(xp, x, axis=(-1,)) - one_hot) * (grad * is_counted)[..., None]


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
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
) -> Any:
    """Return the cross entropy of logits whose last axis runs over the classes.

    `label` holds each sample's class, with or without a last axis of length 1. With `soft_label`,
    it holds a probability for each class instead.
    """
    if soft_label:
        return _reduced(-(label * log_softmax(input)).sum(-1, keepdim=True), reduction)
    is_column = checked(label).ndim == checked(input).ndim
    if is_column:
        label = squeeze(label, -1)
    losses = apply(CROSS_ENTROPY, input, label, ignore=ignore_index)
    # If `ignore_index` is negative, Paddle counts the ignored labels in the mean too.
    if reduction == "mean" and ignore_index >= 0:
        total = losses.sum()
        count = cast(label != ignore_index, input.dtype).sum()
        return total / maximum(count, 1)
    if is_column:
        losses = unsqueeze(losses, -1)
    return _reduced(losses, reduction)


def square_error_cost(input: Any, label: Any) -> Any:
    """Return the squared difference of each element, with no reduction."""
    return square(input - label)


def mse_loss(input: Any, label: Any, reduction: str = "mean") -> Any:
    """Return the squared differences, by default as their mean."""
    return _reduced(square_error_cost(input, label), reduction)


def l1_loss(input: Any, label: Any, reduction: str = "mean") -> Any:
    """Return the absolute differences, by default as their mean."""
    return _reduced(abs(input - label), reduction)


def binary_cross_entropy_with_logits(logit: Any, label: Any, *, reduction: str = "mean") -> Any:
    return _reduced(softplus(logit) - logit * label, reduction)


def log_loss(input: Any, label: Any, epsilon: float = 1e-4) -> Any:
    """Return each probability's negative log likelihood. `epsilon` keeps the logarithms finite."""
    return -label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)
