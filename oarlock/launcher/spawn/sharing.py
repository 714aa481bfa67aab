"""Pickles the objects that stand for something in the caller, such as pipes, locks and memory.

The ranks get the thing itself, as multiprocessing's children do, and multiprocessing's own reducers
do most of that. But its pickle is read once, whereas this one is read by every rank of every
attempt. So the job keeps each object alive, and descriptors.py serves their descriptors.
"""

import importlib
import os
import pickle
import socket
import stat
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

from oarlock.launcher.spawn import descriptors
from oarlock.launcher.spawn.reducers import (
    Reducer,
    Reducers,
    Unsendable,
    class_names,
    resource_tracker,
)

# These classes pickle themselves as they should while multiprocessing is starting a process.
_SHARED_CLASSES = (
    "multiprocessing.heap.BufferWrapper",
    "multiprocessing.managers.BaseProxy",
    "multiprocessing.queues.Queue",
    "multiprocessing.queues.SimpleQueue",
    "multiprocessing.shared_memory.ShareableList",
    "multiprocessing.shared_memory.SharedMemory",
    "multiprocessing.sharedctypes.SynchronizedBase",
    "multiprocessing.synchronize.Barrier",
    "multiprocessing.synchronize.Condition",
    "multiprocessing.synchronize.Event",
)
# The reducers that these modules register with multiprocessing are not used. The first two have
# some for plain objects, and the frameworks would move every tensor into shared memory.
_IGNORED_REDUCERS = ("multiprocessing.managers", "multiprocessing.reduction", "paddle.", "torch.")


class SharingSetup(NamedTuple):
    """What a rank must know before it unpickles shared objects."""

    address: str  # The caller's DescriptorServer listens here.
    size: int  # It has this many descriptors, to which the pickle refers by index.
    streams: frozenset[int]  # These are the indexes of pipes and sockets. The rest are memory.
    tracker: int | None  # This is the index of the pipe to the caller's resource tracker.
    authkey: bytes | None  # multiprocessing's processes prove this to each other.
    has_locks: bool


class SharingReducers(Reducers):
    """The reducers for what goes to the ranks. Unless those are `local`, nothing can be shared."""

    def __init__(self, local: bool) -> None:
        super().__init__()
        self.descriptors: list[int] = []
        self.shared: list[Any] = []  # What the ranks use would be freed with these objects.
        self.locks: list[Callable[[int], int]] = []  # The ranks use these through the caller.
        self.warnings: set[str] = set()
        self._local = local
        self._address = descriptors.new_address()
        self._has_locks = False
        self._by_name |= dict.fromkeys(_SHARED_CLASSES, self._share)
        self._by_name |= {
            "_ctypes._CData": self._reduce_c_data,
            "multiprocessing.connection.Connection": self._reduce_connection,
            "multiprocessing.synchronize.SemLock": self._reduce_lock,
            "numpy.ndarray": self._warn_of_lost_writes,
            "socket.socket": self._reduce_socket,
            "torch.storage.TypedStorage": self._reduce_typed_storage,
            "torch.storage.UntypedStorage": self._reduce_storage,
        }

    def begin(self) -> None:
        """Stand in for a process that multiprocessing is starting, which its objects insist on."""
        if context := sys.modules.get("multiprocessing.context"):
            context.set_spawning_popen(self)

    def end(self) -> None:
        if context := sys.modules.get("multiprocessing.context"):
            context.set_spawning_popen(None)

    # multiprocessing calls these two methods of the process that it is starting.

    def duplicate_for_child(self, descriptor: int) -> int:
        self._check_local()
        self.descriptors.append(descriptor)
        return len(self.descriptors) - 1

    def DupFd(self, index: int) -> "_DescriptorIndex":
        return _DescriptorIndex(index)

    def setup(self) -> SharingSetup | None:
        """Describe what has been shared, once all is pickled. Return None if that is nothing."""
        if not self._local:
            return None
        # A rank may open the caller's SharedMemory by its name. A tracker of the rank's own would
        # take that memory for a leak, and remove it.
        tracker_index = None
        tracker = resource_tracker()
        if tracker and tracker._fd is not None:
            tracker_index = self.duplicate_for_child(tracker.getfd())
        if not self.descriptors and not self.shared:
            return None
        streams = frozenset(
            index
            for index, descriptor in enumerate(self.descriptors)
            if not stat.S_ISREG(os.fstat(descriptor).st_mode)
        )
        authkey = None
        if process := sys.modules.get("multiprocessing.process"):
            authkey = bytes(process.current_process().authkey)
        size = len(self.descriptors)
        return SharingSetup(self._address, size, streams, tracker_index, authkey, self._has_locks)

    def _choose(self, kind: type) -> Reducer | None:
        if self._local and self._by_name.keys().isdisjoint(class_names(kind)):
            return _registered_reducer(kind) or super()._choose(kind)
        return super()._choose(kind)

    def _check_local(self) -> None:
        if not self._local:
            raise Unsendable(
                "it can be shared only on this host",
                "pass a copy of its data, and use oarlock.Store or collectives between hosts",
            )

    def _share(self, obj: Any) -> Any:
        self._check_local()
        self.shared.append(obj)
        return NotImplemented

    def _send(self, descriptor: int) -> "_DescriptorIndex":
        return _DescriptorIndex(self.duplicate_for_child(descriptor))

    # Pipes and sockets are not kept in `shared`, because the caller may close one by dropping it.

    def _reduce_connection(self, connection: Any) -> Any:
        if connection.closed:
            return NotImplemented
        attributes = {name: value for name, value in vars(connection).items() if name != "_handle"}
        return _rebuild_connection, (type(connection), self._send(connection.fileno())), attributes

    def _reduce_socket(self, sock: socket.socket) -> Any:
        if type(sock) is not socket.socket:  # A subclass may have more state, such as that of TLS.
            return NotImplemented
        if sock.fileno() < 0:
            raise Unsendable("it is closed", "leave it out")
        return _rebuild_socket, (self._send(sock.fileno()), sock.gettimeout())

    def _reduce_lock(self, lock: Any) -> Any:
        self._share(lock)
        self._has_locks = True
        semaphore = lock._semlock
        if semaphore.name is not None:
            return NotImplemented
        from oarlock.launcher.spawn import fork_locks  # Few ranks need what this imports.

        ask = partial(descriptors.use_lock, self._address, len(self.locks))
        self.locks.append(partial(fork_locks.operate, lock))
        return fork_locks.rebuild, (type(lock), ask, semaphore.kind, semaphore.maxvalue)

    def _reduce_c_data(self, data: Any) -> Any:
        """A RawValue or a RawArray differs from other data of its class only by its `_wrapper`."""
        if not _is_raw_value(data):
            return NotImplemented
        self._share(data)
        return sys.modules["multiprocessing.sharedctypes"].reduce_ctype(data)

    def _reduce_typed_storage(self, storage: Any) -> Any:
        if not _is_shared(storage._untyped_storage):
            return NotImplemented
        return sys.modules["torch.multiprocessing.reductions"].reduce_typed_storage(storage)

    def _reduce_storage(self, storage: Any) -> Any:
        """Share a storage in the way that it is shared already, since another would move it."""
        if not _is_shared(storage):
            return NotImplemented
        self._share(storage)
        kind, size = type(storage), storage.nbytes()
        descriptor = _descriptor_of(storage)
        if descriptor is None:
            return _call, (kind, "_new_shared_filename_cpu", *storage._share_filename_cpu_())
        if descriptor < 0:
            return _call, (kind, "from_file", storage.filename, True, size)
        reductions = sys.modules["torch.multiprocessing.reductions"]
        return reductions.rebuild_storage_fd, (kind, self._send(descriptor), size)

    def _warn_of_lost_writes(self, array: Any) -> Any:
        if array.base is not None and array.flags.writeable and _is_view_of_shared_memory(array):
            self.warnings.add(
                "each rank gets a copy of a NumPy array that lies in shared memory or in a mapped "
                "file, so the caller will not see its writes; pass what the array was made from, "
                "or the file's path, and make the array inside the function"
            )
        return NotImplemented


def _registered_reducer(kind: type) -> Reducer | None:
    """Return the reducer that a program or a library has registered with multiprocessing."""
    reduction = sys.modules.get("multiprocessing.reduction")
    if reduction is None:
        return None
    reducer: Reducer | None = reduction.ForkingPickler._extra_reducers.get(kind)
    if str(getattr(reducer, "__module__", "")).startswith(_IGNORED_REDUCERS):
        return None
    return reducer


def _is_raw_value(value: Any) -> bool:
    wrapper = getattr(value, "__dict__", {}).get("_wrapper")
    return type(wrapper).__module__ == "multiprocessing.heap"


def _is_shared(storage: Any) -> bool:
    """PyTorch's `is_shared` is also true of all GPU memory, and of a file's private mapping."""
    if storage.device.type != "cpu" or not storage.is_shared() or not storage.nbytes():
        return False
    return _descriptor_of(storage) != -1 or storage.filename is not None


def _descriptor_of(storage: Any) -> int | None:
    """Return a shared storage's descriptor: -1 if it maps a file, None if it goes by a name."""
    try:
        return int(storage._get_shared_fd())
    except RuntimeError:
        return None


def _is_view_of_shared_memory(array: Any) -> bool:
    owner = array
    while owner is not None:
        names = class_names(type(owner))
        if "numpy.memmap" in names and owner.mode == "c":  # Its writes are private anyway.
            return False
        if "torch.Tensor" in names:
            return _is_shared(owner.untyped_storage())
        if "mmap.mmap" in names or _is_raw_value(owner):
            return True
        if isinstance(owner, memoryview):
            owner = owner.obj
        else:
            owner = getattr(owner, "base", None)
    return False


class _DescriptorIndex(NamedTuple):
    """A descriptor on its way. It arrives as a `ReceivedDescriptor`."""

    number: int

    def __reduce__(self) -> Any:
        return received_descriptor, (self.number,)


class ReceivedDescriptor(NamedTuple):
    """One of the caller's descriptors in a rank, in the form that multiprocessing expects."""

    descriptor: int | None  # A process that a rank has started has None for a pipe or a socket.

    def detach(self) -> int:
        if self.descriptor is None:
            _refuse_use()
        return self.descriptor


def received_descriptor(index: int) -> ReceivedDescriptor:
    """Stand in a pickle for a descriptor. The rank's unpickler puts the real one there."""
    raise pickle.UnpicklingError("only a rank of the job can have the caller's descriptors")


def prepare_process(setup: SharingSetup, attempt: int) -> list[ReceivedDescriptor]:
    """Make this process ready for shared objects, and return their descriptors by index.

    A process that a rank has started has NO_ATTEMPT. It wants only definitions, so it must not keep
    the caller's pipes open, and multiprocessing has given it the rank's key and tracker.
    """
    indexes = range(setup.size)
    if attempt == descriptors.NO_ATTEMPT:
        fetched = descriptors.fetch(setup.address, sorted(set(indexes) - setup.streams), attempt)
    else:
        fetched = descriptors.fetch(setup.address, indexes, attempt)
        if setup.authkey is not None:
            importlib.import_module("multiprocessing").current_process().authkey = setup.authkey
        if setup.tracker is not None:
            importlib.import_module("multiprocessing.resource_tracker")
            resource_tracker()._fd = fetched[setup.tracker]
    return [ReceivedDescriptor(fetched.get(index)) for index in indexes]


class _Unavailable:
    """Takes the place of the caller's pipe or socket in a process that a rank has started."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _refuse_use


def _refuse_use(*args: Any, **kwargs: Any) -> NoReturn:
    raise OSError("only the rank has this pipe or socket; pass it on as the process's argument")


def _rebuild_connection(kind: Any, received: ReceivedDescriptor) -> Any:
    if received.descriptor is None:
        return _Unavailable()
    connection = kind.__new__(kind)
    connection._handle = received.descriptor
    return connection


def _rebuild_socket(received: ReceivedDescriptor, timeout: float | None) -> Any:
    if received.descriptor is None:
        return _Unavailable()
    sock = socket.socket(fileno=received.descriptor)
    sock.settimeout(timeout)  # All holders of a socket share whether it blocks.
    return sock


def _call(kind: type, method: str, *args: Any) -> Any:
    return getattr(kind, method)(*args)
