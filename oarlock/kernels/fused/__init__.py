"""This package holds fused kernels, which do in one pass what would take many array operations.

This module has the optimizer steps. A step runs as a CUDA kernel for arrays on a GPU, as a loop
in steps.c for NumPy arrays, or in NumPy if the C extension was not built. The first two share
their formulas, which are in formulas.h. gpu_ops.py has fused kernels for some ops of a network.
"""

import functools
from collections.abc import Sequence
from importlib import import_module, resources
from typing import Any, NamedTuple

import numpy as np

from oarlock.kernels.backends.nccl import cuda


class Scalars(NamedTuple):
    """These are the numbers that an optimizer step uses. formulas.h shows how."""

    rate: float  # the learning rate; for Adam, it includes the bias correction
    decay: float = 0.0  # L2 regularisation: this share of the weight is added to the gradient
    keep: float = 1.0  # AdamW's weight decay: the weight is multiplied by this
    first: float = 0.0  # the momentum, Adam's beta1, or what Adagrad's sum starts from
    second: float = 0.0  # Adam's beta2
    epsilon: float = 0.0  # Adam's epsilon, including the bias correction
    l1: float = 0.0  # L1 regularisation: this times the weight's sign is added to the gradient


class CudaSource(NamedTuple):
    """These are the pieces of source code from which CuPy builds an `ElementwiseKernel`."""

    inputs: str
    outputs: str
    body: str
    preamble: str


# Each kind of step keeps this many state arrays, of the same shape as the weights.
STATES = {"sgd": 0, "momentum": 1, "nesterov": 1, "adagrad": 1, "adam": 2}


def step(kind: str, weights: Any, gradients: Any, states: Sequence[Any], scalars: Scalars) -> None:
    """Do one optimizer step, which updates the weights and the states in place.

    `kind` is a key of `STATES`. All arrays must be contiguous, and have the same dtype and shape.
    """
    if weights.dtype.itemsize < 4:
        raise TypeError(f"an optimizer needs float32 or float64 parameters, not {weights.dtype}")
    if not isinstance(weights, np.ndarray):
        _cuda_kernel(kind)(gradients, *map(weights.dtype.type, scalars), weights, *states)
        return
    native = _native()
    if native:
        native.step(kind, scalars, weights, gradients, *states)
    else:
        step_in_numpy(kind, weights, gradients, states, scalars)


def step_in_numpy(
    kind: str, weights: Any, gradients: Any, states: Sequence[Any], scalars: Scalars
) -> None:
    """Do what `step` does, with the formulas of formulas.h written in NumPy."""
    rate, decay, keep, first, second, epsilon, l1 = scalars
    gradients = gradients + decay * weights + l1 * np.sign(weights)
    if kind == "sgd":
        update = gradients
    elif kind == "adagrad":
        (squares,) = states
        squares += gradients * gradients
        update = gradients / (np.sqrt(first + squares) + epsilon)
    elif kind == "adam":
        mean, mean_square = states
        mean[...] = first * mean + (1 - first) * gradients
        mean_square[...] = second * mean_square + (1 - second) * gradients * gradients
        update = mean / (np.sqrt(mean_square) + epsilon)
    else:
        (velocity,) = states
        velocity[...] = first * velocity + gradients
        if kind == "nesterov":
            update = gradients + first * velocity
        else:
            update = velocity
    weights[...] = keep * weights - rate * update


def cuda_source(kind: str) -> CudaSource:
    """Return the source of a step's CUDA kernel. Its body is one macro from formulas.h."""
    inputs = ("gradient", *Scalars._fields)
    outputs = ("w", "m", "v")[: 1 + STATES[kind]]
    return CudaSource(
        inputs=", ".join(f"T {name}" for name in inputs),
        outputs=", ".join(f"T {name}" for name in outputs),
        body=f"{kind.upper()}(T, sqrt)",
        preamble=resources.files(__name__).joinpath("formulas.h").read_text(),
    )


@functools.cache
def _cuda_kernel(kind: str) -> Any:
    source = cuda_source(kind)
    return cuda.load_cupy().ElementwiseKernel(
        source.inputs, source.outputs, source.body, f"oarlock_{kind}", preamble=source.preamble
    )


@functools.cache
def _native() -> Any:
    """Return the extension module that is built from steps.c, or None if it was not built."""
    try:
        return import_module(f"{__name__}._steps")
    except ImportError:
        return None
