"""This module has CUDA kernels for the ops that are slow when they are written as CuPy calls.

As CuPy calls, these ops would launch many kernels, or would make the host wait for the GPU. Each
kernel gives the same result as the op's general form in graph/ops/, and the tests compare the two.

In a CuPy kernel, a one-letter type such as `T` stands for the argument's dtype, `i` is the index
of the output element, and the kernel itself indexes an argument that is marked `raw`.
"""

import functools
import math
from typing import Any

import numpy as np

from oarlock.kernels.backends.nccl import cuda
from oarlock.kernels.fused import ids as id_checks


def can_fuse(x: Any) -> bool:
    """Return whether these kernels can take the array: it is float32 or float64, and on a GPU."""
    return not isinstance(x, np.ndarray | np.generic) and x.dtype.char in "fd"


@functools.cache
def _elementwise(name: str, inputs: str, body: str) -> Any:
    """Return a kernel that runs `body` to compute each element of one output, called `result`."""
    return cuda.load_cupy().ElementwiseKernel(
        inputs, "T result", body, f"oarlock_{name}", preamble=id_checks.PREAMBLE
    )


def lookup(table: Any, ids: Any) -> Any:
    """Return `table[ids]`. An id that is out of range gives zeros, and an error later."""
    kernel = _elementwise(
        "lookup",
        f"raw T table, raw I ids, int64 width, {id_checks.PARAMETERS}",
        """
        long long id = ids[i / width];
        result = is_valid(id, count, check, report) ? table[id * width + i % width] : T(0);
        """,
    )
    rows = cuda.load_cupy().empty((*ids.shape, *table.shape[1:]), table.dtype)
    width = math.prod(table.shape[1:])
    check = id_checks.arguments(ids, len(table), "id")
    return kernel(table, ids, width, *check, rows)


def relu_gradient(g: Any, y: Any) -> Any:
    """Return the gradient of ReLU's input, given its output `y` and that output's gradient `g`."""
    kernel = _elementwise("relu_gradient", "T g, Y y", "result = g * T(y > 0)")
    return kernel(g, y)


def dropout(x: Any, noise: Any, p: float, scale: float) -> Any:
    """Return zero where `noise` is below `p`, and `x * scale` elsewhere."""
    kernel = _elementwise(
        "dropout", "T x, N noise, N p, T scale", "result = x * T(noise >= p) * scale"
    )
    return kernel(x, noise, noise.dtype.type(p), x.dtype.type(scale))


@functools.cache
def _sum_of_exponentials() -> Any:
    """Return a kernel that sums `exp(x - peak)` along an axis."""
    return cuda.load_cupy().ReductionKernel(
        "T x, T peak", "T total", "exp(x - peak)", "a + b", "total = a", "0", "oarlock_exps"
    )


def _softmax_terms(x: Any) -> tuple[Any, Any]:
    """Return each row's largest value `peak`, and each row's sum of `exp(x - peak)`.

    Subtracting the peak keeps `exp` from overflowing. Both results keep a last axis of length 1.
    """
    peak = x.max(-1, keepdims=True)
    return peak, _sum_of_exponentials()(x, peak, axis=-1, keepdims=True)


def cross_entropy(x: Any, labels: Any, ignore: int) -> Any:
    """Return the loss of each row of logits, which is zero where the label equals `ignore`.

    A label that is out of range also gives a loss of zero, and an error later.
    """
    kernel = _elementwise(
        "cross_entropy",
        f"raw T x, T peak, T total, L label, int64 ignore, {id_checks.PARAMETERS}",
        """
        bool counts = (long long)label != ignore && is_valid(label, count, check, report);
        result = counts ? log(total) - (x[i * count + (long long)label] - peak) : T(0);
        """,
    )
    peak, total = _softmax_terms(x)
    check = id_checks.arguments(labels, x.shape[-1], "label")
    return kernel(x, peak[..., 0], total[..., 0], labels, ignore, *check)


def cross_entropy_gradient(g: Any, x: Any, labels: Any, ignore: int) -> Any:
    """Return the gradient of the logits `x`, given the gradient `g` of each row's loss."""
    kernel = _elementwise(
        "cross_entropy_gradient",
        "T x, T peak, T total, G g, L label, int64 ignore, int64 count",
        """
        T error = exp(x - peak) / total - T(i % count == (long long)label);
        result = error * (T(g) * T((long long)label != ignore));
        """,
    )
    peak, total = _softmax_terms(x)
    return kernel(x, peak, total, g[..., None], labels[..., None], ignore, x.shape[-1])
