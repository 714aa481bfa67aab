"""The layers and the losses as plain functions, under Paddle's module path."""

from oarlock.graph.ops.neural import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    dropout,
    embedding,
    l1_loss,
    layer_norm,
    linear,
    log_loss,
    log_softmax,
    mse_loss,
    softmax,
    square_error_cost,
)
from oarlock.graph.ops.unary import gelu, leaky_relu, relu, sigmoid, silu, softplus, tanh

__all__ = [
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
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "square_error_cost",
    "tanh",
]
