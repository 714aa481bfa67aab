"""Functions of one number, and so the activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.graph.dispatch import apply, checked
from oarlock.graph.ops.layout import cast
from oarlock.graph.table import Kernel, Positive, define, example
from oarlock.graph.value import method
from oarlock.kernels.fused import gpu_ops


def as_float(x: Any) -> Any:
    return x if checked(x).dtype.kind == "f" else cast(x, "float32")


def _unary(
    name: str, kernel: Kernel, slope: Kernel, x: Any = (4, 3), floats: bool = True
) -> Callable[[Any], Any]:
    """`slope(xp, y, x)` is the derivative."""
    op = define(name, kernel, lambda xp, g, y, x: g * slope(xp, y, x), examples=[example(x)])

    def function(x: Any) -> Any:
        return apply(op, as_float(x) if floats else x)

    function.__name__ = function.__qualname__ = name
    return method()(function)


def logistic(xp: Any, x: Any) -> Any:
    small = xp.exp(-xp.abs(x))  # which cannot overflow
    return xp.where(x >= 0, xp.ones_like(x), small) / (1 + small)


_POSITIVE = Positive((4, 3))
exp = _unary("exp", lambda xp, x: xp.exp(x), lambda xp, y, x: y)
log = _unary("log", lambda xp, x: xp.log(x), lambda xp, y, x: 1 / x, _POSITIVE)
sqrt = _unary("sqrt", lambda xp, x: xp.sqrt(x), lambda xp, y, x: 0.5 / y, _POSITIVE)
square = _unary("square", lambda xp, x: x * x, lambda xp, y, x: x + x, floats=False)
abs = _unary("abs", lambda xp, x: xp.abs(x), lambda xp, y, x: xp.sign(x), floats=False)
tanh = _unary("tanh", lambda xp, x: xp.tanh(x), lambda xp, y, x: 1 - y * y)
sigmoid = _unary("sigmoid", logistic, lambda xp, y, x: y * (1 - y))
softplus = _unary(
    "softplus", lambda xp, x: xp.logaddexp(x, xp.zeros_like(x)), lambda xp, y, x: logistic(xp, x)
)
silu = _unary(
    "silu", lambda xp, x: x * logistic(xp, x), lambda xp, y, x: y + logistic(xp, x) * (1 - y)
)


def _relu_gradient(xp: Any, g: Any, y: Any, x: Any) -> Any:
    if gpu_ops.can_fuse(g):
        return gpu_ops.relu_gradient(g, y)
    return g * (y > 0)


RELU = define("relu", lambda xp, x: xp.maximum(x, 0), _relu_gradient, examples=[example((4, 3))])


@method()
def relu(x: Any) -> Any:
    return apply(RELU, as_float(x))


LEAKY_RELU = define(
    "leaky_relu",
    lambda xp, x, *, slope: xp.where(x > 0, x, x * slope),
    lambda xp, g, y, x, *, slope: xp.where(x >= 0, g, g * slope),
    examples=[example((4, 3), slope=0.1)],
)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    return apply(LEAKY_RELU, as_float(x), slope=float(negative_slope))


_FAR = 6.0  # erfc is below 1e-16 from here


@functools.cache
def _erfc_series(degree: int) -> list[float]:
    """erfc(z) * exp(z * z), as a polynomial in u = (6 - 5z) / (6 + 3z), which runs from -1 to 1."""

    def scaled(u: float) -> float:
        z = 6 * (1 - u) / (5 + 3 * u)
        return math.erfc(z) * math.exp(z * z)

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled), degree)
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(series)[::-1]]


def _normal_cdf(xp: Any, x: Any) -> Any:
    """NumPy has no erf."""
    z = xp.minimum(xp.abs(x) * math.sqrt(0.5), _FAR)
    u, total = (6 - 5 * z) / (6 + 3 * z), xp.zeros_like(x)
    for coefficient in _erfc_series(20 if x.dtype.itemsize == 8 else 9):
        total *= u
        total += coefficient
    tail = 0.5 * total * xp.exp(-z * z)
    return xp.where(x < 0, tail, 1 - tail)


_gelu = _unary(
    "gelu",
    lambda xp, x: x * _normal_cdf(xp, x),
    lambda xp, y, x: _normal_cdf(xp, x) + x * xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
)


def gelu(x: Any, approximate: bool | str = False) -> Any:
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be a bool, 'none' or 'tanh', not {approximate!r}")
    if approximate in (True, "tanh"):
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return _gelu(x)
