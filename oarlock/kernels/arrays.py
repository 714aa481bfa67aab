"""From whatever array a user passes to the plain buffer that a backend works on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.calls import OPS

Array = NDArray[Any]

_OPS_BY_KIND = {
    **dict.fromkeys("biu", ("sum", "max", "min", "prod")),
    "f": OPS,
    "c": ("sum", "prod", "avg"),
}


def as_array(x: Any) -> Array:
    """A NumPy view of the memory of `x`."""
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if isinstance(x, int | float | complex) and not isinstance(x, np.generic):
        raise TypeError("a number cannot be changed in place; pass numpy.array(value)")
    try:
        return _from_dlpack(x) if hasattr(x, "__dlpack__") else np.asarray(memoryview(x))
    except (TypeError, BufferError, RuntimeError) as error:
        raise TypeError(
            f"cannot reach the memory of this {type(x).__name__} ({error}); "
            "pass a NumPy array or another array on the CPU"
        ) from None


def _from_dlpack(x: Any) -> Array:
    array = np.from_dlpack(x)
    if not array.flags.writeable and hasattr(x, "__array__"):  # older NumPy makes all read-only
        view = np.asarray(x)
        return view if np.may_share_memory(view, array) or not array.size else array
    return array


def is_number(dtype: "np.dtype[Any]") -> bool:
    """Whether backends know this dtype, rather than moving it as bytes."""
    return dtype.kind in _OPS_BY_KIND and dtype.char not in "gG"


def check_reducible(array: Array, op: str) -> None:
    if not is_number(array.dtype):
        raise TypeError(f"cannot reduce dtype {array.dtype}; convert it with astype")
    if op not in _OPS_BY_KIND[array.dtype.kind]:
        raise TypeError(f"op={op!r} is not defined for {array.dtype}; convert it to a float type")


def check_movable(array: Array) -> None:
    if array.dtype.hasobject:
        raise TypeError(f"dtype {array.dtype} holds pointers, which mean nothing to another rank")


def check_writable(array: Array) -> None:
    if not array.flags.writeable:
        raise ValueError("the array is read-only, and the result goes into it; pass numpy.array(x)")


def plain(array: Array) -> Array:
    """The array itself if it is C-ordered, aligned and in native byte order; else such a copy."""
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
