"""Which dtypes can be reduced, and how."""

from typing import Any

import numpy as np

from oarlock.kernels.calls import OPS

DType = np.dtype[Any]

_OPS_BY_TYPE: dict[type, tuple[str, ...]] = {
    np.dtype(code).type: ops
    for codes, ops in {
        "?bBhHiIlLqQ": ("sum", "max", "min", "prod"),
        "efd": OPS,
        "FD": ("sum", "prod", "avg"),
    }.items()
    for code in codes
}


def bfloat16() -> DType:
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    return dtype.type is np.float16 or is_bfloat16(dtype)


def ops_for(dtype: DType) -> tuple[str, ...]:
    """Empty for a dtype that backends only move as bytes."""
    return _OPS_BY_TYPE.get(dtype.type) or (OPS if is_bfloat16(dtype) else ())


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def check_reducible(dtype: DType, op: str) -> None:
    if not (ops := ops_for(dtype)):
        raise TypeError(f"cannot reduce dtype {dtype}; convert it with astype")
    if op not in ops:
        raise TypeError(f"op={op!r} is not defined for {dtype}; convert it to a float type")


def check_movable(dtype: DType) -> None:
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds pointers, which mean nothing to another rank; "
            "use broadcast_object or all_gather_object"
        )
