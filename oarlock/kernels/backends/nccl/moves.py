"""Does each collective by NCCL calls on plain CuPy arrays, with the same results as on the CPU."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupy.cuda import nccl

from oarlock.kernels import calls
from oarlock.kernels.arrays import dtypes
from oarlock.kernels.calls import Call

BYTE = nccl.NCCL_UINT8

# These are made of sends and receives. NCCL connects each pair of ranks when it is first used, and
# blocks its caller while it does.
EXCHANGES = frozenset({"gather", "scatter", "all_to_all"})

# A step makes a collective's NCCL calls, on the communicator that it is given, and nothing else.
Step = Callable[[Any], object]

_OPS = {op: getattr(nccl, f"NCCL_{op.upper()}") for op in calls.OPS}
_BOOL_OPS = {"sum": "max", "max": "max", "prod": "min", "min": "min"}
_NAMES = "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"
_TYPES = {np.dtype(name): getattr(nccl, f"NCCL_{name.upper()}") for name in _NAMES}


class InPlace(NamedTuple):
    """A collective that is one NCCL call: `method(address, address, *arguments, stream)`."""

    method: str
    arguments: tuple[int, ...]

    def step(self, array: Any, stream: int) -> Step:
        arguments = array.data.ptr, array.data.ptr, *self.arguments, stream
        return operator.methodcaller(self.method, *arguments)


def in_place(call: Call) -> InPlace | None:
    """Return how to do a call in place, or None if it is empty or needs temporary arrays."""
    count = math.prod(call.shape)
    if not count:
        return None
    if call.kind == "broadcast":
        return InPlace("broadcast", (count * call.dtype.itemsize, BYTE, call.root))
    native = _as_native(call.dtype, call.op, count)
    if native is None:
        return None
    if call.kind == "reduce":
        return InPlace("reduce", (*native, call.root))
    return InPlace("allReduce", native)


def launch(
    issue: Callable[[Step], None], rank: int, size: int, call: Call, source: Any, target: Any
) -> None:
    """Queue the call on the current stream. The arrays are as for `Backend.try_run`.

    `issue` is called once, when the inputs are ready, with the step that NCCL is to do.
    """
    stream = cupy.cuda.get_current_stream().ptr
    native = None
    if call.kind in calls.IN_PLACE:
        native = in_place(call)
    if native is not None:
        issue(native.step(source, stream))
    elif call.kind in calls.REDUCING:
        _reduce(issue, rank, size, call, source, target, stream)
    elif call.kind == "all_gather":
        issue(partial(_all_gather, source, target, stream))
    else:
        issue(partial(_exchange, rank, size, call, source, target, stream))


def _all_gather(source: Any, target: Any, stream: int, handle: Any) -> None:
    handle.allGather(source.data.ptr, target.data.ptr, source.nbytes, BYTE, stream)


def _exchange(
    rank: int, size: int, call: Call, source: Any, target: Any, stream: int, handle: Any
) -> None:
    """The sends and receives form one NCCL group, so that no order of them can deadlock."""
    if source is None:
        block = target.nbytes
    elif call.kind in calls.DEALING:
        block = source.nbytes // size
    else:
        block = source.nbytes
    # A stride is the distance between the blocks for two ranks. It is 0 if there is only one block.
    source_stride = target_stride = 0
    if call.kind in calls.DEALING:
        source_stride = block
    if call.kind not in calls.FROM_ROOT:
        target_stride = block
    nccl.groupStart()
    try:
        for peer in range(size):
            if calls.gives(call, rank) and calls.takes(call, peer):
                handle.send(source.data.ptr + peer * source_stride, block, BYTE, peer, stream)
            if calls.gives(call, peer) and calls.takes(call, rank):
                handle.recv(target.data.ptr + peer * target_stride, block, BYTE, peer, stream)
    finally:
        nccl.groupEnd()


def _as_native(dtype: dtypes.DType, op: str, count: int) -> tuple[int, int, int] | None:
    """Return NCCL's count, type and op for a reduction, if NCCL alone gives the right result."""
    is_bfloat16 = dtypes.is_bfloat16(dtype)
    if op in ("max", "min") and (is_bfloat16 or dtype.kind == "f"):
        return None  # NCCL would ignore NaN.
    if is_bfloat16:
        return count, nccl.NCCL_BFLOAT16, _OPS[op]
    if dtype in _TYPES:
        return count, _TYPES[dtype], _OPS[op]
    if dtype.kind == "b":
        return count, BYTE, _OPS[_BOOL_OPS[op]]
    if dtype.kind == "c" and op != "prod":
        return 2 * count, _TYPES[np.finfo(dtype).dtype], _OPS[op]
    return None


def _reduce(
    issue: Callable[[Step], None],
    rank: int,
    size: int,
    call: Call,
    source: Any,
    target: Any,
    stream: int,
) -> None:
    dtype, op = source.dtype, call.op

    def run(given: Any, taken: Any) -> bool:
        native = _as_native(given.dtype, op, taken.size)
        if native is None:
            return False
        arguments = given.data.ptr, taken.data.ptr, *native
        if call.kind == "reduce":
            issue(lambda handle: handle.reduce(*arguments, call.root, stream))
        elif call.kind == "all_reduce":
            issue(lambda handle: handle.allReduce(*arguments, stream))
        else:
            issue(lambda handle: handle.reduceScatter(*arguments, stream))
        return True

    def run_on_integers(integers: Any) -> Any:
        if integers.dtype.itemsize == 2:  # NCCL has no 16-bit integers.
            integers = integers.astype(np.int32)
        taken = integers
        if target is not source:
            taken = cupy.empty(target.size, integers.dtype)
        run(integers, taken)
        return taken

    if run(source, target):
        return
    if dtype.kind in "iu":
        result = run_on_integers(source.reshape(-1)).astype(dtype)
    elif dtype.kind == "c":  # A product mixes the parts, so every rank computes it itself.
        rows = cupy.empty((size, source.size), dtype)
        issue(partial(_all_gather, source, rows, stream))
        start = 0
        if call.kind == "reduce_scatter":
            start = rank * target.size
        result, *others = (rows[each, start : start + target.size] for each in range(size))
        for other in others:
            result = result * other
    else:
        bits = f"int{8 * dtype.itemsize}"
        keys = run_on_integers(_keys(source.reshape(-1).view(bits), dtype, op))
        result = _ordered(keys.astype(bits, copy=False)).view(dtype)
    if calls.takes(call, rank):
        target.reshape(-1)[...] = result


def _keys(bits: Any, dtype: dtypes.DType, op: str) -> Any:
    """Return integers that sort as these floats do, except that NaN wins. NCCL would ignore it."""
    limits = np.iinfo(bits.dtype)
    infinity = np.array(np.inf, dtype).view(bits.dtype)
    winner = limits.min
    if op == "max":
        winner = limits.max
    number = bits.dtype.type
    is_nan = (bits & number(limits.max)) > number(infinity)
    return cupy.where(is_nan, number(winner), _ordered(bits))


def _ordered(bits: Any) -> Any:
    """Convert from the order of sign and magnitude to that of two's complement, or back."""
    number = bits.dtype.type
    return cupy.where(bits < number(0), bits ^ number(np.iinfo(bits.dtype).max), bits)
