"""This module reduces arrays with NumPy, for the backends that must work without the C kernel.

Its results match those of backends/native/reduce.c bit for bit, so a job computes the same
values whichever of the two does the work.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oarlock.kernels.arrays import dtypes
from oarlock.kernels.arrays.host import Array

# An operator is called as `operator(a, b, buffer)` and returns its result. It may write the result
# into `buffer` if that is not None, but it does not have to.
_Operator = Callable[[Array, Array, Any], Array]

_UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def combine(inputs: Sequence[Array], op: str, out: Array) -> None:
    """Reduce two or more flat arrays from left to right into `out`, which may be one of them."""
    with np.errstate(all="ignore"):
        # 16-bit floats are accumulated in float32, and rounded only once at the end.
        is_half = dtypes.is_half(out.dtype)
        if is_half:
            inputs = [each.astype(np.float32) for each in inputs]
        operator = _choose_operator(op, inputs[0].dtype)

        # Only the last step may write into `out`, because `out` may be an input that is not yet
        # read. The first of the earlier steps allocates a scratch array, and the others reuse it.
        total = inputs[0]
        scratch = None
        for each in inputs[1:-1]:
            scratch = operator(total, each, scratch)
            total = scratch
        if is_half:
            total = operator(total, inputs[-1], scratch)
        else:
            total = operator(total, inputs[-1], out)

        if op == "avg":
            divide(total, len(inputs))
        if total is not out:
            out[...] = total
        if is_half or out.dtype.kind == "f":
            _make_nans_canonical(out)
        elif out.dtype.kind == "c":
            _make_nans_canonical(out.real)
            _make_nans_canonical(out.imag)


def divide(total: Array, count: int) -> None:
    """Divide the array by `count` in place, which turns a sum into an average."""
    # The real and imaginary parts are divided separately, as in C. NumPy's complex division would
    # round differently.
    parts = total.view(total.real.dtype)
    np.divide(parts, count, out=parts)


def _make_nans_canonical(result: Array) -> None:
    """Give every NaN the same bits. They would otherwise depend on the processor."""
    result[np.isnan(result)] = np.nan


def _choose_operator(op: str, dtype: dtypes.DType) -> _Operator:
    # NumPy's own functions for these three cases depend on the processor: the maximum and the
    # minimum differ in which zero they return, and the complex product in how it rounds.
    if dtype.kind == "f" and op == "max":
        return _float_maximum
    if dtype.kind == "f" and op == "min":
        return _float_minimum
    if dtype.kind == "c" and op == "prod":
        return _complex_product
    return _UFUNCS[op]


def _float_maximum(a: Array, b: Array, _buffer: Any) -> Array:
    """Take `a` where it is larger or NaN, and `b` elsewhere."""
    return np.where((a > b) | (a != a), a, b)


def _float_minimum(a: Array, b: Array, _buffer: Any) -> Array:
    """Take `a` where it is smaller or NaN, and `b` elsewhere."""
    return np.where((a < b) | (a != a), a, b)


def _complex_product(a: Array, b: Array, _buffer: Any) -> Array:
    """Multiply complex arrays, and round each real product separately."""
    product = np.empty_like(a)
    product.real = a.real * b.real - a.imag * b.imag
    product.imag = a.real * b.imag + a.imag * b.real
    return product
