"""Prepares the messages of a group that has GPUs, as p2p.py does for arrays on the host.

A message that may make CUDA calls counts as pending until it is done. nccl/ordering.py says why.
"""

from typing import Any

import cupy

from oarlock.kernels.arrays.host import bytes_of, on_gpu
from oarlock.kernels.backends.nccl import arrays, cuda, ordering
from oarlock.kernels.backends.nccl.backend import Nccl
from oarlock.kernels.calls import Call
from oarlock.kernels.inbox import Envelope
from oarlock.kernels.message_notes import Note
from oarlock.kernels.p2p import Messages, describe_array
from oarlock.kernels.work_queue import Work


def prepare(
    gpu: Nccl, messages: Messages, call: Call, envelope: Envelope, x: Any, any_shape: bool
) -> Work:
    """Prepare the send or recv of an array, whether that is on the GPU or on the host."""
    if x is None and call.kind == "recv":
        return ordering.count_as_pending(_prepare_new(gpu, messages, call, envelope))
    if on_gpu(x):
        return ordering.count_as_pending(
            _prepare_on_gpu(gpu, messages, call, envelope, x, any_shape)
        )
    work = messages.prepare(call, envelope, x, any_shape)
    if call.kind == "send":
        return work
    return ordering.count_as_pending(work)  # The next message may be an array from a GPU.


def prepare_object(
    gpu: Nccl, messages: Messages, call: Call, envelope: Envelope, value: Any
) -> Work:
    work = messages.prepare_object(call, envelope, value)
    if call.kind == "send":
        return work
    return ordering.count_as_pending(gpu.on_callers_stream(work))


def _prepare_new(gpu: Nccl, messages: Messages, call: Call, envelope: Envelope) -> Work:
    """Prepare a recv into a new array, which is on the GPU if the sender's is."""
    with arrays.working_on(gpu.device, None):
        callers_stream = cupy.cuda.get_current_stream()

    def gpu_array(note: Note, data: Any) -> Any:
        # CuPy keeps a pool for each stream, and the array's memory will be used on the caller's.
        # Work that is queued there may still use that memory, for an array that has been freed.
        with arrays.using(callers_stream):
            array = cupy.empty(note.shape, note.dtype)
            arrays.mark(callers_stream).synchronize()
        gpu.check_health()
        if data is not None:
            arrays.upload(data, array)
        return array

    def work() -> Any:
        with cuda.on_device(gpu.device), arrays.using(gpu.transport.stream_of(call)) as stream:
            result = messages.take_new(call, envelope, gpu_array)
            stream.synchronize()
        return result

    return work


def _prepare_on_gpu(
    gpu: Nccl, messages: Messages, call: Call, envelope: Envelope, x: Any, any_shape: bool
) -> Work:
    with arrays.working_on(gpu.device, x):
        array = arrays.as_array(x)
        call = describe_array(call, arrays, array, any_shape)
        ready = arrays.mark(cupy.cuda.get_current_stream())

    def work() -> Any:
        result = None
        with cuda.on_device(gpu.device), arrays.using(gpu.transport.stream_of(call)) as stream:
            ready.synchronize()
            gpu.check_health()  # After an abort, the array may hold rubbish.
            if call.kind == "send":
                _send(messages, call, envelope, array)
            else:
                _recv(messages, call, envelope, array)
                result = x
            stream.synchronize()
        return result

    return work


def _send(messages: Messages, call: Call, envelope: Envelope, array: Any) -> None:
    data = arrays.plain(array)
    if call.root == messages.members.rank:  # A message to oneself is stored on the host.
        data = bytes_of(data.get()).data
    messages.post(call, envelope, data, on_gpu=True)


def _recv(messages: Messages, call: Call, envelope: Envelope, array: Any) -> None:
    staged = array
    if not arrays.is_plain(array):
        staged = cupy.empty(array.shape, call.dtype)
        cupy.cuda.get_current_stream().synchronize()  # Another stream may fill it.
    arrived = messages.take(call, envelope, lambda _: staged)
    if arrived is not staged:
        arrays.upload(arrived, staged)
    if staged is not array:
        array[...] = staged
