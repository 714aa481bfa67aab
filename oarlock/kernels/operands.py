"""Checks the arguments of an array collective, and readies the work that is to do it.

Checks happen when the call is made. Arrays are read only when its turn comes, because an earlier
call may still be writing them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock import linux
from oarlock.kernels import calls, dtypes, objects
from oarlock.kernels.arrays import Array, as_array, check_writable, is_plain, like, plain
from oarlock.kernels.backend import Backend
from oarlock.kernels.calls import OPS, Call, Site

Work = Callable[[], Any]


def check_rank(name: str, rank: Any, size: int) -> int:
    if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < size:
        raise ValueError(f"{name} must be a rank from 0 to {size - 1}, not {rank!r}")
    return operator.index(rank)


def describe(kind: str, site: Site, array: Array, op: Any = "sum", root: int = 0) -> Call:
    if kind not in calls.REDUCING:
        dtypes.check_movable(array.dtype)
    elif isinstance(op, str) and op in OPS:
        dtypes.check_reducible(array.dtype, op := OPS[OPS.index(op)])
    else:
        raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    return Call(kind, site, dtypes.native(array.dtype), array.shape, op, root)


def prepare(backend: Backend, kind: str, x: Any, op: Any, root: Any, out: Any, site: Site) -> Work:
    team = backend.team
    root = check_rank(calls.root_name(kind), root, team.size)
    if kind == "scatter" and root != team.rank:
        return _await_scatter(backend, Call(kind, site, root=root), x, out)
    array = as_array(x)
    call = describe(kind, site, array, op, root)
    if kind in calls.IN_PLACE:
        return _in_place(backend, call, x, array)
    shape = _result_shape(call, team.size)
    if not calls.takes(call, team.rank):
        return lambda: backend.run(call, plain(array), None)
    target = np.empty(shape, call.dtype) if out is None else _checked_out(out, call.dtype, shape)

    def work() -> Any:
        source = np.array(array) if np.may_share_memory(array, target) else array
        if kind == "scatter":
            layout = objects.dumps((call.dtype, call.shape))
            objects.broadcast(backend, Call(kind, site, root=root), None, layout)
        _fill(backend, call, plain(source), target)
        return like(x, target) if out is None else out

    return work


def prepare_empty(backend: Backend, site: Site, shape: Any, dtype: Any) -> Work:
    is_bfloat16 = isinstance(dtype, str) and dtype == "bfloat16"
    dtype = dtypes.bfloat16() if is_bfloat16 else np.dtype(dtype)
    dtypes.check_movable(dtype)
    shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape has no negative lengths, unlike {list(shape)}")
    call, size = Call("empty", site, dtype, shape), math.prod(shape) * dtype.itemsize
    # The system would grant any amount of shared memory, and kill the rank that used it.
    if size > linux.physical_memory():
        raise MemoryError(f"{call} needs {size:,} bytes, which is more than this host has")

    def work() -> Array:
        backend.run(call.part("barrier"))
        return np.ndarray(shape, dtype, backend.allocate(call, size))

    return work


def _in_place(backend: Backend, call: Call, x: Any, array: Array) -> Work:
    if changes := calls.takes(call, backend.team.rank):
        check_writable(array)

    def work() -> Any:
        data = plain(array)
        backend.run(call, data, data)
        if changes and data is not array:
            array[...] = data
        return x

    return work


def _await_scatter(backend: Backend, call: Call, x: Any, out: Any) -> Work:
    """Only the source knows the dtype and the shape, so it sends them first."""

    def work() -> Any:
        dtype, shape = objects.broadcast(backend, call, None, b"")
        told = call._replace(dtype=dtype, shape=shape)
        shape = _result_shape(told, backend.team.size)
        try:
            target = np.empty(shape, dtype) if out is None else _checked_out(out, dtype, shape)
        except (TypeError, ValueError, MemoryError) as error:
            backend.decline(call, str(error))
            raise
        _fill(backend, told, None, target)
        return like(x, target) if out is None else out

    return work


def _fill(backend: Backend, call: Call, source: Array | None, target: Array) -> None:
    staged = target if is_plain(target) else np.empty(target.shape, call.dtype)
    backend.run(call, source, staged)
    if staged is not target:
        target[...] = staged


def _result_shape(call: Call, size: int) -> tuple[int, ...]:
    shape = call.shape
    if call.kind not in calls.DEALING:
        return size, *shape
    if not shape or shape[0] % size:
        raise ValueError(
            f"{call.kind} cuts axis 0 into {size} equal blocks, which the shape {list(shape)} "
            f"does not allow; pad that axis to a multiple of {size}"
        )
    return shape if call.kind == "all_to_all" else (shape[0] // size, *shape[1:])


def _checked_out(out: Any, dtype: dtypes.DType, shape: tuple[int, ...]) -> Array:
    target = as_array(out)
    if target.shape != shape or dtypes.native(target.dtype) != dtype:
        raise ValueError(
            f"out must be {dtype}{list(shape)} like the result, "
            f"not {target.dtype}{list(target.shape)}"
        )
    check_writable(target)
    return target
