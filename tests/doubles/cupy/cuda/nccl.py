"""A stand-in for cupy.cuda.nccl, which moves bytes between processes over Unix sockets.

It keeps NCCL's hard edges. A communicator's calls run in order, whatever their streams. A send
waits for its recv. A dead peer or a wrong count means a hang, until `abort`. max and min ignore
NaN, halves are not widened, and two ranks on one GPU are refused.
"""

import collections
import contextlib
import functools
import operator
import os
import queue
import threading
import time
from multiprocessing import connection

import ml_dtypes
import numpy as np

import cupy
from cupy import cuda

available = "DOUBLE_NO_NCCL" not in os.environ

NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = range(6, 10)

_DTYPES = [
    *map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16])
]
_UFUNCS = np.add, np.multiply, np.fmax, np.fmin, np.add
_OLD = cupy.__version__.startswith("13.")

_local = threading.local()


class NcclError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"NCCL error {status}")
        self.status = status


class _Aborted(Exception):
    pass


def get_version():
    return 22809


def get_unique_id():
    id = os.urandom(128)
    return tuple(memoryview(id).cast("b")) if _OLD else id


def groupStart():
    _local.group = []


def groupEnd():
    group, _local.group = _local.group, None
    if group:
        (communicator, stream), *others = {entry[:2] for entry in group}
        assert not others
        communicator._queue(stream, [entry[2] for entry in group])


def _array(pointer, count, datatype):
    dtype = _DTYPES[datatype]
    return cupy.memory_at(pointer, count * dtype.itemsize).view(dtype)


def _typed(method):
    @functools.wraps(method)
    def checked(self, *arguments):
        assert all(operator.index(each) >= 0 for each in arguments)
        assert not self._ended.is_set(), "a communicator was used after it had been freed"
        if self._error:
            raise NcclError(self._error)
        self._connect(method.__name__ in ("send", "recv"))
        return method(self, *arguments)

    return checked


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        if not isinstance(commId, tuple if _OLD else bytes):
            raise TypeError("Argument 'commId' has incorrect type")
        assert len(commId) == 128
        assert not _OLD or all(-128 <= char < 128 for char in commId)
        name = "\0nccl-double-" + bytes(char & 255 for char in commId[:16]).hex()
        self._rank, self._ranks, self._error = rank, range(ndev), 0
        self._ended, self._latest, self._connected = threading.Event(), None, set()
        self._inbox = collections.defaultdict(queue.SimpleQueue)
        self._sending, self._links = threading.Lock(), {}
        with connection.Listener(f"{name}-{rank}", backlog=64) as listener:
            for peer in range(rank):
                while peer not in self._links:
                    with contextlib.suppress(ConnectionError):
                        self._links[peer] = connection.Client(f"{name}-{peer}")
                        self._links[peer].send(rank)
                    time.sleep(0.005)
            for _ in range(rank + 1, ndev):
                link = listener.accept()
                self._links[link.recv()] = link
        for peer, link in self._links.items():
            threading.Thread(target=self._listen, args=(peer, link), daemon=True).start()
        place = os.environ.get("NCCL_HOSTID"), cuda.Device().pci_bus_id
        if len(set(self._trade("place", place))) < ndev:
            raise NcclError(5)

    def abort(self):
        assert not self._ended.is_set(), "a communicator was freed twice"
        self._ended.set()

    def destroy(self):
        self.abort()

    def check_async_error(self):
        if self._error:
            raise NcclError(self._error)

    @_typed
    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        def work():
            _array(recvbuf, count, datatype)[...] = self._combine(sendbuf, count, datatype, op)

        self._queue(stream, [work])

    @_typed
    def reduce(self, sendbuf, recvbuf, count, datatype, op, root, stream):
        def work():
            total = self._combine(sendbuf, count, datatype, op)
            if root == self._rank:
                _array(recvbuf, count, datatype)[...] = total

        self._queue(stream, [work])

    @_typed
    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        def work():
            total = self._combine(sendbuf, recvcount * len(self._ranks), datatype, op)
            _array(recvbuf, recvcount, datatype)[...] = total.reshape(-1, recvcount)[self._rank]

        self._queue(stream, [work])

    @_typed
    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        def work():
            _array(recvbuff, count, datatype)[...] = self._everyones(sendbuff, count, datatype)[
                root
            ]

        self._queue(stream, [work])

    @_typed
    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        def work():
            rows = self._everyones(sendbuf, count, datatype)
            _array(recvbuf, count * len(rows), datatype)[...] = np.concatenate(rows)

        self._queue(stream, [work])

    @_typed
    def send(self, sendbuf, count, datatype, peer, stream):
        def work():
            self._tell(peer, "message", _array(sendbuf, count, datatype).tobytes())
            self._hear(peer, "receipt")

        self._queue_or_group(stream, work)

    @_typed
    def recv(self, recvbuf, count, datatype, peer, stream):
        def work():
            _array(recvbuf, count, datatype)[...] = self._fitting(
                self._hear(peer, "message"), count, datatype
            )
            self._tell(peer, "receipt", None)

        self._queue_or_group(stream, work)

    def _connect(self, kind):
        """The first collective, and the first send or recv, block until all ranks have made one."""
        if kind not in self._connected:
            self._connected.add(kind)
            try:
                self._trade("connect", None)
            except _Aborted:
                raise NcclError(3) from None

    def _queue_or_group(self, stream, work):
        if getattr(_local, "group", None) is None:
            self._queue(stream, [work])
        else:
            _local.group.append((self, stream, work))

    def _queue(self, pointer, works):
        def attempt(work):
            np.seterr(all="ignore")
            with contextlib.suppress(_Aborted):
                work()

        def together():
            threads = [threading.Thread(target=attempt, args=[w], daemon=True) for w in works[1:]]
            for thread in threads:
                thread.start()
            attempt(works[0])
            for thread in threads:
                thread.join()

        stream = cuda.STREAMS[pointer]
        if self._latest:
            stream.wait_event(self._latest)
        stream.put(together)
        self._latest = stream.record()

    def _combine(self, pointer, count, datatype, op):
        rows = self._everyones(pointer, count, datatype)
        if op == NCCL_AVG:
            rows = [row * row.dtype.type(1 / len(rows)) for row in rows]
        return functools.reduce(_UFUNCS[op], reversed(rows))  # in no order that the CPU uses

    def _everyones(self, pointer, count, datatype):
        given = self._trade("collective", _array(pointer, count, datatype).tobytes())
        return [self._fitting(data, count, datatype) for data in given]

    def _fitting(self, data, count, datatype):
        if len(data) != count * _DTYPES[datatype].itemsize:
            self._ended.wait()
            raise _Aborted
        return np.frombuffer(data, _DTYPES[datatype])

    def _trade(self, topic, value):
        for peer in self._ranks:
            self._tell(peer, topic, value)
        return [self._hear(peer, topic) for peer in self._ranks]

    def _tell(self, peer, topic, value):
        if peer == self._rank:
            self._inbox[peer, topic].put(value)
        elif not self._ended.is_set():
            with self._sending, contextlib.suppress(OSError):
                self._links[peer].send((topic, value))

    def _hear(self, peer, topic):
        while not self._ended.is_set():
            with contextlib.suppress(queue.Empty):
                return self._inbox[peer, topic].get(timeout=0.02)
        raise _Aborted

    def _listen(self, peer, link):
        with contextlib.suppress(EOFError, OSError):
            while True:
                topic, value = link.recv()
                self._inbox[peer, topic].put(value)
