"""A stand-in for as much of CuPy as oarlock uses, on the host's memory.

Like a GPU, it does nothing at once: work goes onto a stream, and runs only when somebody asks
whether it is done. New and freed memory holds rubbish. So a missing wait gives wrong results.
"""

import ctypes
import functools
import operator
import os
import subprocess
import tempfile
import types
import weakref

import numpy as np

from . import cuda
from .cuda import get_current_stream

__version__ = os.environ.get("DOUBLE_CUPY_VERSION", "14.2.0")

_RUBBISH = 0xA5


class _Allocation:
    """Freed in the order of the stream that it was made on, as by CuPy's pool."""

    def __init__(self, size):
        self.bytes = np.full(size, _RUBBISH, np.uint8)
        self.device = cuda.runtime.getDevice()
        start = self.bytes.ctypes.data
        _live[start] = self.bytes
        weakref.finalize(self, get_current_stream().put, lambda: _free(start)).atexit = False


_live = {}


def _free(start):
    _live.pop(start)[...] = _RUBBISH


def memory_at(pointer, size):
    """For the double of NCCL, which gets only numbers."""
    spans = ((start, start + len(block)) for start, block in _live.copy().items())
    assert any(start <= pointer and pointer + size <= end for start, end in spans), "a bad pointer"
    return np.frombuffer((ctypes.c_char * size).from_address(pointer), np.uint8)


class ndarray:
    __array_ufunc__ = None

    def __init__(self, host, allocation):
        self._host, self._allocation = host, allocation

    shape, strides, dtype, size, nbytes, ndim, flags = (
        property(operator.attrgetter(f"_host.{name}"))
        for name in ("shape", "strides", "dtype", "size", "nbytes", "ndim", "flags")
    )

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self._host.ctypes.data, device_id=self._allocation.device)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack_device__(self):
        return 2, self._allocation.device

    def __dlpack__(self, **_):
        raise BufferError("Unsupported device in DLTensor")

    def __len__(self):
        return len(self._host)

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    T = property(lambda self: self.transpose())

    def __getitem__(self, key):
        if isinstance(key, ndarray):
            return _at_once(operator.getitem, self, key)
        key = key if isinstance(key, tuple) else (key,)
        return self._like(self._host[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        assert not isinstance(value, np.ndarray), "CuPy does not take NumPy's arrays"
        host, value = self._host, _unwrap(value)
        get_current_stream().put(lambda: host.__setitem__(key, value))

    def _like(self, host):
        return ndarray(host, self._allocation)

    def view(self, dtype):
        return self._like(self._host.view(dtype))

    def reshape(self, *shape):
        source = self if self.flags.c_contiguous else self.copy()
        return source._like(source._host.reshape(*shape))

    def transpose(self, *axes):
        return self._like(self._host.transpose(*axes))

    def swapaxes(self, a, b):
        return self._like(self._host.swapaxes(a, b))

    def copy(self, order="C"):
        return self.astype(self.dtype)

    def astype(self, dtype, order="K", copy=True):
        if not copy and self.dtype == dtype:
            return self
        result = empty(self.shape, dtype)
        result[...] = self
        return result

    def get(self):
        get_current_stream().synchronize()
        return self._host.copy()


def _unwrap(value):
    return value._host if isinstance(value, ndarray) else value


def _compute(function, *arguments):
    assert not any(isinstance(each, np.ndarray) for each in arguments)
    hosts = list(map(_unwrap, arguments))
    with np.errstate(all="ignore"):
        model = np.asarray(function(*hosts))  # of rubbish, for its shape and dtype
    result = empty(model.shape, model.dtype)
    host = result._host
    get_current_stream().put(lambda: host.__setitem__(..., function(*hosts)))
    return result


def _at_once(function, *arguments, **options):
    """For functions that rubbish would upset."""

    def unwrap(value):
        assert not isinstance(value, np.ndarray), "CuPy does not take NumPy's arrays"
        return (
            type(value)(map(unwrap, value)) if isinstance(value, list | tuple) else _unwrap(value)
        )

    get_current_stream().synchronize()
    result = function(*unwrap(arguments), **options)
    return None if result is None else asarray(result)


def _define_operator(name):
    function = getattr(operator, f"__{name}__")

    def in_place(a, b):
        a[...] = _compute(function, a, b)
        return a

    setattr(ndarray, f"__{name}__", lambda *arguments: _compute(function, *arguments))
    setattr(ndarray, f"__r{name}__", lambda b, a: _compute(function, a, b))
    setattr(ndarray, f"__i{name}__", in_place)


METHODS = ["all", "any", "argmax", "max", "mean", "min", "sum", "var"]
_FUNCTIONS = """abs arange array ascontiguousarray concatenate exp full_like log logaddexp maximum
    minimum ones ones_like sign sqrt take_along_axis tanh zeros zeros_like add.at"""
FUNCTIONS = _FUNCTIONS.split()

for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "pow",
    "matmul",
    "neg",
    "and",
    "or",
    "xor",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]:
    _define_operator(_name)
for _name in METHODS:
    setattr(
        ndarray,
        _name,
        functools.partialmethod(
            lambda a, n, *b, **c: _at_once(getattr(np.ndarray, n), a, *b, **c), _name
        ),
    )
globals().update({name: functools.partial(_at_once, getattr(np, name)) for name in FUNCTIONS[:-1]})
add = types.SimpleNamespace(at=functools.partial(_at_once, np.add.at))


def matmul(a, b, out=None):
    if out is None:
        return a @ b
    out[...] = a @ b
    return out


def array(values, dtype=None):
    return asarray(values).astype(dtype or values.dtype)


def ElementwiseKernel(inputs, outputs, body, name, preamble):
    """The C compiler builds its body, which runs on doubles."""
    names = f"{inputs}, {outputs}".replace("T ", "").split(", ")
    loads = "".join(f"T {name} = row[{index}];" for index, name in enumerate(names))
    stores = "".join(f"row[{index}] = {name};" for index, name in enumerate(names))
    loop = f"for (; count--; row += {len(names)}) {{ {loads} {body}; {stores} }}"
    source = (
        f"#include <math.h>\n{preamble}\ntypedef double T; void run(T *row, int count) {{ {loop} }}"
    )
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = "cc", "-shared", "-fPIC", "-xc", "-", "-o", library.name, "-lm"
        subprocess.run(command, input=source, text=True, check=True)
        compiled = ctypes.CDLL(library.name).run

    def launch(*arguments):
        hosts = list(map(_unwrap, arguments))
        assert len(hosts) == len(names)
        assert len({each.dtype for each in hosts}) == 1

        def work():
            table = np.stack(np.broadcast_arrays(*hosts), -1).astype(float, order="C")
            compiled(ctypes.c_void_p(table.ctypes.data), hosts[0].size)
            for index in range(inputs.count(",") + 1, len(names)):
                hosts[index][...] = table[..., index]

        get_current_stream().put(work)

    return launch


def empty(shape, dtype=float):
    dtype = np.dtype(dtype)
    allocation = _Allocation(int(np.prod(shape)) * dtype.itemsize + 1)
    return ndarray(np.ndarray(shape, dtype, allocation.bytes), allocation)


def full(shape, value, dtype=float):
    result = empty(shape, dtype)
    result[...] = value
    return result


def asarray(values):
    if isinstance(values, ndarray):
        return values
    values = np.array(values)
    result = empty(values.shape, values.dtype)
    host = result._host
    get_current_stream().put(lambda: host.__setitem__(..., values))
    return result


def where(condition, a, b):
    return _compute(np.where, condition, a, b)


def from_dlpack(x):
    """Another library's array is played by any object that returns one of these."""
    return x.__dlpack__(stream=get_current_stream().ptr)
