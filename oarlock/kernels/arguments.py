"""Checks the arguments of an array collective, and readies the work that is to do it.

Checks happen when the call is made. Arrays are read only when its turn comes, because an earlier
call may still be writing them.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oarlock import linux
from oarlock.kernels import calls, objects
from oarlock.kernels.arrays import dtypes
from oarlock.kernels.arrays.host import Array, on_gpu
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import OPS, Call, Site

Work = Callable[[], Any]

INVALID = TypeError, ValueError, MemoryError  # what a call's own arguments can raise


class Layout(NamedTuple):
    dtype: dtypes.DType
    shape: tuple[int, ...]
    on_gpu: bool


def check_rank(name: str, rank: Any, size: int) -> int:
    if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < size:
        raise ValueError(f"{name} must be a rank from 0 to {size - 1}, not {rank!r}")
    return operator.index(rank)


def check_op(op: Any) -> str:
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
    return OPS[OPS.index(op)]  # plain text, even for a member of an enum


def describe(
    kind: str, site: Site, dtype: Any, shape: tuple[int, ...], op: Any = "sum", root: int = 0
) -> Call:
    if kind not in calls.REDUCING:
        dtypes.check_movable(dtype)
    else:
        dtypes.check_reducible(dtype, op := check_op(op))
    return Call(kind, site, dtypes.native(dtype), shape, op, root)


def prepare(backend: Backend, kind: str, x: Any, op: Any, root: Any, out: Any, site: Site) -> Work:
    array = backend.memory.as_array(x)
    root = check_rank(calls.root_name(kind), root, backend.team.size)
    call = describe(kind, site, array.dtype, array.shape, op, root)
    if kind in calls.IN_PLACE:
        return _in_place(backend, call, x, array)
    return _into_new(backend, call, x, array, out)


def prepare_layout(backend: Backend, memory: Any, x: Any, src: Any, site: Site) -> Work:
    """The first half of a scatter, whose source alone knows its dtype, its shape and its place."""
    call = Call("scatter", site, root=check_rank("src", src, backend.team.size))
    layout = None
    if call.root == backend.team.rank:
        array = memory.as_array(x)
        told = describe("scatter", site, array.dtype, array.shape)
        _result_shape(told, backend.team.size)
        layout = Layout(told.dtype, told.shape, on_gpu(x))
    return partial(objects.broadcast, backend, call, layout, objects.dumps(layout))


def prepare_dealing(
    backend: Backend, layout: Layout, x: Any, src: int, out: Any, site: Site
) -> Work:
    call = Call("scatter", site, layout.dtype, layout.shape, root=operator.index(src))
    source = backend.memory.as_array(x) if call.root == backend.team.rank else None
    return _into_new(backend, call, x, source, out)


def prepare_scatter(backend: Backend, x: Any, src: Any, out: Any, site: Site) -> Work:
    """Both halves in one turn."""
    learn = prepare_layout(backend, backend.memory, x, src, site)

    def work() -> Any:
        layout = learn()
        try:
            deal = prepare_dealing(backend, layout, x, src, out, site)
        except INVALID as error:
            backend.decline(Call("scatter", site), str(error))
            raise
        return deal()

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
    if size > (memory := linux.physical_memory()):
        raise MemoryError(f"{call} needs {size:,} bytes, more than this host has: {memory:,}")

    def work() -> Array:
        backend.run(call.part("barrier"))
        return np.ndarray(shape, dtype, backend.allocate(call, size))

    return work


def _in_place(backend: Backend, call: Call, x: Any, array: Array) -> Work:
    if changes := calls.takes(call, backend.team.rank):
        backend.memory.check_writable(array)

    def work() -> Any:
        try:
            data = backend.memory.plain(array)
        except MemoryError as error:
            backend.decline(call, f"out of memory: {error}")
            raise
        backend.run(call, data, data)
        if changes and data is not array:
            array[...] = data
        return x

    return work


def _into_new(backend: Backend, call: Call, x: Any, array: Any, out: Any) -> Work:
    memory, shape = backend.memory, _result_shape(call, backend.team.size)
    if not calls.takes(call, backend.team.rank):
        return lambda: backend.run(call, memory.plain(array), None)
    target = memory.empty(shape, call.dtype) if out is None else memory.as_array(out)
    if out is not None:
        _check_fit(target, call.dtype, shape)
        memory.check_writable(target)

    # Now, because a framework that takes a GPU array waits for the work that is queued on it.
    result = memory.like(x, target) if out is None else out

    def work() -> Any:
        source = array
        try:
            if array is not None:
                source = memory.plain(array.copy() if memory.may_overlap(array, target) else array)
            staged = target if memory.is_plain(target) else memory.empty(shape, call.dtype)
        except MemoryError as error:
            backend.decline(call, f"out of memory: {error}")
            raise
        backend.run(call, source, staged)
        if staged is not target:
            target[...] = staged
        return result

    return work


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


def _check_fit(target: Array, dtype: dtypes.DType, shape: tuple[int, ...]) -> None:
    if target.shape != shape or dtypes.native(target.dtype) != dtype:
        raise ValueError(
            f"out must be {dtype}{list(shape)} like the result, "
            f"not {target.dtype}{list(target.shape)}"
        )
