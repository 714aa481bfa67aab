"""The layers and the losses as plain functions, under Paddle's module path."""

from oarlock.graph.ops.batch_norm import batch_norm
from oarlock.graph.ops.indexing import one_hot
from oarlock.graph.ops.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    l1_loss,
    log_loss,
    mse_loss,
    square_error_cost,
)
from oarlock.graph.ops.neural import (
    dropout,
    embedding,
    layer_norm,
    linear,
    log_softmax,
    prelu,
    softmax,
)
from oarlock.graph.ops.unary import gelu, leaky_relu, relu, sigmoid, silu, softplus, tanh

__all__ = [
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_loss",
    "log_softmax",
    "mse_loss",
    "one_hot",
    "prelu",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "square_error_cost",
    "tanh",
]
