"""Places, which are the devices that arrays live on, and the moves of arrays between them.

NumPy works on the CPU's arrays, and CuPy on a GPU's. CuPy is loaded only when a GPU is used.
"""

import contextlib
import re
import sys
import threading
from typing import Any, NamedTuple

import numpy as np

from oarlock.env.kinds import KINDS
from oarlock.errors import Error
from oarlock.kernels.backends.nccl import cuda
from oarlock.kernels.fused import ids

_NO_CONTEXT = contextlib.nullcontext()
_NUMPY_TYPES = (np.ndarray, np.generic)


class Place(NamedTuple):
    """A place is a device, such as `cpu` or `gpu:1`."""

    kind: str
    number: int = 0

    def __str__(self) -> str:
        if self.kind == "cpu":
            return self.kind
        return f"{self.kind}:{self.number}"

    @property
    def library(self) -> Any:
        """Return the module that works on this place's arrays: NumPy or CuPy."""
        if self.kind == "cpu":
            return np
        if self.kind == "gpu":
            return cuda.load_cupy()
        raise Error(
            f"oarlock can launch ranks on {self.kind.upper()}s, but has no kernels for them; "
            "use set_device('cpu'), or run the script on Paddle itself"
        )

    def entered(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which new arrays are made in this place.

        CuPy works on the calling thread's current device, wherever an array lies. So all work on
        a tensor's array is done inside its place.
        """
        if self.library is np:
            return _NO_CONTEXT
        return cuda.on_device(self.number)

    def hold(self, array: Any) -> Any:
        """Return the array itself if it is in this place, and otherwise a copy that is."""
        if self.kind == "cpu":
            return to_host(array)
        with self.entered():
            if self._is_on_other_gpu(array):
                return _copy_from_other_gpu(array)
            if isinstance(array, np.ndarray):
                return _upload(array, array.dtype)
            return self.library.asarray(array)

    def copy(self, array: Any, dtype: Any) -> Any:
        """Return a new array in this place, with the given dtype and in C order."""
        if self.kind == "cpu":
            return to_host(array).astype(dtype, order="C")
        with self.entered():
            if self._is_on_other_gpu(array):
                return _copy_from_other_gpu(array).astype(dtype, copy=False)
            if isinstance(array, np.ndarray):
                return _upload(array, dtype)
            return self.library.array(array, dtype, order="C")

    def _is_on_other_gpu(self, array: Any) -> bool:
        return is_array(array) and place_of(array) not in (CPU, self)


CPU = Place("cpu")

_current: Place | None = None


def _upload(array: Any, dtype: Any) -> Any:
    """Copy a NumPy array to the current GPU."""
    cupy = cuda.load_cupy()
    if threading.current_thread() is threading.main_thread():
        return cupy.array(array, dtype, order="C")
    # cupy.array never waits for the GPU, but it queries an event while it holds the GIL. On a
    # prefetching thread that would freeze Python for as long as the main thread loads a kernel.
    array = np.asarray(array, np.dtype(dtype).newbyteorder("="), order="C")
    uploaded = cupy.empty(array.shape, array.dtype)
    uploaded.reshape(-1).set(array.reshape(-1))
    return uploaded


def _copy_from_other_gpu(array: Any) -> Any:
    """Copy an array from another GPU to the current one.

    CuPy copies on the current device's stream, and does not order that copy with the other device's
    stream. Two events do: the copy waits until the array is written, and the other device's later
    work waits until the copy has read it.
    """
    cupy = cuda.load_cupy()
    own_stream = cupy.cuda.get_current_stream()
    with working_on(array):
        contiguous = cupy.asarray(array, order="C")
        written = cupy.cuda.get_current_stream().record()
    own_stream.wait_event(written)
    copy = contiguous.copy()
    read = own_stream.record()
    with working_on(array):
        cupy.cuda.get_current_stream().wait_event(read)
    return copy


def as_place(device: str | Place) -> Place:
    """Return the place that a name such as "cpu", "gpu:1" or "cuda" stands for.

    A GPU without a number is the rank's own.
    """
    if isinstance(device, Place):
        return device
    text = str(device).lower().replace("cuda", "gpu")
    found = re.fullmatch(r"(?P<kind>[a-z]+)(:(?P<number>[0-9]+))?", text)
    if not found or found["kind"] not in KINDS:
        raise ValueError(f"a device is one of {', '.join(KINDS)}, or like 'gpu:1'; not {device!r}")
    kind = found["kind"]
    if found["number"]:
        return Place(kind, int(found["number"]))
    if kind == "gpu":
        return Place(kind, cuda.own_device())
    return Place(kind)


def set_device(device: str | Place) -> Place:
    """Choose the device that new tensors go to, and return its place."""
    global _current
    place = as_place(device)
    if place.kind == "gpu":
        count = cuda.device_count()
        if place.number >= count:
            raise ValueError(f"there is no {place}: CUDA sees {count}")
        cuda.use(place.number)
    _current = place
    return place


def current() -> Place:
    """Return the place of new tensors. The default is the rank's GPU, if it has one and CuPy."""
    if _current is not None:
        return _current
    if cuda.is_wanted():
        return set_device("gpu")
    return set_device(CPU)


def place_or_current(device: str | Place | None) -> Place:
    if device:
        return as_place(device)
    return current()


def get_device() -> str:
    """Return the name of the device that new tensors go to, such as "cpu" or "gpu:0"."""
    return str(current())


def library_of(array: Any) -> Any:
    """Return the module that an array belongs to: NumPy or CuPy."""
    if isinstance(array, _NUMPY_TYPES):
        return np
    return cuda.load_cupy()


def place_of(array: Any) -> Place:
    if library_of(array) is np:
        return CPU
    return Place("gpu", array.data.device_id)


def working_on(array: Any) -> contextlib.AbstractContextManager[object]:
    """Return `place_of(array).entered()` by a quicker way, for code that runs at every op."""
    if library_of(array) is np:
        return _NO_CONTEXT
    return cuda.on_device(array.data.device_id)


def is_array(value: Any) -> bool:
    """Say whether the value is a NumPy or CuPy array, without loading CuPy."""
    cupy = sys.modules.get("cupy")
    return isinstance(value, (np.ndarray, getattr(cupy, "ndarray", ())))


def to_host(array: Any) -> Any:
    """Return a NumPy array as it is, or copy an array from a GPU, which waits for that GPU."""
    if library_of(array) is np:
        return np.asarray(array)
    with working_on(array):
        copy = array.get()
    ids.raise_if_reported()  # The GPU has now checked every id that the values depend on.
    return copy


def as_numpy(data: Any, dtype: Any = None) -> Any:
    """Work like `numpy.asarray`, but also accept an array on a GPU."""
    if is_array(data):
        data = to_host(data)
    return np.asarray(data, dtype)
