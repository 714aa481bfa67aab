"""What layers and losses are made of."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, as_shape, checked
from oarlock.graph.ops import reductions
from oarlock.graph.ops.arithmetic import matmul, maximum
from oarlock.graph.ops.layout import LOOKUP, cast, check_ids, check_integers, squeeze, unsqueeze
from oarlock.graph.ops.sources import rand_like
from oarlock.graph.ops.unary import abs, as_float, softplus, square
from oarlock.graph.rules import Rule, Shape
from oarlock.graph.table import Ids, Positive, define, example
from oarlock.kernels.fused import gpu_ops


def _log_softmax(xp: Any, x: Any, *, axis: Shape) -> Any:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(axis, keepdims=True))


def _softmax(xp: Any, x: Any, *, axis: Shape) -> Any:
    powers = xp.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


SOFTMAX = define(
    "softmax",
    _softmax,
    lambda xp, g, y, x, *, axis: y * (g - (g * y).sum(axis, keepdims=True)),
    rule=rules.along,
    examples=[example((3, 4), axis=(1,))],
)
LOG_SOFTMAX = define(
    "log_softmax",
    _log_softmax,
    lambda xp, g, y, x, *, axis: g - xp.exp(y) * g.sum(axis, keepdims=True),
    rule=rules.along,
    examples=[example((3, 4), axis=(0,))],
)


def softmax(x: Any, axis: int = -1) -> Any:
    return apply(SOFTMAX, as_float(x), axis=reductions.axes_of(x, axis))


def log_softmax(x: Any, axis: int = -1) -> Any:
    return apply(LOG_SOFTMAX, as_float(x), axis=reductions.axes_of(x, axis))


def _deviation(xp: Any, x: Any, axis: Shape, epsilon: float) -> Any:
    return xp.sqrt(x.var(axis, keepdims=True) + epsilon)


def _normalize_gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: Shape, epsilon: float) -> Any:
    centred = g - g.mean(axis, keepdims=True) - y * (g * y).mean(axis, keepdims=True)
    return centred / _deviation(xp, x, axis, epsilon)


LAYER_NORM = define(
    "layer_norm",
    lambda xp, x, *, axis, epsilon: (
        (x - x.mean(axis, keepdims=True)) / _deviation(xp, x, axis, epsilon)
    ),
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
    shape = list(as_shape(normalized_shape))
    if checked(x).shape[-len(shape) :] != shape:
        raise ValueError(f"layer_norm over {shape} cannot take the shape {x.shape}")
    y = apply(LAYER_NORM, x, axis=tuple(range(x.ndim - len(shape), x.ndim)), epsilon=epsilon)
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _dropout(xp: Any, x: Any, noise: Any, *, p: float, training: bool) -> Any:
    if not training:
        return x
    scale = 1 / (1 - p) if p < 1 else 0.0
    if gpu_ops.can_fuse(x):
        return gpu_ops.dropout(x, noise, p, scale)
    return x * (noise >= p) * scale


DROPOUT = define(
    "dropout",
    _dropout,
    lambda xp, g, y, x, noise, **attrs: _dropout(xp, g, noise, **attrs),
    None,
    when_testing={"training": False},
    examples=[example((4, 3), Positive((4, 3)), p=0.7, training=True)],
)


def dropout(x: Any, p: float = 0.5, *, training: bool = True) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p!r}")
    return apply(DROPOUT, x, rand_like(x), p=float(p), training=True) if training and p else x


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return matmul(x, weight) if bias is None else matmul(x, weight) + bias


def embedding(x: Any, weight: Any, padding_idx: int | None = None) -> Any:
    rows = apply(LOOKUP, weight, x)
    if padding_idx is None:
        return rows
    return rows * unsqueeze(x != padding_idx % weight.shape[0], -1)


def _cross_entropy(xp: Any, x: Any, labels: Any, *, ignore: int) -> Any:
    if labels.shape != x.shape[:-1]:
        raise ValueError("the labels do not fit")
    if xp is not np:
        check_integers(labels, "label")
        if gpu_ops.can_fuse(x):
            return gpu_ops.cross_entropy(x, labels, ignore)
        return gpu_ops.cross_entropy(x.astype("float32"), labels, ignore).astype(x.dtype)
    counts = labels != ignore
    check_ids(labels := labels * counts, x.shape[-1], "label")
    chosen = xp.take_along_axis(_log_softmax(xp, x, axis=(-1,)), labels[..., None], -1)
    return xp.where(counts, -chosen[..., 0], xp.zeros((), x.dtype))


def _cross_entropy_gradient(xp: Any, g: Any, y: Any, x: Any, labels: Any, *, ignore: int) -> Any:
    if gpu_ops.can_fuse(x):
        return gpu_ops.cross_entropy_gradient(g, x, labels, ignore)
    error = _softmax(xp, x, axis=(-1,)) - (labels[..., None] == xp.arange(x.shape[-1]))
    return error * (g * (labels != ignore))[..., None]


CROSS_ENTROPY = define(
    "softmax_with_cross_entropy",
    _cross_entropy,
    _cross_entropy_gradient,
    None,
    rule=lambda x, labels, **_: Rule(((*(dims := rules.factors(len(x) - 1)), "class"), dims), dims),
    examples=[example((5, 3), Ids((5,), 3), ignore=1)],
)


def _reduced(losses: Any, reduction: str) -> Any:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses if reduction == "none" else getattr(losses, reduction)()


def cross_entropy(
    input: Any,
    label: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
) -> Any:
    """From logits, with the classes on the last axis."""
    if soft_label:
        return _reduced(-(label * log_softmax(input)).sum(-1, keepdim=True), reduction)
    as_column = checked(label).ndim == checked(input).ndim
    labels = squeeze(label, -1) if as_column else label
    losses = apply(CROSS_ENTROPY, input, labels, ignore=ignore_index)
    if reduction == "mean" and ignore_index >= 0:  # otherwise Paddle counts ignored labels too
        return losses.sum() / maximum(cast(labels != ignore_index, input.dtype).sum(), 1)
    return _reduced(unsqueeze(losses, -1) if as_column else losses, reduction)


def square_error_cost(input: Any, label: Any) -> Any:
    return square(input - label)


def mse_loss(input: Any, label: Any, reduction: str = "mean") -> Any:
    return _reduced(square_error_cost(input, label), reduction)


def l1_loss(input: Any, label: Any, reduction: str = "mean") -> Any:
    return _reduced(abs(input - label), reduction)


def binary_cross_entropy_with_logits(logit: Any, label: Any, *, reduction: str = "mean") -> Any:
    return _reduced(softplus(logit) - logit * label, reduction)
