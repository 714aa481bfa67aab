"""Functions that apply to each element by itself, which include the activations."""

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
    """Return `x` if it holds floats, and otherwise convert it to float32."""
    if checked(x).dtype.kind == "f":
        return x
    return cast(x, "float32")


def _unary(
    name: str,
    kernel: Kernel,
    derivative: Kernel,
    example_x: Any = (4, 3),
    needs_floats: bool = True,
) -> Callable[[Any], Any]:
    """Define an op from `kernel(xp, x)` and `derivative(xp, out, x)`, and return its function.

    The function also becomes a method of tensors and variables.
    """

    def gradient(xp: Any, grad: Any, out: Any, x: Any) -> Any:
        return grad * derivative(xp, out, x)

    op = define(name, kernel, gradient, examples=[example(example_x)])

    def function(x: Any) -> Any:
        if needs_floats:
            x = as_float(x)
        return apply(op, x)

    function.__name__ = function.__qualname__ = name
    return method()(function)


def _logistic(xp: Any, x: Any) -> Any:
    """Return 1 / (1 + exp(-x)), in a form whose exponential cannot overflow."""
    small = xp.exp(-xp.abs(x))
    return xp.where(x >= 0, xp.ones_like(x), small) / (1 + small)


_POSITIVE = Positive((4, 3))

exp = _unary("exp", lambda xp, x: xp.exp(x), lambda xp, out, x: out)
log = _unary("log", lambda xp, x: xp.log(x), lambda xp, out, x: 1 / x, example_x=_POSITIVE)
sqrt = _unary("sqrt", lambda xp, x: xp.sqrt(x), lambda xp, out, x: 0.5 / out, example_x=_POSITIVE)
square = _unary("square", lambda xp, x: x * x, lambda xp, out, x: x + x, needs_floats=False)
abs = _unary("abs", lambda xp, x: xp.abs(x), lambda xp, out, x: xp.sign(x), needs_floats=False)
sign = _unary("sign", lambda xp, x: xp.sign(x), lambda xp, out, x: 0, needs_floats=False)
tanh = _unary("tanh", lambda xp, x: xp.tanh(x), lambda xp, out, x: 1 - out * out)
sigmoid = _unary("sigmoid", _logistic, lambda xp, out, x: out * (1 - out))
softplus = _unary(
    "softplus",
    lambda xp, x: xp.logaddexp(x, xp.zeros_like(x)),
    derivative=lambda xp, out, x: _logistic(xp, x),
)
silu = _unary(
    "silu",
    lambda xp, x: x * _logistic(xp, x),
    derivative=lambda xp, out, x: out + _logistic(xp, x) * (1 - out),
)


def _relu_gradient(xp: Any, grad: Any, out: Any, x: Any) -> Any:
    if gpu_ops.can_fuse(grad):
        return gpu_ops.relu_gradient(grad, out)
    return grad * (out > 0)


RELU = define("relu", lambda xp, x: xp.maximum(x, 0), _relu_gradient, examples=[example((4, 3))])


@method()
def relu(x: Any) -> Any:
    return apply(RELU, as_float(x))


LEAKY_RELU = define(
    "leaky_relu",
    lambda xp, x, *, slope: xp.where(x > 0, x, x * slope),
    lambda xp, grad, out, x, *, slope: xp.where(x >= 0, grad, grad * slope),
    examples=[example((4, 3), slope=0.1)],
)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    return apply(LEAKY_RELU, as_float(x), slope=float(negative_slope))


_ERFC_CUTOFF = 6.0  # From here on, erfc is below 1e-16.


@functools.cache
def _erfc_coefficients(degree: int) -> list[float]:
    """Return a polynomial in u for erfc(z) * exp(z * z), with the highest power first.

    Here u = (6 - 5z) / (6 + 3z), which runs from 1 to -1 as z runs from 0 to the cutoff.
    """

    def scaled_erfc(u: float) -> float:
        z = 6 * (1 - u) / (5 + 3 * u)
        return math.erfc(z) * math.exp(z * z)

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(scaled_erfc), degree)
    coefficients: list[float] = np.polynomial.chebyshev.cheb2poly(series).tolist()
    return coefficients[::-1]


def _normal_cdf(xp: Any, x: Any) -> Any:
    """Return the standard normal distribution function, by a polynomial, as NumPy has no erf."""
    degree = 9
    if x.dtype.itemsize == 8:
        degree = 20
    z = xp.minimum(xp.abs(x) * math.sqrt(0.5), _ERFC_CUTOFF)
    u = (6 - 5 * z) / (6 + 3 * z)
    polynomial = xp.zeros_like(x)
    for coefficient in _erfc_coefficients(degree):
        polynomial *= u
        polynomial += coefficient
    tail = 0.5 * polynomial * xp.exp(-z * z)
    return xp.where(x < 0, tail, 1 - tail)


def _gelu_derivative(xp: Any, out: Any, x: Any) -> Any:
    return _normal_cdf(xp, x) + x * xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


_exact_gelu = _unary("gelu", lambda xp, x: x * _normal_cdf(xp, x), _gelu_derivative)


def gelu(x: Any, approximate: bool | str = False) -> Any:
    """Return the GELU of `x`: the exact one, or with True or "tanh" the usual approximation."""
    if approximate not in (False, True, "none", "tanh"):
        raise ValueError(f"approximate must be a bool, 'none' or 'tanh', not {approximate!r}")
    if approximate in (True, "tanh"):
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return _exact_gelu(x)
