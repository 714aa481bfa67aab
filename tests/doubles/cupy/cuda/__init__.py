"""Devices, streams and events. DOUBLE_GPUS is the number of devices, or CUDA's negated error."""

import collections
import itertools
import os
import threading
import traceback
import types

import numpy as np


class _Local(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = []
        self.current = None


_local = _Local()


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def _count():
    if (count := int(os.environ.get("DOUBLE_GPUS", 4))) < 0:
        raise CUDARuntimeError(-count)
    return count


runtime = types.SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    getDeviceCount=_count,
    getDevice=lambda: _local.device,
    setDevice=lambda device: setattr(_local, "device", device),
    eventQuery=lambda event: runtime.fault or (0 if event.done else 600),
    fault=0,
    driverGetVersion=lambda: 13000,
    getDeviceProperties=lambda device: {"name": b"a test double"},
)
driver = types.SimpleNamespace(get_build_version=lambda: 13020)


class Device:
    def __init__(self, device=None):
        self.id = _local.device if device is None else device
        self.pci_bus_id = f"0000:{self.id:02}:00.0"

    def use(self):
        assert self.id < _count()
        _local.device = self.id

    def __enter__(self):
        self._outer, _local.device = _local.device, self.id

    def __exit__(self, *_):
        _local.device = self._outer


STREAMS = {}
_pointers = itertools.count(0x1000)


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_pointers)
        self._queue = collections.deque()
        self._wanted = collections.deque()  # events that somebody has asked about
        self._signal = threading.Semaphore(0)
        STREAMS[self.ptr] = self
        threading.Thread(target=self._run, daemon=True).start()

    @classmethod
    def from_external(cls, obj):
        return STREAMS[obj.__cuda_stream__()[1]]

    def __enter__(self):
        _local.streams.append(self)
        return self.use()

    def __exit__(self, *_):
        _local.streams.pop()
        _local.current = _local.streams[-1] if _local.streams else None  # whatever `use` had set

    def use(self):
        _local.current = self
        return self

    def put(self, work):
        self._queue.append(work)

    def record(self, event=None):
        event = event or Event()
        event._stream = self
        self.put(event._reached.set)
        return event

    def wait_event(self, event):
        self.put(event.synchronize)

    def synchronize(self):
        self.record().synchronize()

    def _run(self):
        np.seterr(all="ignore")
        try:
            while self._signal.acquire():
                event = self._wanted.popleft()
                while not event._reached.is_set():
                    self._queue.popleft()()
        except BaseException:
            traceback.print_exc()
            os._exit(70)


class Event:
    def __init__(self, disable_timing=False):
        self._reached = threading.Event()
        self._stream = None

    ptr = property(lambda self: self)

    @property
    def done(self):
        if not self._reached.is_set():
            self._stream._wanted.append(self)
            self._stream._signal.release()
        return self._reached.is_set()

    def synchronize(self):
        if not self.done:
            self._reached.wait()


_null = Stream(null=True)


def get_current_stream():
    return _local.current or _null
