"""Where arrays live, and which library works on them there."""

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


class Place(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.number}"

    @property
    def library(self) -> Any:
        if self.kind == "cpu":
            return np
        if self.kind == "gpu":
            return cuda.load_cupy()
        raise Error(
            f"oarlock can launch ranks on {self.kind.upper()}s, but has no kernels for them; "
            "use set_device('cpu'), or run the script on Paddle itself"
        )

    def entered(self) -> contextlib.AbstractContextManager[object]:
        """A context in which new arrays are made here.

        CuPy works on the calling thread's current device, wherever an array lies. So all work on
        a tensor's array is done inside its place.
        """
        if self.library is np:
            return _NO_CONTEXT
        return cuda.on_device(self.number)

    def hold(self, array: Any) -> Any:
        """The array, or a copy if it is elsewhere."""
        if self.kind == "cpu":
            return to_host(array)
        with self.entered():
            if is_array(array) and place_of(array) not in (CPU, self):
                return _copy_from_other_gpu(array)
            if isinstance(array, np.ndarray):
                return _upload(array, array.dtype)
            return self.library.asarray(array)

    def copy(self, array: Any, dtype: Any) -> Any:
        """A new array here, in C order."""
        if self.kind == "cpu":
            return to_host(array).astype(dtype, order="C")
        with self.entered():
            if is_array(array) and place_of(array) not in (CPU, self):
                return _copy_from_other_gpu(array).astype(dtype, copy=False)
            if isinstance(array, np.ndarray):
                return _upload(array, dtype)
            return self.library.array(array, dtype, order="C")


CPU = Place("cpu")

_current: Place | None = None


def _upload(array: Any, dtype: Any) -> Any:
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
    """CuPy copies on the current device's stream, and leaves ordering with the other's to us."""
    cupy = cuda.load_cupy()
    here = cupy.cuda.get_current_stream()
    with working_on(array):
        contiguous = cupy.asarray(array, order="C")
        written = cupy.cuda.get_current_stream().record()
    here.wait_event(written)
    copy = contiguous.copy()
    read = here.record()
    with working_on(array):
        cupy.cuda.get_current_stream().wait_event(read)
    return copy


def as_place(device: str | Place) -> Place:
    if isinstance(device, Place):
        return device
    found = re.fullmatch(r"([a-z]+)(?::([0-9]+))?", str(device).lower().replace("cuda", "gpu"))
    if not found or found[1] not in KINDS:
        raise ValueError(f"a device is one of {', '.join(KINDS)}, or like 'gpu:1'; not {device!r}")
    return Place(found[1], int(found[2] or (cuda.own_device() if found[1] == "gpu" else 0)))


def set_device(device: str | Place) -> Place:
    """Where new tensors go from now on."""
    global _current
    place = as_place(device)
    if place.kind == "gpu":
        if place.number >= (count := cuda.device_count()):
            raise ValueError(f"there is no {place}: CUDA sees {count}")
        cuda.use(place.number)
    _current = place
    return place


def current() -> Place:
    """By default the rank's GPU, if it has one and CuPy."""
    return _current or set_device("gpu" if cuda.is_wanted() else CPU)


def get_device() -> str:
    return str(current())


def library_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else cuda.load_cupy()


def place_of(array: Any) -> Place:
    return CPU if library_of(array) is np else Place("gpu", array.data.device_id)


def working_on(array: Any) -> contextlib.AbstractContextManager[object]:
    """This is `place_of(array).entered()`, for code that runs at every op."""
    if library_of(array) is np:
        return _NO_CONTEXT
    return cuda.on_device(array.data.device_id)


def is_array(value: Any) -> bool:
    """Say whether this is NumPy's array or CuPy's."""
    cupy = sys.modules.get("cupy")
    return isinstance(value, (np.ndarray, getattr(cupy, "ndarray", ())))


def to_host(array: Any) -> Any:
    if library_of(array) is np:
        return np.asarray(array)
    with working_on(array):
        copy = array.get()
    ids.raise_if_reported()  # The GPU has now checked every id that the values depend on.
    return copy


def as_numpy(data: Any, dtype: Any = None) -> Any:
    """This is `numpy.asarray`, which also takes an array from a GPU."""
    if is_array(data):
        data = to_host(data)
    return np.asarray(data, dtype)
