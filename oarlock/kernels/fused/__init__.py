"""Optimizer steps, each as one pass over flat arrays: in C, as a CUDA kernel, or else in NumPy."""

import functools
from collections.abc import Sequence
from importlib import import_module, resources
from typing import Any, NamedTuple

import numpy as np

from oarlock.kernels.backends.nccl import cuda


class Scalars(NamedTuple):
    """formulas.h says how each step uses them."""

    rate: float
    decay: float = 0.0
    keep: float = 1.0
    first: float = 0.0
    second: float = 0.0
    epsilon: float = 0.0


STATES = {"sgd": 0, "momentum": 1, "nesterov": 1, "adam": 2}  # arrays beside the weights


def step(kind: str, weights: Any, gradients: Any, states: Sequence[Any], scalars: Scalars) -> None:
    """Changes the weights and the states. All are contiguous, and of one dtype and shape."""
    if weights.dtype.itemsize < 4:
        raise TypeError(f"an optimizer needs float32 or float64 parameters, not {weights.dtype}")
    if not isinstance(weights, np.ndarray):
        _cuda_kernel(kind)(gradients, *map(weights.dtype.type, scalars), weights, *states)
    elif native := _native():
        native.step(kind, scalars, weights, gradients, *states)
    else:
        step_in_numpy(kind, weights, gradients, states, scalars)


def step_in_numpy(kind: str, w: Any, gradients: Any, states: Sequence[Any], by: Scalars) -> None:
    g = gradients + by.decay * w
    if kind == "adam":
        m, v = states
        m[...] = by.first * m + (1 - by.first) * g
        v[...] = by.second * v + (1 - by.second) * g * g
        g = m / (np.sqrt(v) + by.epsilon)
    elif kind != "sgd":
        (m,) = states
        m[...] = by.first * m + g
        g = g + by.first * m if kind == "nesterov" else m
    w[...] = by.keep * w - by.rate * g


def cuda_source(kind: str) -> tuple[str, str, str, str]:
    """What an ElementwiseKernel is made of: its inputs, its outputs, its body and a preamble."""
    inputs = ", ".join(f"T {name}" for name in ("gradient", *Scalars._fields))
    outputs = ", ".join(f"T {name}" for name in "wmv"[: 1 + STATES[kind]])
    formulas = resources.files(__name__).joinpath("formulas.h").read_text()
    return inputs, outputs, f"{kind.upper()}(T, sqrt)", formulas


@functools.cache
def _cuda_kernel(kind: str) -> Any:
    *parts, preamble = cuda_source(kind)
    return cuda.load_cupy().ElementwiseKernel(*parts, f"oarlock_{kind}", preamble=preamble)


@functools.cache
def _native() -> Any:
    try:
        return import_module(f"{__name__}._steps")
    except ImportError:
        return None
