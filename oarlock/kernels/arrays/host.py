"""This module converts between the arrays that users pass and the buffers that backends work on.

A user may pass a NumPy array, a PyTorch or Paddle tensor, or any object that supports DLPack or
the buffer protocol. `as_array` gives a NumPy view of its memory, and `like` wraps a result for the
user's framework. Backends work only on *plain* arrays, which `is_plain` defines.

A backend whose arrays are in host memory uses this module as its `memory` attribute. The NCCL
backend uses backends/nccl/arrays.py instead, which has the same functions for arrays on a GPU.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock import interrupts
from oarlock.kernels.arrays import dtypes

Array = NDArray[Any]

_FRAMEWORKS = "torch", "paddle"

# These are DLPack's device types for CUDA memory and for CUDA managed memory.
_DLPACK_GPU_DEVICES = 2, 13

# Code that is given a backend's `memory` calls these two NumPy functions through it.
empty = np.empty
may_overlap = np.may_share_memory


def on_gpu(x: Any) -> bool:
    """Return whether `x` is an array or a tensor on a CUDA device. It may be any object."""
    if isinstance(x, np.ndarray):
        return False
    try:
        return x.__dlpack_device__()[0] in _DLPACK_GPU_DEVICES
    except (AttributeError, TypeError, ValueError, BufferError, RuntimeError) as error:
        if interrupts.is_interrupt(error):
            raise
        return False


def as_array(x: Any) -> Array:
    """Return a NumPy view of the memory of `x`, or raise a TypeError that says what to pass."""
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    if isinstance(x, int | float | complex) and not isinstance(x, np.generic):
        raise TypeError("a number is not an array; pass numpy.array(value)")
    try:
        framework = framework_of(x)
        if framework:
            return _view_tensor(x.detach(), framework)
        if isinstance(x, np.generic):
            # A NumPy scalar is immutable, and `broadcast_to` returns a read-only array.
            return np.broadcast_to(x, ())
        if hasattr(x, "__dlpack__"):
            return _from_dlpack(x)
        return np.asarray(memoryview(x))
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        if interrupts.is_interrupt(error):
            raise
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
    """Return `array` as the same kind of object as `model`, without copying it.

    If `model` is a PyTorch or Paddle tensor, so is the result. Otherwise the result is `array`.
    """
    framework = framework_of(model)
    if not framework:
        return array
    if framework.__name__ == "torch":
        wrap = framework.from_numpy
    else:
        wrap = framework.from_dlpack
    if dtypes.is_bfloat16(array.dtype):
        # NumPy cannot export bfloat16, so the bits cross over as int16.
        return wrap(array.view(np.int16)).view(framework.bfloat16)
    return wrap(array)


def framework_of(x: Any) -> Any:
    """Return the module `torch` or `paddle` if `x` is one of its tensors, and otherwise None.

    This function imports neither. A framework that is not imported cannot have made `x`.
    """
    for name in _FRAMEWORKS:
        module = sys.modules.get(name)
        if module and isinstance(x, getattr(module, "Tensor", ())):
            return module
    return None


def _view_tensor(tensor: Any, framework: Any) -> Array:
    """Return a NumPy view of a PyTorch or Paddle tensor."""
    if tensor.dtype == framework.bfloat16:
        # NumPy cannot import bfloat16, so the bits cross over as int16.
        bits = _view_tensor(tensor.view(framework.int16), framework)
        return bits.view(dtypes.bfloat16())
    if framework.__name__ != "torch":
        return _from_dlpack(tensor)  # Paddle's `numpy()` would make a copy.
    # PyTorch never again resizes a tensor that NumPy has viewed, so NumPy gets an alias instead.
    # An alias cannot stand for a subclass, nor for a view whose values PyTorch has yet to compute.
    if type(tensor) is framework.Tensor and not (tensor.is_conj() or tensor.is_neg()):
        tensor = framework._C._from_dlpack(framework._C._to_dlpack(tensor))
    return np.asarray(tensor.numpy())


def _from_dlpack(x: Any) -> Array:
    """Return a NumPy view of an object that supports DLPack, such as a JAX array."""
    if str(getattr(x, "dtype", "")) == "bfloat16" and not on_gpu(x):
        # NumPy cannot import bfloat16 through DLPack. `asarray` may make a copy, in which a result
        # would be lost, so `broadcast_to` makes the array read-only.
        return np.broadcast_to(np.asarray(x), x.shape)
    array = np.from_dlpack(x)
    if not array.flags.writeable and hasattr(x, "__array__"):
        # Older versions of NumPy make every DLPack import read-only. `asarray` may give a writable
        # array, which will do if it is not a copy.
        view = np.asarray(x)
        if np.may_share_memory(view, array) or not array.size:
            return view
    return array


def check_writable(array: Array) -> None:
    if not array.flags.writeable:
        raise ValueError("the array is read-only, and the result goes into it; pass numpy.array(x)")


def is_plain(array: Array) -> bool:
    """Return whether a backend can work directly on the array's bytes.

    A plain array is C-contiguous, aligned and in this machine's byte order. A structured array is
    never plain, because it may be a view of some fields, with other fields' bytes in between.
    """
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative and not array.dtype.names


def plain(array: Array) -> Array:
    """Return the array itself if it is plain, and otherwise a copy that a backend can work on."""
    if is_plain(array):
        return array
    return np.array(array, dtypes.native(array.dtype), order="C")


def bytes_of(array: Array) -> Array:
    """Return a one-dimensional uint8 view of a plain array's memory."""
    if not array.nbytes:
        return np.empty(0, np.uint8)
    return array.reshape(-1).view(np.uint8)


def present(array: Array | None) -> Array:
    """Return the array, and tell the type checker that it is not None.

    Some calls have an array on only some ranks. For example, only the root of a `gather` has a
    result. Backends use this function where they know that this rank has the array.
    """
    assert array is not None
    return array
