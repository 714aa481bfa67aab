"""The C kernel's reductions in NumPy, bit for bit, for backends that must do without it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.kernels.arrays import dtypes
from oarlock.kernels.arrays.host import Array

_UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def combine(inputs: Sequence[Array], op: str, out: Array) -> None:
    """Reduces two or more flat arrays in their order. `out` may be one of them."""
    with np.errstate(all="ignore"):
        if half := dtypes.is_half(out.dtype):
            inputs = [each.astype(np.float32) for each in inputs]
        function, total, spare = _function(op, inputs[0].dtype), inputs[0], None
        for each in inputs[1:-1]:
            total = spare = function(total, each, spare)
        total = function(total, inputs[-1], spare if half else out)
        if op == "avg":
            divide(total, len(inputs))
        if total is not out:
            out[...] = total


def divide(total: Array, count: int) -> None:
    parts = total.view(total.real.dtype)  # NumPy's complex division would round differently
    np.divide(parts, count, out=parts)


def _function(op: str, dtype: dtypes.DType) -> Callable[[Array, Array, Any], Array]:
    # NumPy's own loops for these give zeros and NaNs, or round, differently on each processor.
    if dtype.kind == "f" and op in ("max", "min"):
        beats = np.greater if op == "max" else np.less
        return lambda a, b, _: np.where(beats(a, b) | (a != a), a, b)
    if dtype.kind == "c" and op == "prod":
        return _complex_product
    return _UFUNCS[op]


def _complex_product(a: Array, b: Array, _: Any) -> Array:
    product = np.empty_like(a)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    return product
