"""The ops and functions that layers are made of."""

from collections.abc import Sequence
from typing import Any

from oarlock.graph import rules
from oarlock.graph.dispatch import apply, as_shape, checked
from oarlock.graph.ops.arithmetic import matmul
from oarlock.graph.ops.indexing import LOOKUP
from oarlock.graph.ops.layout import axes_of, unsqueeze
from oarlock.graph.ops.selection import where
from oarlock.graph.ops.sources import rand_like
from oarlock.graph.ops.unary import as_float
from oarlock.graph.rules import Shape
from oarlock.graph.table import Positive, define, example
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


def _dropout(xp: Any, x: Any, noise: Any, *, p: float, training: bool, upscale: bool) -> Any:
    if not training and upscale:
        return x
    if not training:
        return x * (1 - p)
    scale = 1.0
    if upscale and p < 1:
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
    examples=[
        example((4, 3), Positive((4, 3)), p=0.7, training=True, upscale=True),
        example((4, 3), Positive((4, 3)), p=0.7, training=False, upscale=False),
    ],
)


def dropout(
    x: Any, p: float = 0.5, *, training: bool = True, mode: str = "upscale_in_train"
) -> Any:
    """In training, zero each element with probability `p`, and divide the others by 1 - p.

    The mode "downscale_in_infer" does not divide, and multiplies by 1 - p outside training instead.
    """
    if not 0 <= p <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p!r}")
    if mode not in ("upscale_in_train", "downscale_in_infer"):
        raise ValueError(f"mode must be 'upscale_in_train' or 'downscale_in_infer', not {mode!r}")
    upscale = mode == "upscale_in_train"
    if p == 0 or (upscale and not training):
        return x
    if not training:
        return x * (1 - p)
    return apply(DROPOUT, x, rand_like(x), p=float(p), training=True, upscale=upscale)


def channel_axis(x: Any, data_format: str) -> int:
    """Return the axis of the channels: the second for a format like "NCL", the last for "NLC"."""
    if checked(x).ndim < 2:
        raise ValueError(f"the input needs axes for the batch and the channels, unlike {x.shape}")
    if data_format in ("NC", "NCL", "NCHW", "NCDHW"):
        return 1
    if data_format in ("NLC", "NHWC", "NDHWC"):
        return int(x.ndim) - 1
    raise ValueError(f"data_format must be like 'NCL' or 'NLC', not {data_format!r}")


def prelu(x: Any, weight: Any, data_format: str = "NCHW") -> Any:
    """Work like `leaky_relu` with trained slopes: one in all, or one for each channel."""
    if checked(weight).shape == [1]:
        slopes = weight.reshape([])
    else:
        slopes = unsqueeze(weight, [-1] * (x.ndim - 1 - channel_axis(x, data_format)))
    return where(x > 0, x, x * slopes)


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
