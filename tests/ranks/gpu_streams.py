"""A rank program: GPU calls keep their place on the caller's stream, and keep their arrays."""

import sys
import threading
import time

import cupy
import numpy as np
from cases import has_bfloat16
from gpu_tools import hold_stream

import oarlock

group = oarlock.init("nccl")
size, length = group.size, 1 << 18


def check(x, value):
    assert (x.get() == value).all(), (x.get(), value)


def on_a_stream_of_its_own():
    with cupy.cuda.Stream(non_blocking=True):
        for wait in True, False:
            x = cupy.full(2 * length, 1.0)[::2]  # It is strided, so copies must be in order too.
            x[...] = x + 1
            result = group.all_reduce(x, wait=wait)
            if not wait:
                result = result.wait()
            check(result * 2, 4 * size)


def on_a_stream_that_is_in_use():
    before, stream = cupy.cuda.get_current_stream(), cupy.cuda.Stream(non_blocking=True)
    stream.use()
    group.all_reduce(cupy.full(3, 1.0), wait=False).wait()
    assert cupy.cuda.get_current_stream() is stream
    stream.synchronize()
    before.use()


def on_the_threads_default_stream():
    """This is the group's first all-to-all, which another thread hands to NCCL."""
    with cupy.cuda.Stream.ptds:
        x, out = cupy.zeros(size), cupy.zeros(size)
        for step in range(1, 3):
            x[...] = 7
            cupy.cuda.Stream.ptds.launch_host_func(time.sleep, 0.1)  # a slow kernel
            x[...] = step
            check(group.all_to_all(x, out=out), step)


def with_an_output_that_overlaps():
    x = cupy.asarray(np.arange(size * length + 1.0))
    group.reduce_scatter(x[:-1], out=x[1 : length + 1])
    check(x[1 : length + 1], size * (np.arange(length) + group.rank * length))


def with_arrays_that_the_caller_drops():
    tasks = [group.all_gather(cupy.full(length, step), wait=False) for step in range(4)]
    cupy.full(length, -1).get()  # By now, whatever was freed has been used again.
    for step, task in enumerate(tasks):
        check(task.result(), step)


def in_order_across_streams():
    x = cupy.full(2 * length, 1.0)[::2]
    task = group.all_reduce(x, wait=False)
    check(group.all_reduce(x), size**2)
    assert task.wait(30) is x


def from_a_new_thread():
    x, results = cupy.full(3, 1.0), []
    cupy.cuda.get_current_stream().synchronize()
    thread = threading.Thread(target=lambda: results.append(group.all_reduce(x, wait=False)))
    thread.start()
    thread.join()
    check(results[0].wait(), size)


def between_the_host_and_the_gpu():
    after, before = (group.rank + 1) % size, (group.rank - 1) % size
    for count in 3, length:
        for sent, room in (
            (cupy.full(count, 5.0), np.empty(count)),
            (np.full(count, 5.0), cupy.empty(count)),
        ):
            sending = group.send(sent, after, wait=False)
            check(cupy.asarray(group.recv(room, before)), 5)
            sending.wait()
        sending = group.send(cupy.full(count, 5.0), after, wait=False)
        try:
            group.recv(cupy.empty(count + 1), before)
        except oarlock.CollectiveMismatch:
            sending.wait()
        else:
            raise AssertionError("a recv of another shape passed")
    source = None
    if group.rank == 0:
        source = cupy.full(size, 7.0)
    check(group.scatter(source), 7)


def repeated_from_one_line():
    """From the second time on, a plain call takes a shortcut, which must be just as careful."""
    stream = cupy.cuda.Stream(non_blocking=True)
    arrays = [cupy.ones(6), cupy.ones(12)[::2], cupy.ones((2, 3)).T, cupy.ones(6, "int16")]
    cupy.cuda.get_current_stream().synchronize()
    with stream:
        for x in arrays * 3:
            x[...] = group.rank + 1
            check(group.all_reduce(x), size * (size + 1) // 2)
            for root in range(size):
                x[...] = group.rank
                check(group.broadcast(x, src=root), root)
                expected = root
                if group.rank == root:
                    expected = root * size
                check(group.reduce(x, root, "sum"), expected)
        x = arrays[0]
        x[...] = 1
        for wait in True, True, False, True, True:
            group.all_reduce(x, wait=wait)
        check(x, size**5)
        for _ in range(1500):  # This is more than may be unfinished at once.
            group.all_reduce(x, "avg")
        assert np.allclose(x.get(), size**5)


def with_callbacks_that_wait():
    x, done = cupy.full(3, 1.0), threading.Event()
    release = hold_stream()
    first, second = [group.all_reduce(x, wait=False) for _ in range(2)]
    first.add_done_callback(lambda _: (second.result(), done.set()))
    release.set()
    done.wait()
    check(x, size**2)


def inside_objects():
    """Another thread unpickles these."""
    for x in group.all_gather_object(cupy.full(3, 4.0), wait=False).result():
        assert x.device.id == cupy.cuda.runtime.getDevice()
        check(x, 4)


def with_pytorchs_tensors():
    import torch

    torch.cuda.set_device(cupy.cuda.runtime.getDevice())
    with torch.cuda.stream(torch.cuda.Stream()):
        dtypes = [torch.float32]
        if has_bfloat16(cupy):
            dtypes.append(torch.bfloat16)
        for dtype in dtypes:
            x = torch.ones(length, dtype=dtype, device="cuda") + 1
            assert group.all_reduce(x) is x
            everyones = group.all_gather(x, wait=False).wait()
            assert everyones.dtype == dtype
            assert (everyones == 2 * size).all()


on_a_stream_of_its_own()
on_a_stream_that_is_in_use()
on_the_threads_default_stream()
with_an_output_that_overlaps()
with_arrays_that_the_caller_drops()
in_order_across_streams()
from_a_new_thread()
between_the_host_and_the_gpu()
repeated_from_one_line()
with_callbacks_that_wait()
inside_objects()
if sys.argv[1:] == ["torch"]:
    with_pytorchs_tensors()
print("all in order")
