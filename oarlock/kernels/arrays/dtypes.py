"""This module says which dtypes a group can send, and which operators can reduce each dtype."""

from typing import Any

import numpy as np

from oarlock.kernels.calls import OPS

DType = np.dtype[Any]

# The keys are NumPy's one-letter type codes. bfloat16 has no code, so `ops_for` handles it.
_OPS_BY_CODES = {
    "?bBhHiIlLqQ": ("sum", "max", "min", "prod"),  # bool and the integers
    "efd": OPS,  # float16, float32 and float64
    "FD": ("sum", "prod", "avg"),  # complex64 and complex128
}
_OPS_BY_TYPE: dict[type, tuple[str, ...]] = {
    np.dtype(code).type: ops for codes, ops in _OPS_BY_CODES.items() for code in codes
}


def bfloat16() -> DType:
    """Return the bfloat16 dtype. Its package is imported only here, to keep start-up short."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    # Comparing the name avoids importing ml_dtypes.
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Return whether the dtype is one of the two 16-bit floats, float16 and bfloat16."""
    return dtype.type is np.float16 or is_bfloat16(dtype)


def ops_for(dtype: DType) -> tuple[str, ...]:
    """Return the operators that can reduce the dtype.

    The result is empty for a dtype that backends can only move as bytes, such as a string.
    """
    ops = _OPS_BY_TYPE.get(dtype.type)
    if ops:
        return ops
    if is_bfloat16(dtype):
        return OPS
    return ()


def native(dtype: DType) -> DType:
    """Return the same dtype in this machine's byte order."""
    if dtype.isnative:
        return dtype
    return dtype.newbyteorder("=")


def check_reducible(dtype: DType, op: str) -> None:
    """Raise TypeError unless the operator can reduce arrays of this dtype."""
    ops = ops_for(dtype)
    if not ops:
        raise TypeError(f"cannot reduce dtype {dtype}; convert it with astype")
    if op not in ops:
        raise TypeError(f"op={op!r} is not defined for {dtype}; convert it to a float type")


def check_movable(dtype: DType) -> None:
    """Raise TypeError unless arrays of this dtype can be sent to another rank as raw bytes."""
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds pointers, which mean nothing to another rank; "
            "use send_object, broadcast_object or all_gather_object"
        )
