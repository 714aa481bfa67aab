"""Does for arrays on a GPU what kernels/arrays/host.py does for arrays on the host."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from oarlock.kernels.arrays.host import framework_of, on_gpu
from oarlock.kernels.backends.nccl import cuda

empty = cupy.empty


def may_overlap(a: Any, b: Any) -> bool:
    """Compare addresses. CuPy's own test takes each view from DLPack for a separate allocation."""
    a_low, a_high = _bounds(a)
    b_low, b_high = _bounds(b)
    return bool(a.size and b.size and a_low < b_high and b_low < a_high)


def _bounds(array: Any) -> tuple[int, int]:
    if array.flags.c_contiguous:
        return array.data.ptr, array.data.ptr + array.nbytes
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    low = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.dtype.itemsize


def as_array(x: Any) -> Any:
    """Return a CuPy view of the memory of `x`, which must be on the current device."""
    if not isinstance(x, cupy.ndarray):
        if not on_gpu(x):
            raise TypeError(
                f"a call's arrays must all be on the GPU, unlike this {type(x).__name__}"
            )
        try:
            if framework_of(x):
                x = x.detach()
            x = cupy.from_dlpack(x)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise TypeError(f"CuPy cannot view this {type(x).__name__}: {error}") from None
    own = cupy.cuda.runtime.getDevice()
    if x.size and x.data.device_id != own:
        raise ValueError(f"the array is on GPU {x.data.device_id}; move it to this rank's, {own}")
    return x


def like(model: Any, array: Any) -> Any:
    framework = framework_of(model)
    if framework:
        return framework.from_dlpack(array)
    return array


def check_writable(array: Any) -> None:
    if 0 not in array.strides:
        return
    if array.size and any(n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True)):
        raise ValueError("the array is broadcast, and the result goes into it; pass a copy")


def is_plain(array: Any) -> bool:
    return bool(array.flags.c_contiguous)


def plain(array: Any) -> Any:
    if array.flags.c_contiguous:
        return array
    return array.copy(order="C")


def mark(stream: Any) -> Any:
    """Return an event that is done once the stream's present work is."""
    return stream.record(cupy.cuda.Event(disable_timing=True))


@contextlib.contextmanager
def using(stream: Any) -> Iterator[Any]:
    """Make a stream current for a while. `with stream` would undo the caller's own `use()`."""
    before = cupy.cuda.get_current_stream()
    try:
        stream.use()
        yield stream
    finally:
        before.use()


def working_on(device: int, x: Any) -> contextlib.AbstractContextManager[object]:
    """Make the device current, and the stream on which the caller works with arrays like `x`."""
    if not isinstance(x, cupy.ndarray):
        framework = framework_of(x)
        if framework:
            return _on_frameworks_stream(device, framework)
    return cuda.on_device(device)


@contextlib.contextmanager
def _on_frameworks_stream(device: int, framework: Any) -> Iterator[None]:
    with cuda.on_device(device):
        if framework.__name__ == "torch":
            pointer = framework.cuda.current_stream(device).cuda_stream
        else:
            pointer = framework.device.current_stream(f"gpu:{device}").stream_base.cuda_stream
        with using(_foreign_stream(pointer)):
            yield


@functools.lru_cache(64)
def _foreign_stream(pointer: int) -> Any:
    if not hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 13
        return cupy.cuda.ExternalStream(pointer)
    return cupy.cuda.Stream.from_external(
        types.SimpleNamespace(__cuda_stream__=lambda: (0, pointer))
    )


def upload(data: Any, array: Any) -> None:
    """Copy bytes from the host into a plain array."""
    # cupy.asarray would query an event, which CuPy does while it holds the GIL.
    array.set(np.ndarray(array.shape, array.dtype, data))
