"""The transport for the messages of a group that has GPUs.

Every message takes its turn on the CPU backend's transport. So order and errors are the same as on
the CPU, and the two ends need not both be on a GPU. A small array travels there too. A large one
follows by a communicator for that one direction, because two ranks that both sent on a shared
communicator would hang.
"""

import socket
import struct
import threading
from collections.abc import Collection, Sequence
from typing import Any

import cupy
import numpy as np

from oarlock.kernels.arrays.host import bytes_of
from oarlock.kernels.backends.nccl import arrays, communicator, cuda, ordering
from oarlock.kernels.backends.nccl.communicator import Communicator
from oarlock.kernels.backends.nccl.moves import BYTE
from oarlock.kernels.backends.nccl.watchdog import FINISHED
from oarlock.kernels.backends.transport import Header, Transport
from oarlock.kernels.calls import Call
from oarlock.kernels.peers.members import Members
from oarlock.kernels.peers.monitor import CallMonitor
from oarlock.kernels.peers.transfer import Flow, transfer

_BY_HOST = 64 << 10  # Arrays up to this many bytes go by the host. A send promises to buffer them.
_LAG = 1.0  # A transfer may go on for this many seconds after its peer has finished and left.

# This goes in front of each note. It is the number of bytes that follow by NCCL, or 0. If any do,
# the message on the host holds only the id of a new communicator, or nothing.
_BY_NCCL = struct.Struct("<Q")


class _Link:
    """One direction between this rank and one other."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # A sender holds it from its header to the end of its array.
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.communicator: Communicator | None = None
        self.signals: socket.socket | None = None  # The two ends keep in step by single bytes.

    def close_signals(self) -> None:
        if self.signals is not None:
            self.signals.close()


class NcclTransport:
    """A Transport that also takes plain CuPy arrays, as the data to send or the buffer to fill."""

    def __init__(self, members: Members, host: Transport, device: int) -> None:
        self._members = members
        self._host = host
        self._device = device
        self._links: dict[tuple[str, int], _Link] = {}  # by the call's kind and root

    def send(self, call: Call, header: Header, data: Any) -> None:
        if isinstance(data, cupy.ndarray):
            if header.length > _BY_HOST:
                self._send_by_nccl(call, header, data)
                return
            data = bytes_of(data.get()).data
        self._host.send(call, header._replace(note=_BY_NCCL.pack(0) + header.note), data)

    def peek(self, rank: int) -> Header | None:
        outer = self._host.peek(rank)
        if outer is None:
            return None
        (by_nccl,) = _BY_NCCL.unpack_from(outer.note)
        return outer._replace(length=by_nccl or outer.length, note=outer.note[_BY_NCCL.size :])

    def recv(self, call: Call, header: Header, buffer: Any) -> None:
        outer = self._host.peek(call.root)
        self._members.directory.raise_if_dropped()
        assert outer
        (by_nccl,) = _BY_NCCL.unpack_from(outer.note)
        if not by_nccl and not isinstance(buffer, cupy.ndarray):
            self._host.recv(call, outer, buffer)
            return
        staged = np.empty(outer.length, np.uint8)
        try:
            self._host.recv(call, outer, staged.data)
            if by_nccl:
                self._recv_by_nccl(call, staged.tobytes(), by_nccl, buffer)
        except BaseException as error:
            if by_nccl:
                self.break_off(call, error)
            raise
        if not by_nccl:
            arrays.upload(staged, buffer)

    def wait(self, ranks: Sequence[int]) -> None:
        self._host.wait(ranks)

    def monitor(self, call: Call) -> CallMonitor:
        return self._host.monitor(call)

    def check_senders(
        self, monitor: CallMonitor, ranks: Sequence[int], drained: Collection[int], at: float
    ) -> None:
        self._host.check_senders(monitor, ranks, drained, at)

    def break_off(self, call: Call, error: BaseException) -> None:
        self._host.break_off(call, error)
        link = self._links.get((call.kind, call.root))
        if link is not None:
            link.close_signals()
            if link.communicator is not None:
                link.communicator.abort()

    def close(self) -> None:
        """Close the host's transport. The backend calls `release` from a thread that may block."""
        self._host.close()

    def release(self) -> None:
        """Abort the communicators, and wait until the GPU has let go of the messages' arrays."""
        while self._links:
            _, link = self._links.popitem()
            if link.communicator is not None:
                link.communicator.release()
            with link.lock:
                link.close_signals()
            link.stream.synchronize()

    def stream_of(self, call: Call) -> Any:
        """Return the stream for the CUDA calls of a message. The rank's device must be current."""
        return self._link_of(call).stream

    def _link_of(self, call: Call) -> _Link:
        key = call.kind, call.root
        if key not in self._links:
            self._links.setdefault(key, _Link())
        return self._links[key]

    def _send_by_nccl(self, call: Call, header: Header, data: Any) -> None:
        link = self._link_of(call)
        with link.lock:
            id = b""
            if link.communicator is None:
                id = communicator.new_id()
            note = _BY_NCCL.pack(header.length) + header.note
            try:
                self._host.send(call, header._replace(length=len(id), note=note), id)
                self._transfer(call, link, id, data)
            except BaseException as error:
                self.break_off(call, error)
                raise

    def _recv_by_nccl(self, call: Call, id: bytes, length: int, buffer: Any) -> None:
        """Receive an array into a buffer on the GPU or the host, or with None throw it away."""
        with cuda.on_device(self._device):
            link = self._link_of(call)
            with link.lock, arrays.using(link.stream):
                if isinstance(buffer, cupy.ndarray):
                    self._transfer(call, link, id, buffer)
                    return
                on_gpu = cupy.empty(length, np.uint8)
                self._transfer(call, link, id, on_gpu)
                if buffer is not None:
                    np.frombuffer(buffer, np.uint8)[...] = on_gpu.get()

    def _transfer(self, call: Call, link: _Link, id: bytes, data: Any) -> None:
        """Move one array by NCCL. With an `id`, first make the link's communicator."""
        is_sender = call.kind == "send"
        peer = self._members.ranks[call.root]
        monitor = self.monitor(call)

        def peers() -> list[int]:
            return [peer]

        def unfinished_peers() -> list[int]:
            """A peer that has done its part is not lost, however long its bytes take to come."""
            directory = self._members.directory
            if directory.monitor.gave_up(peer, FINISHED):
                return [directory.rank]  # The timeout must still count.
            return [peer]

        def signal() -> None:
            assert link.signals
            transfer([Flow(peer, link.signals, True, [b"."])], monitor)

        def await_signal() -> None:
            assert link.signals
            transfer([Flow(peer, link.signals, False, [bytearray(1)])], monitor)

        def launch(handle: Any) -> None:
            # The sender is rank 0 of the communicator.
            if is_sender:
                handle.send(data.data.ptr, data.nbytes, BYTE, 1, link.stream.ptr)
            else:
                handle.recv(data.data.ptr, data.nbytes, BYTE, 0, link.stream.ptr)

        if id and is_sender:
            link.signals = self._members.dial(call.root, "signals", monitor)
        elif id:
            link.signals = self._members.accept(call.root, "signals", monitor)
        # Nothing is launched until both ends are ready, because a kernel that waited for its
        # peer's script would hold up CUDA's loading of others.
        link.stream.synchronize()
        signal()
        await_signal()
        if id:
            link.communicator = Communicator(self._device)
            link.communicator.open(2, id, int(not is_sender), monitor, peers)
        assert link.communicator
        # The lower rank takes its lock first, so that ranks cannot wait in a circle.
        is_lower = self._members.directory.rank < peer
        if not is_lower:
            await_signal()
        with ordering.message_launch:
            signal()
            if is_lower:
                await_signal()
            link.communicator.call_blocking(launch, monitor, peers, _LAG)
            signal()
            await_signal()
        link.communicator.watch(link.stream.synchronize, monitor, unfinished_peers, _LAG)
