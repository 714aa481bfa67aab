"""Each collective as NCCL calls on plain CuPy arrays, with the results that it has on CPU."""

from typing import Any

import cupy
import numpy as np
from cupy.cuda import nccl

from oarlock.kernels import calls, dtypes
from oarlock.kernels.calls import Call

BYTE = nccl.NCCL_UINT8

_OPS = {op: getattr(nccl, f"NCCL_{op.upper()}") for op in calls.OPS}
_BOOL_OPS = {"sum": "max", "max": "max", "prod": "min", "min": "min"}
_NAMES = "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"
_TYPES = {np.dtype(name): getattr(nccl, f"NCCL_{name.upper()}") for name in _NAMES}


def launch(handle: Any, rank: int, size: int, call: Call, source: Any, target: Any) -> None:
    """Queues the call on the current stream. The arrays are as for `Backend.attempt`."""
    stream = cupy.cuda.get_current_stream().ptr
    if call.kind in calls.REDUCING:
        _reduce(handle, rank, size, call, source, target, stream)
    elif call.kind == "broadcast":
        handle.broadcast(source.data.ptr, source.data.ptr, source.nbytes, BYTE, call.root, stream)
    elif call.kind == "all_gather":
        handle.allGather(source.data.ptr, target.data.ptr, source.nbytes, BYTE, stream)
    else:
        _exchange(handle, rank, size, call, source, target, stream)


def _exchange(
    handle: Any, rank: int, size: int, call: Call, source: Any, target: Any, stream: int
) -> None:
    """gather, scatter and all_to_all. As a group, so that no order of sending can deadlock."""
    dealing, stacking = call.kind in calls.DEALING, call.kind not in calls.FROM_ROOT
    block = target.nbytes if source is None else source.nbytes // (size if dealing else 1)
    nccl.groupStart()
    try:
        for peer in range(size):
            if calls.gives(call, rank) and calls.takes(call, peer):
                handle.send(source.data.ptr + peer * block * dealing, block, BYTE, peer, stream)
            if calls.gives(call, peer) and calls.takes(call, rank):
                handle.recv(target.data.ptr + peer * block * stacking, block, BYTE, peer, stream)
    finally:
        nccl.groupEnd()


def _reduce(
    handle: Any, rank: int, size: int, call: Call, source: Any, target: Any, stream: int
) -> None:
    dtype, op = source.dtype, call.op

    def run(given: Any, taken: Any, code: int, op: str = op, parts: int = 1) -> None:
        arguments = given.data.ptr, taken.data.ptr, taken.size * parts, code, _OPS[op]
        if call.kind == "reduce":
            handle.reduce(*arguments, call.root, stream)
        else:
            method = handle.allReduce if call.kind == "all_reduce" else handle.reduceScatter
            method(*arguments, stream)

    def run_on_copy(given: Any) -> Any:
        taken = given if target is source else cupy.empty(target.size, given.dtype)
        run(given, taken, _TYPES[given.dtype])
        return taken

    bfloat16 = dtypes.is_bfloat16(dtype)
    if op in ("max", "min") and (bfloat16 or dtype.kind == "f"):
        bits = f"int{8 * dtype.itemsize}"
        keys = run_on_copy(_widened(_keys(source.reshape(-1).view(bits), dtype, op)))
        result = _ordered(keys.astype(bits, copy=False)).view(dtype)
    elif dtype in _TYPES or bfloat16:
        return run(source, target, nccl.NCCL_BFLOAT16 if bfloat16 else _TYPES[dtype])
    elif dtype.kind == "b":
        return run(source, target, BYTE, _BOOL_OPS[op])
    elif dtype.kind in "iu":
        result = run_on_copy(_widened(source.reshape(-1))).astype(dtype)
    elif op != "prod":
        return run(source, target, _TYPES[np.finfo(dtype).dtype], parts=2)
    else:  # of complex numbers, whose parts mix
        rows = cupy.empty((size, source.size), dtype)
        handle.allGather(source.data.ptr, rows.data.ptr, source.nbytes, BYTE, stream)
        start = rank * target.size * (call.kind == "reduce_scatter")
        result, *others = (rows[each, start : start + target.size] for each in range(size))
        for other in others:
            result = result * other
    if calls.takes(call, rank):
        target.reshape(-1)[...] = result
    return None


def _widened(integers: Any) -> Any:
    """NCCL has no 16-bit integers."""
    return integers.astype(np.int32) if integers.dtype.itemsize == 2 else integers


def _keys(bits: Any, dtype: dtypes.DType, op: str) -> Any:
    """Integers that sort as these floats do, but with NaN the winner. NCCL would ignore it."""
    limits, infinity = np.iinfo(bits.dtype), np.array(np.inf, dtype).view(bits.dtype)
    number = bits.dtype.type
    is_nan = (bits & number(limits.max)) > number(infinity)
    return cupy.where(is_nan, number(limits.max if op == "max" else limits.min), _ordered(bits))


def _ordered(bits: Any) -> Any:
    """From sign and magnitude to two's complement order, and back."""
    number = bits.dtype.type
    return cupy.where(bits < number(0), bits ^ number(np.iinfo(bits.dtype).max), bits)
