"""Reads, copies and fills the arrays in a state, whichever library they are from."""

import hashlib
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from oarlock.kernels.arrays import host
from oarlock.kernels.arrays.host import Array

_SAMPLED_ELEMENTS = 16  # Each costs a cache miss at every step.
_CHECKSUM_COLUMNS = 1021  # This is a prime, so that few patterns repeat with it.
_OURS = "oarlock.graph.tensor"


class Layout(NamedTuple):
    """All that another rank needs to make an array of the same kind."""

    library: str
    shape: tuple[int, ...]
    dtype: Any
    on_gpu: bool
    is_ours: bool  # It is wrapped in a tensor of `oarlock.train`.
    needs_gradient: bool


def is_instance(value: object, module: str, name: str) -> bool:
    """Do `isinstance` without an import. A module that is not loaded cannot have made the value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: Any) -> bool:
    """Say whether a value is a block of memory. Any other value is pickled."""
    if type(value) in (np.ndarray, np.memmap):
        return not value.dtype.hasobject
    if is_instance(value, "torch", "Tensor"):
        return value.layout == sys.modules["torch"].strided and not value.is_quantized
    kinds = (_OURS, "Tensor"), ("cupy", "ndarray"), ("paddle", "Tensor")
    return any(is_instance(value, *kind) for kind in kinds)


def _open(x: Any) -> tuple[str, Any]:
    """Return the name of an array's library, and the array without oarlock's tensor or autograd."""
    if isinstance(x, np.ndarray):
        return "numpy", x
    if is_instance(x, _OURS, "Tensor"):
        return _open(x.array)
    if framework := host.framework_of(x):
        return framework.__name__, x.detach()
    return "cupy", x


def on_gpu(x: Any) -> bool:
    library, bare = _open(x)
    if library == "torch":
        return not bare.is_cpu
    if library == "paddle":
        return not bare.place.is_cpu_place()
    return library == "cupy"


def count(x: Any) -> int:
    return math.prod(x.shape)


def layout_of(x: Any) -> Layout:
    library, bare = _open(x)
    dtype = bare.dtype
    if library == "paddle":
        dtype = dtype.name.lower()
    needs_gradient = getattr(x, "requires_grad", False) or not getattr(x, "stop_gradient", True)
    is_ours = is_instance(x, _OURS, "Tensor")
    return Layout(library, tuple(bare.shape), dtype, on_gpu(x), is_ours, needs_gradient)


def allocate(layout: Layout) -> Any:
    library = __import__(layout.library)
    if layout.library == "torch":
        device = "cuda" if layout.on_gpu else "cpu"
        tensor = library.empty(layout.shape, dtype=layout.dtype, device=device)
        return tensor.requires_grad_(layout.needs_gradient)
    array = library.empty(layout.shape, layout.dtype)
    if layout.library == "paddle":
        array.stop_gradient = not layout.needs_gradient
    if layout.is_ours:
        from oarlock.graph.tensor import Tensor

        return Tensor(array, stop_gradient=not layout.needs_gradient)
    return array


def fits(x: Any, layout: Layout) -> bool:
    """Say whether an array can be overwritten with one of this layout."""
    library, bare = _open(x)
    if library == "numpy" and not bare.flags.writeable:
        return False
    # A parameter that is frozen on only one of the two ranks is still the same parameter.
    return layout_of(x)._replace(needs_gradient=layout.needs_gradient) == layout


def is_sharded(x: Any) -> bool:
    """Say whether a value's type shows that it is one rank's share of an array."""
    return type(x) is not np.ndarray and (
        is_instance(x, "torch.distributed.tensor", "DTensor")
        or is_instance(x, "torch.distributed._shard.sharded_tensor", "ShardedTensor")
        or is_instance(x, "torch.distributed.fsdp", "FlatParameter")
        or getattr(x, "_fsdp_flattened", False) is True
        or (hasattr(type(x), "is_dist") and x.is_dist())
    )


def on_host(x: Any) -> Array:
    """Return an array's bits as NumPy's. That is a view if they are on the host, or else a copy."""
    library, bare = _open(x)
    if library == "cupy":
        return np.asarray(bare.get())
    if library == "torch":
        # NumPy lacks some of PyTorch's dtypes, and integers of the same size do as well.
        integers = getattr(sys.modules["torch"], f"int{8 * bare.element_size()}", bare.dtype)
        return np.asarray(bare.cpu().view(integers).numpy())
    if library == "paddle" and on_gpu(bare):
        return np.asarray(bare.numpy())
    return host.as_array(bare)


def bytes_of(x: Any) -> Array:
    """Return an array's bytes in C order, as a view if that is possible."""
    return host.bytes_of(np.ascontiguousarray(on_host(x)))


def fill(x: Any, data: Array) -> None:
    """Give an array the bytes that `bytes_of` has returned, after they have been overwritten."""
    library, bare = _open(x)
    if not data.size:
        return
    if not on_gpu(x):
        view = on_host(x)
        view[...] = data.view(view.dtype).reshape(view.shape)  # NumPy skips a copy onto itself.
    elif library == "torch":
        bare.copy_(sys.modules["torch"].from_numpy(data).view(bare.dtype).reshape(bare.shape))
    else:
        assign(x, data.view(on_host(x).dtype).reshape(bare.shape))


def assign(target: Any, source: Any) -> None:
    """Copy the elements of one array into another of the same layout."""
    library, bare = _open(target)
    if library == "torch":
        bare.copy_(_open(source)[1])
    elif library == "paddle":
        target.set_value(source)
    elif library == "cupy":
        with bare.device:
            bare[...] = sys.modules["cupy"].asarray(_open(source)[1])
    elif bare.flags.writeable:
        bare[...] = _open(source)[1]


def copy(x: Any, spare: Any) -> Any:
    """Return a copy of an array in the same place. An earlier copy is used again if it fits."""
    library, bare = _open(x)
    fits = type(spare) is type(bare) and (spare.shape, spare.dtype) == (bare.shape, bare.dtype)
    if fits and library == "numpy":  # This is the usual case, so it takes the shortest way.
        spare[...] = bare
    elif fits and on_gpu(spare) == on_gpu(bare):
        assign(spare, bare)
    elif library in ("torch", "paddle"):
        return bare.clone()
    else:
        return bare.copy()
    return spare


def sampled(x: Any) -> Array:
    """Return a view of a few elements from all over an array on the host. They show an update."""
    view = on_host(x)
    if view.flags.c_contiguous:
        # An odd stride does not stay in one column of a matrix whose width is even.
        return view.reshape(-1)[:: view.size // _SAMPLED_ELEMENTS | 1]
    return view[tuple(slice(None, None, length // 4 | 1) for length in view.shape)]


def checksum(x: Any) -> bytes:
    """Return bytes that tell two arrays apart. Sums are several times faster than a hash."""
    if is_instance(x, "torch", "Tensor") and not count(x):
        return b""  # PyTorch would no longer let this tensor grow, once NumPy has seen it.
    data = bytes_of(x)
    whole = data.size - data.size % (8 * _CHECKSUM_COLUMNS)
    table = data[:whole].view(np.uint64).reshape(-1, _CHECKSUM_COLUMNS)
    result = hashlib.blake2b(data[whole:].tobytes(), digest_size=8)
    if whole:
        # Adding up the rows and the columns also notices an element that is in another place.
        result.update(table.sum(axis=0).tobytes() + table.sum(axis=1).tobytes())
    return result.digest()


class Probe:
    """Samples the same arrays again and again, for a fraction of a microsecond each."""

    def __init__(self) -> None:
        self.sees_gpu = False  # Arrays on a GPU are not sampled.
        self.arrays: Sequence[Any] = ()  # Holding these keeps their addresses from being reused.
        self._addresses: list[int] = []
        self._views: list[Array] = []

    def read(self, arrays: Sequence[Any], addresses: list[int]) -> list[bytes]:
        """Return the samples. `addresses` has a number for each array that changes if it moves."""
        if addresses != self._addresses:
            self._views = [sampled(x) for x in arrays if not on_gpu(x)]
            self.sees_gpu = len(self._views) < len(arrays)
            self._addresses = addresses
            self.arrays = arrays
        return [view.tobytes() for view in self._views]


def clear_gradient(x: Any) -> None:
    if is_instance(x, "torch", "Tensor"):
        if x.is_leaf:
            x.grad = None
    elif is_instance(x, _OURS, "Tensor"):
        x.clear_grad()
        x._listener = None  # This was the reducer of a DataParallel, whose group has ended.
    elif is_instance(x, "paddle", "Tensor"):
        x.clear_gradient()


def await_gpu() -> None:
    """Wait until this rank's GPU has done all that it was given."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif cupy := sys.modules.get("cupy"):
        cupy.cuda.Device().synchronize()
