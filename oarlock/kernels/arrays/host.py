"""From whatever array a user passes to the plain buffer that a backend works on, and back.

This is a backend's `memory` if its arrays are on the host. nccl/arrays.py is the other one.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.kernels.arrays import dtypes

Array = NDArray[Any]

_FRAMEWORKS = "torch", "paddle"
_CUDA, _CUDA_MANAGED = 2, 13  # DLPack's kinds of device

empty = np.empty
may_overlap = np.may_share_memory


def on_gpu(x: Any) -> bool:
    try:
        return not isinstance(x, np.ndarray) and x.__dlpack_device__()[0] in (_CUDA, _CUDA_MANAGED)
    except (AttributeError, TypeError, ValueError, BufferError, RuntimeError):
        return False


def as_array(x: Any) -> Array:
    """A NumPy view of the memory of `x`."""
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if isinstance(x, int | float | complex) and not isinstance(x, np.generic):
        raise TypeError("a number is not an array; pass numpy.array(value)")
    try:
        if framework := framework_of(x):
            return _view_tensor(x.detach(), framework)
        if isinstance(x, np.generic):
            return np.broadcast_to(x, ())  # read-only, as a scalar is
        return _from_dlpack(x) if hasattr(x, "__dlpack__") else np.asarray(memoryview(x))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        if on_gpu(x):
            raise TypeError(
                f"this {type(x).__name__} is on a GPU, and the call runs on CPU; keep all of its "
                "arrays in one place, and for GPUs use oarlock.init(backend='nccl')"
            ) from None
        raise TypeError(
            f"cannot reach the memory of this {type(x).__name__} ({error}); "
            "pass a NumPy array, or a dense one on the CPU with a dtype that NumPy knows"
        ) from None


def like(model: Any, array: Array) -> Any:
    """A new result, as a tensor of the model's framework if it has one. Nothing is copied."""
    if not (framework := framework_of(model)):
        return array
    wrap = framework.from_numpy if framework.__name__ == "torch" else framework.from_dlpack
    if dtypes.is_bfloat16(array.dtype):
        return wrap(array.view(np.int16)).view(framework.bfloat16)
    return wrap(array)


def framework_of(x: Any) -> Any:
    for name in _FRAMEWORKS:
        if (module := sys.modules.get(name)) and isinstance(x, getattr(module, "Tensor", ())):
            return module
    return None


def _view_tensor(tensor: Any, framework: Any) -> Array:
    if tensor.dtype == framework.bfloat16:  # which NumPy does not import
        return _view_tensor(tensor.view(framework.int16), framework).view(dtypes.bfloat16())
    if framework.__name__ == "torch":  # quicker than DLPack; Paddle's numpy() would copy
        return np.asarray(tensor.numpy())
    return _from_dlpack(tensor)


def _from_dlpack(x: Any) -> Array:
    if str(getattr(x, "dtype", "")) == "bfloat16" and not on_gpu(x):  # which NumPy does not import
        return np.broadcast_to(np.asarray(x), x.shape)  # read-only, as it may be a copy
    array = np.from_dlpack(x)
    if not array.flags.writeable and hasattr(x, "__array__"):  # older NumPy makes all read-only
        view = np.asarray(x)
        return view if np.may_share_memory(view, array) or not array.size else array
    return array


def check_writable(array: Array) -> None:
    if not array.flags.writeable:
        raise ValueError("the array is read-only, and the result goes into it; pass numpy.array(x)")


def is_plain(array: Array) -> bool:
    flags = array.flags
    # A record's bytes may include fields that are not in the view.
    return flags.c_contiguous and flags.aligned and array.dtype.isnative and not array.dtype.names


def plain(array: Array) -> Array:
    """The array itself if it is C-ordered, aligned and in native byte order; else such a copy."""
    return array if is_plain(array) else np.array(array, dtypes.native(array.dtype), order="C")


def bytes_of(array: Array) -> Array:
    """A plain array's memory, flat."""
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def present(array: Array | None) -> Array:
    """For an array that this rank has in this kind of call."""
    assert array is not None
    return array
