"""Checks the arguments of a collective on arrays, and returns the work that will do it.

The checks happen when the call is made. The work reads the arrays only when its turn comes, because
an earlier call may still be writing to them.
"""

import math
import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from oarlock import interrupts, linux
from oarlock.kernels import calls, objects
from oarlock.kernels.arrays import dtypes
from oarlock.kernels.arrays.host import Array, on_gpu
from oarlock.kernels.backends.base import Backend
from oarlock.kernels.calls import Call, Site
from oarlock.kernels.validation import INVALID, check_rank, describe
from oarlock.kernels.work_queue import Work


class Layout(NamedTuple):
    """What the source of a scatter tells the other ranks about its array."""

    dtype: dtypes.DType
    shape: tuple[int, ...]
    on_gpu: bool


def prepare(backend: Backend, kind: str, x: Any, op: Any, root: Any, out: Any, site: Site) -> Work:
    """Prepare any collective for which every rank has an array `x`."""
    array = backend.memory.as_array(x)
    root = check_rank(calls.root_name(kind), root, backend.members.size)
    call = describe(kind, site, array.dtype, array.shape, op, root)
    if kind in calls.IN_PLACE:
        return _prepare_in_place(backend, call, x, array)
    return _prepare_with_result(backend, call, x, array, out)


def prepare_scatter_layout(backend: Backend, memory: Any, x: Any, src: Any, site: Site) -> Work:
    """Prepare the first half of a scatter, in which the source tells the others its Layout."""
    call = Call("scatter", site, root=check_rank("src", src, backend.members.size))
    layout = None
    if call.root == backend.members.rank:
        array = memory.as_array(x)
        described = describe("scatter", site, array.dtype, array.shape)
        _result_shape(described, backend.members.size)  # It raises if the array cannot be split.
        layout = Layout(described.dtype, described.shape, on_gpu(x))
    return partial(objects.broadcast, backend, call, layout, objects.dumps(layout))


def prepare_scatter_blocks(
    backend: Backend, layout: Layout, x: Any, src: int, out: Any, site: Site
) -> Work:
    """Prepare the second half of a scatter, which moves the data."""
    call = Call("scatter", site, layout.dtype, layout.shape, root=operator.index(src))
    source = None
    if call.root == backend.members.rank:
        source = backend.memory.as_array(x)
    return _prepare_with_result(backend, call, x, source, out)


def prepare_scatter(backend: Backend, x: Any, src: Any, out: Any, site: Site) -> Work:
    """Prepare both halves of a scatter as one piece of work."""
    learn_layout = prepare_scatter_layout(backend, backend.memory, x, src, site)

    def work() -> Any:
        layout = learn_layout()
        try:
            move_blocks = prepare_scatter_blocks(backend, layout, x, src, out, site)
        except INVALID as error:
            if not interrupts.is_interrupt(error):
                backend.decline(Call("scatter", site), str(error))
            raise
        return move_blocks()

    return work


def prepare_empty(backend: Backend, shape: Any, dtype: Any, site: Site) -> Work:
    if isinstance(dtype, str) and dtype == "bfloat16":
        dtype = dtypes.bfloat16()
    dtype = np.dtype(dtype)
    dtypes.check_movable(dtype)
    if not np.iterable(shape):
        shape = [shape]
    shape = tuple(map(operator.index, shape))
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape has no negative lengths, unlike {list(shape)}")
    call = Call("empty", site, dtype, shape)
    size = math.prod(shape) * dtype.itemsize
    # The system would grant any amount of shared memory, and then kill the rank that used it.
    memory = linux.physical_memory()
    if size > memory:
        raise MemoryError(f"{call} needs {size:,} bytes, more than this host has: {memory:,}")

    def work() -> Array:
        backend.run(call.part("barrier"))
        return np.ndarray(shape, dtype, backend.allocate(call, size))

    return work


def _prepare_in_place(backend: Backend, call: Call, x: Any, array: Array) -> Work:
    is_overwritten = calls.takes(call, backend.members.rank)
    if is_overwritten:
        backend.memory.check_writable(array)

    def work() -> Any:
        try:
            data = backend.memory.plain(array)
        except MemoryError as error:
            backend.decline(call, f"out of memory: {error}")
            raise
        backend.run(call, data, data)
        if is_overwritten and data is not array:
            array[...] = data
        return x

    return work


def _prepare_with_result(backend: Backend, call: Call, x: Any, array: Any, out: Any) -> Work:
    """Prepare a call whose result goes into `out`, or into a new array of the same type as `x`."""
    memory = backend.memory
    shape = _result_shape(call, backend.members.size)
    if not calls.takes(call, backend.members.rank):
        return lambda: backend.run(call, memory.plain(array), None)
    if out is None:
        target = memory.empty(shape, call.dtype)
        # This cannot be left for later, because a framework that takes over a GPU array waits for
        # the work that is queued on it.
        result = memory.like(x, target)
    else:
        target = memory.as_array(out)
        _check_fit(target, call.dtype, shape)
        memory.check_writable(target)
        result = out

    def work() -> Any:
        source = array
        staged = target
        try:
            if source is not None:
                if memory.may_overlap(source, target) and not _stays(backend, call, source, target):
                    source = source.copy()
                source = memory.plain(source)
            if not memory.is_plain(target):
                staged = memory.empty(shape, call.dtype)
        except MemoryError as error:
            backend.decline(call, f"out of memory: {error}")
            raise
        backend.run(call, source, staged)
        if staged is not target:
            target[...] = staged
        return result

    return work


def _stays(backend: Backend, call: Call, source: Array, target: Array) -> bool:
    """Say whether the source is this rank's block of a gather's target, and can be left there."""
    if not backend.gathers_in_place or call.kind in calls.DEALING:
        return False
    return bool(source.ctypes.data == target[backend.members.rank, ...].ctypes.data)


def _result_shape(call: Call, size: int) -> tuple[int, ...]:
    shape = call.shape
    if call.kind not in calls.DEALING:
        return size, *shape
    if not shape or shape[0] % size:
        raise ValueError(
            f"{call.kind} cuts axis 0 into {size} equal blocks, which the shape {list(shape)} "
            f"does not allow; pad that axis to a multiple of {size}"
        )
    if call.kind == "all_to_all":
        return shape
    return shape[0] // size, *shape[1:]


def _check_fit(target: Array, dtype: dtypes.DType, shape: tuple[int, ...]) -> None:
    if target.shape != shape or dtypes.native(target.dtype) != dtype:
        raise ValueError(
            f"out must be {dtype}{list(shape)} like the result, "
            f"not {target.dtype}{list(target.shape)}"
        )
