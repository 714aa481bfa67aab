"""CUDA kernels for the ops that would take many launches, or a host wait, as calls of CuPy.

Each gives the same result as the op's general form in graph/ops/, which the tests compare it with.
"""

import functools
import math
from typing import Any

import numpy as np

from oarlock.kernels.backends.nccl import cuda
from oarlock.kernels.fused import ids as id_checks


def can_fuse(x: Any) -> bool:
    """Say whether the array is on a GPU, and of a type in which these kernels can compute."""
    return not isinstance(x, np.ndarray | np.generic) and x.dtype.char in "fd"


@functools.cache
def _elementwise(name: str, inputs: str, body: str) -> Any:
    kind = cuda.load_cupy().ElementwiseKernel
    return kind(inputs, "T result", body, f"oarlock_{name}", preamble=id_checks.PREAMBLE)


def lookup(table: Any, ids: Any) -> Any:
    """Return `table[ids]`. A bad id gives a row of zeros, and an error later."""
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
    return kernel(table, ids, width, *id_checks.arguments(ids, len(table), "id"), rows)


def relu_gradient(g: Any, y: Any) -> Any:
    return _elementwise("relu_gradient", "T g, Y y", "result = g * T(y > 0)")(g, y)


def dropout(x: Any, noise: Any, p: float, scale: float) -> Any:
    kernel = _elementwise(
        "dropout", "T x, N noise, N p, T scale", "result = x * T(noise >= p) * scale"
    )
    return kernel(x, noise, noise.dtype.type(p), x.dtype.type(scale))


@functools.cache
def _sum_of_powers() -> Any:
    kind = cuda.load_cupy().ReductionKernel
    return kind(
        "T x, T peak", "T total", "exp(x - peak)", "a + b", "total = a", "0", "oarlock_exps"
    )


def _softmax_terms(x: Any) -> tuple[Any, Any]:
    """Return each row's largest value, and its sum of exp(x - that), both with a last axis of 1."""
    peak = x.max(-1, keepdims=True)
    return peak, _sum_of_powers()(x, peak, axis=-1, keepdims=True)


def cross_entropy(x: Any, labels: Any, ignore: int) -> Any:
    """Return each row's loss. A bad label gives a loss of zero, and an error later."""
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
    kernel = _elementwise(
        "cross_entropy_gradient",
        "T x, T peak, T total, G g, L label, int64 ignore, int64 count",
        """
        T error = exp(x - peak) / total - T(i % count == (long long)label);
        result = error * (T(g) * T((long long)label != ignore));
        """,
    )
    return kernel(x, *_softmax_terms(x), g[..., None], labels[..., None], ignore, x.shape[-1])
