"""send and recv of GPU arrays.

A message still takes its turn on the host's socket, so order and errors are the same as on CPU,
and the two ends need not both be on a GPU. A small array travels there too. A large one goes by a
communicator for that one direction, because on a shared one two ranks that both send would hang.
"""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from oarlock.kernels.arguments import Work
from oarlock.kernels.arrays.host import Array, bytes_of, on_gpu
from oarlock.kernels.backends.nccl import arrays, communicator, cuda, ordering
from oarlock.kernels.backends.nccl.backend import Nccl
from oarlock.kernels.backends.nccl.communicator import Communicator
from oarlock.kernels.backends.nccl.moves import BYTE
from oarlock.kernels.calls import Call
from oarlock.kernels.p2p import Messages

_BY_SOCKET = 64 << 10  # bytes, which is as much as a send promises to buffer
_LAG = 1.0  # seconds for which a transfer may go on after its peer has finished and left


class NcclP2P:
    def __init__(self, messages: Messages, backend: Nccl) -> None:
        self._messages = messages
        self._team = backend.team
        self._backend = backend
        self._communicators: dict[tuple[str, int], Communicator] = {}
        self._streams: dict[tuple[str, int], Any] = {}

    def prepare(self, call: Call, x: Any) -> Work:
        if not on_gpu(x):
            work = self._messages.prepare(call, x)
            if call.kind == "send":
                return work
            return ordering.count_as_pending(work)  # The sender's array may be on a GPU.
        return ordering.count_as_pending(self._prepare_on_gpu(call, x))

    def _prepare_on_gpu(self, call: Call, x: Any) -> Work:
        backend = self._backend
        with arrays.working_on(backend.device, x):
            call, array = self._messages.checked(call, arrays, x)
            ready = arrays.mark(cupy.cuda.get_current_stream())

        def work() -> Any:
            with cuda.on_device(backend.device), arrays.using(self._stream(call)) as stream:
                ready.synchronize()
                backend.check_health()  # After an abort, the array may hold rubbish.
                (self._send_from_gpu if call.kind == "send" else self._recv_on_gpu)(call, array)
                stream.synchronize()
            return None if call.kind == "send" else x

        return work

    def _send_from_gpu(self, call: Call, array: Any) -> None:
        data = arrays.plain(array)
        if data.nbytes <= _BY_SOCKET or call.root == self._team.rank:
            self._messages.send(call, data.get())
            return
        id = b"" if (call.kind, call.root) in self._communicators else communicator.new_id()
        self._messages.post(call, id, apart=data.nbytes)
        self._transfer(call, id, data)

    def _recv_on_gpu(self, call: Call, array: Any) -> None:
        arrived = self._messages.take(call, lambda: np.empty(call.shape, call.dtype), array)
        if isinstance(arrived, np.ndarray):
            # cupy.asarray would query an event, which CuPy does while it holds the GIL.
            uploaded = array if arrays.is_plain(array) else cupy.empty(call.shape, call.dtype)
            uploaded.set(arrived)
            arrived = uploaded
        if arrived is not array:
            array[...] = arrived

    def collect(
        self, call: Call, id: bytes, size: int, room: Callable[[], Array] | None, near: Any
    ) -> Any:
        """Receive an array that its sender has announced on the socket, and sends by NCCL.

        `near` is the receiver's array if that is on the GPU, and the result is then there too.
        Otherwise `room` returns the host array to fill. With no `room`, the message is dropped.
        """
        with cuda.on_device(self._backend.device), arrays.using(self._stream(call)):
            if room and near is not None:
                data = near if arrays.is_plain(near) else cupy.empty(call.shape, call.dtype)
                self._transfer(call, id, data)
                return data
            self._transfer(call, id, data := cupy.empty(size, np.uint8))
            if room:
                bytes_of(host := room())[...] = data.get()
                return host
        return None

    def _stream(self, call: Call) -> Any:
        if (way := (call.kind, call.root)) not in self._streams:
            self._streams[way] = cupy.cuda.Stream(non_blocking=True)
        return self._streams[way]

    def _transfer(self, call: Call, id: bytes, data: Any) -> None:
        way, sending, stream = (call.kind, call.root), call.kind == "send", self._stream(call)
        messages, vigil = self._messages, self._messages.vigil(call)
        if id:
            self._communicators[way] = Communicator(self._backend.device)
        link = self._communicators[way]

        def peers() -> list[int]:
            return [self._team.members[call.root]]

        def launch(handle: Any) -> None:
            # The sender is rank 0 of the communicator.
            if sending:
                handle.send(data.data.ptr, data.nbytes, BYTE, 1, stream.ptr)
            else:
                handle.recv(data.data.ptr, data.nbytes, BYTE, 0, stream.ptr)

        try:
            # Nothing is launched until both ends are ready, because a kernel that waited for its
            # peer's script would hold up CUDA's loading of others.
            stream.synchronize()
            self._meet(call)
            if id:
                link.open(2, id, int(not sending), vigil, peers)
            # The lower rank takes its lock first, so that ranks cannot wait in a circle.
            is_lower = self._team.mesh.rank < peers()[0]
            if not is_lower:
                messages.await_signal(call)
            with ordering.message_launch:
                messages.signal_peer(call)
                if is_lower:
                    messages.await_signal(call)
                link.call_blocking(launch, vigil, peers, _LAG)
                self._meet(call)
            link.watch(stream.synchronize, vigil, peers, _LAG)
        except BaseException:
            messages.break_off(call)
            link.abort()
            raise

    def _meet(self, call: Call) -> None:
        self._messages.signal_peer(call)
        self._messages.await_signal(call)
